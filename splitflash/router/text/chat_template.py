"""This module renders a model's chat template, and finds out what the template can do."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from splitflash.config.schema import ToolFormat
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.markers import MARKERS, THINK_START, TOOL_CALL_START


@dataclass(frozen=True)
class ChatSettings:
    """Holds what the operator has chosen in place of the checkpoint's own way to chat."""

    template: str | None = None  # This is Jinja source.
    tool_format: Literal["auto"] | ToolFormat = "auto"
    default_variables: dict[str, Any] = field(default_factory=dict)


class ChatTemplate:
    """Renders chats. Its attributes say what the template can do."""

    def __init__(self, hf_tokenizer: Any, settings: ChatSettings) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._default_variables = settings.default_variables
        if settings.template is not None:
            hf_tokenizer.chat_template = settings.template
        template = str(hf_tokenizer.chat_template or "")
        self.exists = bool(template)
        self.can_reason = THINK_START in template
        self.renders_tools = re.search(r"\btools\b", template) is not None
        is_llama3_template = "ipython" in template and TOOL_CALL_START not in template
        self.tool_format: ToolFormat = "llama3" if is_llama3_template else "hermes"
        if settings.tool_format != "auto":
            self.tool_format = settings.tool_format
        self.markers = MARKERS

        render_arguments = inspect.signature(hf_tokenizer.apply_chat_template).parameters
        self._reserved_variables = {*render_arguments, "self", "messages", "conversations"}

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any
    ) -> str:
        """Return the prompt for a chat. transformers renders the template in Jinja's sandbox.

        `options` are arguments of `apply_chat_template`. `variables` come from a client, and so
        may not name one of those arguments: that would let the client replace the template.
        """
        if not self.exists:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        variables = self._default_variables | variables
        if reserved := sorted(self._reserved_variables & variables.keys()):
            raise ApiError(f"{reserved[0]} is no variable of the template.", "chat_template_kwargs")
        try:
            return self._hf_tokenizer.apply_chat_template(
                messages, tokenize=False, **options, **variables
            )
        except Exception as error:  # A template may raise anything.
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None
