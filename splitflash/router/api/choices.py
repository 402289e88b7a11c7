"""This module formats one entry of a reply's `choices`, as chat or as completions have it."""

from collections.abc import Sequence
from typing import Any, Protocol

from splitflash.messages import Logprob
from splitflash.router.protocol.requests import ChatRequest, CompletionRequest
from splitflash.router.text.chat_parser import ChatParser, DeltaMessage
from splitflash.router.text.markers import THINK_START
from splitflash.router.text.output_processor import ChoiceOutput, ChoiceState
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]
_MIN_LOGPROB = -9999.0  # This stands for minus infinity, which JSON lacks.


class ChoiceFormatter(Protocol):
    def format(self, output: ChoiceOutput) -> Json:
        """Return the choice's fields. Call it with each delta in turn, or once with all of it."""


class ChatChoiceFormatter:
    """Formats a choice as an assistant's message, with reasoning and tool calls parsed out."""

    def __init__(
        self, model: ServedModel, body: ChatRequest, prompt_text: str, *, may_call_tools: bool
    ) -> None:
        self._model = model
        self._body = body
        self._parser = ChatParser(
            starts_in_reasoning=prompt_text.rstrip().endswith(THINK_START),
            tool_format=model.tool_format if may_call_tools else None,
            max_tool_calls=None if body.parallel_tool_calls else 1,
        )
        self._has_sent_role = False

    def format(self, output: ChoiceOutput) -> Json:
        parsed = self._parser.push(output.text, final=output.finish_reason is not None)
        finish_reason: str | None = output.finish_reason
        if finish_reason == "stop" and self._parser.num_tool_calls:
            finish_reason = "tool_calls"
        message_key = "delta" if self._body.stream else "message"
        return {
            message_key: self._message(parsed),
            "logprobs": self._logprobs(output) if self._body.logprobs else None,
            "finish_reason": finish_reason,
        }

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

    def _logprobs(self, output: ChoiceOutput) -> Json:
        entries = []
        for token_id, logprob in zip(output.token_ids, output.logprobs, strict=True):
            entry = self._logprob_entry(token_id, logprob.value)
            alternatives = map(self._logprob_entry, logprob.top_ids, logprob.top_values)
            entry["top_logprobs"] = list(alternatives)
            entries.append(entry)
        return {"content": entries, "refusal": None}

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = self._model.token_bytes(token_id)
        return {
            "token": token_bytes.decode(errors="replace"),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(token_bytes),
        }


class CompletionChoiceFormatter:
    """Formats a choice as plain text. With `echo`, the prompt comes before the first output."""

    def __init__(
        self,
        model: ServedModel,
        body: CompletionRequest,
        prompt_text: str,
        first_choice: ChoiceState,
    ) -> None:
        """`first_choice` is the first choice of this prompt. It gets the prompt's logprobs."""
        self._model = model
        self._prompt_text = prompt_text
        self._first_choice = first_choice
        self._wants_logprobs = body.logprobs is not None
        self._echo_is_due = body.echo
        self._text_offset = 0

    def format(self, output: ChoiceOutput) -> Json:
        text = output.text
        token_ids = output.token_ids
        logprobs: Sequence[Logprob | None] = output.logprobs
        if self._echo_is_due:
            self._echo_is_due = False
            text = self._prompt_text + text
            token_ids = self._first_choice.job.prompt_token_ids + token_ids
            # Nothing predicts the prompt's first token, so it has no logprob.
            logprobs = [None, *self._first_choice.prompt_logprobs, *logprobs]
        return {
            "text": text,
            "logprobs": self._logprobs(token_ids, logprobs) if self._wants_logprobs else None,
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, token_ids: list[int], logprobs: Sequence[Logprob | None]) -> Json:
        token_texts = [self._token_text(token_id) for token_id in token_ids]
        text_offsets = []
        for token_id in token_ids:
            text_offsets.append(self._text_offset)
            self._text_offset += _num_chars_begun(self._model.token_bytes(token_id))
        return {
            "tokens": token_texts,
            "token_logprobs": [_finite_value(logprob) for logprob in logprobs],
            "top_logprobs": list(map(self._top_logprobs, token_texts, logprobs)),
            "text_offset": text_offsets,
        }

    def _top_logprobs(self, chosen_text: str, logprob: Logprob | None) -> dict[str, float] | None:
        """Return the logprobs of the likeliest tokens, and always of the chosen one, by text."""
        if logprob is None:
            return None
        top_logprobs: dict[str, float] = {}
        for token_id, value in zip(logprob.top_ids, logprob.top_values, strict=True):
            top_logprobs.setdefault(self._token_text(token_id), max(value, _MIN_LOGPROB))
        top_logprobs.setdefault(chosen_text, max(logprob.value, _MIN_LOGPROB))
        return top_logprobs

    def _token_text(self, token_id: int) -> str:
        token_bytes = self._model.token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            # The token is a part of a character. This is how OpenAI spells one.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def _finite_value(logprob: Logprob | None) -> float | None:
    return None if logprob is None else max(logprob.value, _MIN_LOGPROB)


def _num_chars_begun(utf8: bytes) -> int:
    """Count the characters whose first byte is here. Any further byte looks like 10xxxxxx."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
