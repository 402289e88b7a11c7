"""This module defines the bodies of POST /tokenize and /detokenize, which are vLLM's.

Class names and docstrings appear in /openapi.json.
"""

from typing import Annotated

from pydantic import Field

from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import Message, Tool
from splitflash.router.protocol.requests import Body, TokenIds
from splitflash.router.protocol.translation import Items, TranslatedBody


class TokenizeRequest(TranslatedBody):
    """Give `prompt` or `messages`. With `messages`, any field of a chat request may follow."""

    prompt: str | None = None
    messages: Annotated[Items[Message], Field(min_length=1)] | None = None
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    add_special_tokens: bool | None = None  # The default is true for a prompt, and else false.
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str = ""
    tokens: TokenIds
