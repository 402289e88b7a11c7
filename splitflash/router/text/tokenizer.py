"""Text to tokens, and back."""

import inspect
import re
from functools import cache, partial
from pathlib import Path
from typing import Any

from tokenizers.decoders import ByteLevel
from transformers import AutoTokenizer

from splitflash.config.schema import ToolFormat
from splitflash.errors import SetupError
from splitflash.router.api.errors import ApiError

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

_CONTEXT_TOKENS = 4
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._templates: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._templates.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise many types
            raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        eos = self._templates.eos_token_id
        self.eos_token_ids = frozenset([] if eos is None else [eos])
        self.longest_token = max(map(len, self._backend.get_vocab()))

        added = self._backend.get_added_tokens_decoder()
        markers = (THINK, END_THINK, CALL, END_CALL)
        self.marker_ids = {t.content: id for id, t in added.items() if t.content in markers}
        self._special = {id for id, t in added.items() if t.special and t.content not in markers}

        # Under a byte-level decoder, a token of whole characters has one text wherever it stands.
        self.context_free = isinstance(self._backend.decoder, ByteLevel)
        self.piece = cache(lambda token, skip: self.decode([token], skip_special=skip))

        template = str(self._templates.chat_template or "")
        self.can_chat, self.thinks = bool(template), THINK in template
        self.renders_tools = re.search(r"\btools\b", template) is not None
        llama = "ipython" in template and CALL not in template
        self.tool_format: ToolFormat = "llama3" if llama else "hermes"
        arguments = inspect.signature(self._templates.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Of the encoders, only those for batches release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def render_chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any
    ) -> str:
        """transformers renders the template in Jinja's sandbox. A client may only add variables."""
        if not self.can_chat:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if taken := sorted(self._reserved & variables.keys()):
            raise ApiError(f"{taken[0]} is no variable of the template.", "chat_template_kwargs")
        try:
            return self._templates.apply_chat_template(
                messages, tokenize=False, **options, **variables
            )
        except Exception as error:  # a template may raise anything
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None

    def decode(self, tokens: list[int], *, skip_special: bool = True) -> str:
        """The markers of reasoning and of tool calls are kept, even where they are special."""
        if skip_special:
            tokens = [token for token in tokens if token not in self._special]
        return self._backend.decode(tokens, skip_special_tokens=False)


class Detokenizer:
    """Gives each token's text as soon as it is whole. The pieces join to the decoded answer."""

    def __init__(self, tokenizer: Tokenizer, before: list[int], *, skip_special: bool) -> None:
        self._decode = partial(tokenizer.decode, skip_special=skip_special)
        self._piece = tokenizer.piece if tokenizer.context_free else None
        self._skip_special = skip_special
        # A token's text can depend on the one before it, as with a leading space.
        self._given, self._pending = before[-_CONTEXT_TOKENS:], list[int]()
        self._given_text = self._decode(self._given)
        if self._given_text.endswith(_UNFINISHED):
            self._given, self._given_text = [], ""

    def push(self, token: int) -> str:
        if self._piece and not self._pending:
            text = self._piece(token, self._skip_special)
            if _UNFINISHED not in text:
                return text
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._given, self._pending = self._pending, []
        self._given_text = self._decode(self._given)
        return text

    def rest(self) -> str:
        """What is held back, for when the answer ends within a character."""
        if not self._pending:
            return ""
        return self._decode(self._given + self._pending)[len(self._given_text) :]


def unfinished(text: str, marker: str) -> int:
    """The length of the longest end of `text` that more text could turn into `marker`."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0
