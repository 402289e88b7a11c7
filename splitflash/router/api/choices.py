"""This module formats one entry of a reply's `choices`, as chat or as completions have it."""

from collections.abc import Iterator
from typing import Any, Protocol

from splitflash.router.api.fragments import Deferred, encode_fragments
from splitflash.router.api.logprobs import CompletionLogprobs, PromptLogprobs, chat_logprobs
from splitflash.router.protocol.requests import ChatRequest, CompletionRequest
from splitflash.router.text.chat_parser import ChatParser, DeltaMessage
from splitflash.router.text.output_processor import ChoiceDelta, ChoiceOutput
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]

_CHARS_PER_PARSE = 1024  # A longer text is parsed in parts, as it is written.


class ChoiceFormatter(Protocol):
    def format(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        """Return the choice's fields. Call it with each delta in turn, or once with all of it.

        Fields may be `Deferred`, so the result must have been encoded before the next call.
        """


class ChatChoiceFormatter:
    """Formats a choice as an assistant's message, with reasoning and tool calls parsed out."""

    def __init__(self, model: ServedModel, body: ChatRequest, parser: ChatParser) -> None:
        self._model = model
        self._body = body
        self._parser = parser
        self._has_sent_role = False

    def format(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        text = output.text
        is_final = output.finish_reason is not None
        message: Json | Deferred
        finish_reason: str | Deferred | None
        if len(text) <= _CHARS_PER_PARSE:
            message = self._message(self._parser.push(text, final=is_final))
            finish_reason = self._finish_reason(output.finish_reason)
        else:
            message = Deferred(self._encode_long_message(text, is_final=is_final))
            finish_reason = Deferred(self._encode_finish_reason(output.finish_reason))

        logprobs = None
        if self._body.logprobs:
            logprobs = chat_logprobs(self._model, output.token_ids, output.logprobs)
        message_key = "delta" if self._body.stream else "message"
        return {message_key: message, "logprobs": logprobs, "finish_reason": finish_reason}

    def _encode_long_message(self, text: str, *, is_final: bool) -> Iterator[bytes]:
        parts = []
        for start in range(0, len(text), _CHARS_PER_PARSE):
            parts.append(self._parser.push(text[start : start + _CHARS_PER_PARSE]))
            yield b""
        parts.append(self._parser.push("", final=is_final))
        parsed = DeltaMessage(
            reasoning="".join(part.reasoning for part in parts),
            content="".join(part.content for part in parts),
            tool_calls=[tool_call for part in parts for tool_call in part.tool_calls],
        )
        yield from encode_fragments(self._message(parsed))

    def _encode_finish_reason(self, finish_reason: str | None) -> Iterator[bytes]:
        """Yield the finish reason. As a generator, this runs only once the message is parsed."""
        yield from encode_fragments(self._finish_reason(finish_reason))

    def _finish_reason(self, finish_reason: str | None) -> str | None:
        if finish_reason == "stop" and self._parser.num_tool_calls:
            return "tool_calls"
        return finish_reason

    def _message(self, parsed: DeltaMessage) -> Json:
        message: Json = {}
        if not self._has_sent_role:
            message["role"] = "assistant"
            self._has_sent_role = True
        message["content"] = parsed.content
        if parsed.reasoning:
            # vLLM's clients read the first name, and SGLang's the second.
            message["reasoning"] = parsed.reasoning
            message["reasoning_content"] = parsed.reasoning
        if parsed.tool_calls:
            message["content"] = parsed.content or None
            message["tool_calls"] = parsed.tool_calls
            if not self._body.stream:
                for tool_call in parsed.tool_calls:
                    del tool_call["index"]
        return message


class CompletionChoiceFormatter:
    """Formats a choice as plain text. With `echo`, the prompt comes before the first output."""

    def __init__(
        self,
        model: ServedModel,
        body: CompletionRequest,
        prompt_text: str,
        prompt_logprobs: PromptLogprobs | None,
    ) -> None:
        self._logprobs = None if body.logprobs is None else CompletionLogprobs(model)
        self._text_to_echo = prompt_text if body.echo else ""
        self._logprobs_to_echo = prompt_logprobs

    def format(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        text = self._text_to_echo + output.text
        logprobs = None
        if self._logprobs:
            prompt = self._logprobs_to_echo
            logprobs = self._logprobs.render(output.token_ids, output.logprobs, prompt)
        self._text_to_echo = ""
        self._logprobs_to_echo = None  # The prompt's last choice frees the rendered table by this.
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}
