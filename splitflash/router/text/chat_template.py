"""This module renders a model's chat template, and finds out how the template writes a chat.

A template's source is hard to read reliably, so most facts come from rendering small sample chats.
"""

import inspect
import logging
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from jinja2 import TemplateSyntaxError

from splitflash.config.schema import ToolFormat
from splitflash.errors import SetupError
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.call_writer import EXAMPLE_CALL_ID, write_call
from splitflash.router.text.chat_formats import (
    CHAT_FORMATS,
    HERMES,
    LLAMA3,
    REASONING_STYLES,
    THINK,
    ChatFormat,
    Reasoning,
    all_markers,
    first_marker,
)

log = logging.getLogger(__name__)

Json = dict[str, Any]

_USER = {"role": "user", "content": "sample_question"}
_ASSISTANT = {"role": "assistant", "content": "sample_answer"}
_SYSTEM = {"role": "system", "content": "sample_instruction"}
_NAME = "sample_function"
_ARGUMENTS = {"sample_key": "sample_value"}
_PARAMETERS = {
    "type": "object",
    "properties": {"sample_key": {"type": "string", "description": "A key."}},
    "required": ["sample_key"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "A function.", "parameters": _PARAMETERS},
}
_BARE_TOOL = {"type": "function", "function": {"name": _NAME}}


@dataclass(frozen=True)
class ChatSettings:
    """Holds what the operator has chosen in place of the checkpoint's own way to chat."""

    template: str | None = None  # This is Jinja source.
    tool_format: Literal["auto"] | ToolFormat = "auto"
    default_variables: Json = field(default_factory=dict)


class ChatTemplate:
    """Renders chats. Its attributes say what the template writes, and what it accepts."""

    def __init__(self, hf_tokenizer: Any, settings: ChatSettings) -> None:
        """Raise `SetupError` if the operator's settings could render no chat at all."""
        self._hf_tokenizer = hf_tokenizer
        self.default_variables = settings.default_variables
        render_arguments = inspect.signature(hf_tokenizer.apply_chat_template).parameters
        self._reserved_variables = {*render_arguments, "self", "messages", "conversations"}
        if settings.template is not None:
            hf_tokenizer.chat_template = settings.template
        self._check_settings(settings)

        source = str(hf_tokenizer.chat_template or "")
        self.source = source
        self.exists = bool(source)
        self.renders_tools = re.search(r"\btools\b", source) is not None
        self.accepts_bare_tools = bool(self._render_sample([_USER], tools=[_BARE_TOOL]))
        self.accepts_repeated_roles = bool(self._render_sample([_USER, _USER]))
        later_system_sample = self._render_sample([_USER, _ASSISTANT, _SYSTEM, _USER])
        self.renders_later_system_messages = _SYSTEM["content"] in later_system_sample

        # The sample's key is in the tool's description too, but its value is only in a call.
        call_sample = self._render_calls(num_calls=1)
        self.renders_calls = "sample_value" in call_sample
        self.renders_parallel_calls = self._render_calls(num_calls=2).count("sample_value") > 1
        self.format = self._choose_format(settings.tool_format, call_sample, source)

        self.reasoning = self._choose_reasoning(source)
        self.can_reason = first_marker(self.reasoning.start) in source or bool(self.format.channels)
        self.markers = all_markers(self.format, self.reasoning, HERMES, THINK)

    def render(self, messages: list[Json], variables: Json, **options: Any) -> str:
        """Return the prompt for a chat. transformers renders the template in Jinja's sandbox.

        `options` are arguments of `apply_chat_template`. `variables` come from a client, and so
        may not name one of those arguments: that would let the client replace the template.
        """
        if not self.exists:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := sorted(self._reserved_variables & variables.keys()):
            raise ApiError(f"{reserved[0]} is no variable of the template.", "chat_template_kwargs")
        try:
            return self._apply(messages, **options, **variables)
        except Exception as error:  # A template may raise anything.
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None

    def _apply(self, messages: list[Json], **arguments: Any) -> str:
        arguments = self.default_variables | arguments
        return self._hf_tokenizer.apply_chat_template(messages, tokenize=False, **arguments)

    def _check_settings(self, settings: ChatSettings) -> None:
        if reserved := sorted(self._reserved_variables & settings.default_variables.keys()):
            raise SetupError(f"chat_template_kwargs: {reserved[0]} is no variable of a template.")
        if settings.template is None:
            return
        try:
            self._apply([_USER], add_generation_prompt=True)
        except TemplateSyntaxError as error:
            raise SetupError(f"chat_template, line {error.lineno}: {error.message}") from None
        except Exception as error:  # The template may need something that a real chat has.
            log.warning("chat_template cannot render a chat of one user's message: %s", error)

    def _render_sample(self, messages: list[Json], **options: Any) -> str:
        """Return a sample chat's text, or "" if the template refuses it."""
        try:
            return self._apply(messages, **options)
        except Exception:  # A template may raise anything.
            return ""

    def _render_calls(self, num_calls: int) -> str:
        function = {"name": _NAME, "arguments": _ARGUMENTS}
        call = {"id": EXAMPLE_CALL_ID, "type": "function", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call] * num_calls}
        return self._render_sample([_USER, message], tools=[_TOOL])

    def _choose_format(self, setting: str, call_sample: str, source: str) -> ChatFormat:
        candidates = [each for each in CHAT_FORMATS if setting in ("auto", each.name)]
        if written_format := _find_format_of_call(call_sample, candidates):
            return written_format
        if setting != "auto":
            return candidates[0]

        is_llama3_template = "ipython" in source and HERMES.calls.block_start not in source
        fallback = LLAMA3 if is_llama3_template else HERMES
        if self.renders_calls:
            log.warning(
                "The chat template writes tool calls in an unknown format, which will come back "
                "as text: %r. Calls are read as %s. Set router.tool_format to choose another.",
                call_sample.rpartition(_USER["content"])[2][-300:],
                fallback.name,
            )
        return fallback

    def _choose_reasoning(self, source: str) -> Reasoning:
        if self.format.channels:
            return self.format.channels.reasoning
        for style in (*REASONING_STYLES, *self._declared_reasoning_styles()):
            if first_marker(style.start) in source:
                return style
        return THINK

    def _declared_reasoning_styles(self) -> list[Reasoning]:
        """Return the markup that the checkpoint's `response_template` gives for reasoning."""
        response_template = getattr(self._hf_tokenizer, "response_template", None) or {}
        styles = []
        for name in ("reasoning_content", "reasoning", "thinking"):
            match response_template.get("fields", {}).get(name):
                case {"open": str(start), "close": str(end)} if start.strip() and end.strip():
                    styles.append(Reasoning(start.strip(), end.strip()))
        return styles


def _find_format_of_call(call_sample: str, candidates: list[ChatFormat]) -> ChatFormat | None:
    """Return the format in which the sample's call is written. Exact spacing wins over any."""
    calls = {each: write_call(each, _NAME, _ARGUMENTS) for each in candidates}
    for chat_format, call in calls.items():
        if call in call_sample:
            return chat_format
    for chat_format, call in calls.items():
        if "".join(call.split()) in "".join(call_sample.split()):
            return chat_format
    return None
