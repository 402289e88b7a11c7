"""This module formats one entry of a reply's `choices`, as chat or as completions have it."""

import uuid
from typing import Any, Protocol

from splitflash.router.api.completion_logprobs import CompletionLogprobs
from splitflash.router.api.fragments import Deferred, number_array
from splitflash.router.api.logprobs import chat_logprobs
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.text.message_parts import MessagePart
from splitflash.router.text.output_processor import ChoiceDelta, ChoiceOutput
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]


class ChoiceFormatter(Protocol):
    def format(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        """Return the choice's fields. Call it with each delta in turn, or once with all of it.

        Fields may be `Deferred`, so the result must have been encoded before the next call.
        """


class ChatChoiceFormatter:
    """Formats a choice as an assistant's message, with its reasoning and tool calls."""

    def __init__(self, model: ServedModel, body: ChatRequest) -> None:
        self._model = model
        self._body = body
        self._has_sent_role = False
        self._num_tool_calls = 0

    def format(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        message = self._message(output.parts)
        finish_reason: str | None = output.finish_reason
        if finish_reason == "stop" and self._num_tool_calls:
            finish_reason = "tool_calls"

        logprobs = None
        if self._body.logprobs:
            logprobs = chat_logprobs(self._model, output.token_ids, output.logprobs)
        message_key = "delta" if self._body.stream else "message"
        return {message_key: message, "logprobs": logprobs, "finish_reason": finish_reason}

    def _message(self, parts: list[MessagePart]) -> Json:
        message: Json = {}
        if not self._has_sent_role:
            message["role"] = "assistant"
            self._has_sent_role = True
        message["content"] = "".join(text for kind, text in parts if kind == "content")
        if reasoning := "".join(text for kind, text in parts if kind == "reasoning"):
            # vLLM's clients read the first name, and SGLang's the second.
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        if tool_calls := self._tool_calls(parts):
            message["content"] = message["content"] or None
            message["tool_calls"] = tool_calls
        return message

    def _tool_calls(self, parts: list[MessagePart]) -> list[Json]:
        """Return an entry for each call that these parts begin or continue."""
        tool_calls = []
        for kind, text in parts:
            if kind == "tool_name":
                tool_calls.append(self._begin_tool_call(text))
            elif kind == "tool_arguments":
                if not tool_calls:  # An earlier chunk began this call.
                    index = self._num_tool_calls - 1
                    tool_calls.append({"index": index, "function": {"arguments": ""}})
                tool_calls[-1]["function"]["arguments"] += text
        return tool_calls

    def _begin_tool_call(self, name: str) -> Json:
        tool_call: Json = {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }
        if self._body.stream:
            tool_call["index"] = self._num_tool_calls
        self._num_tool_calls += 1
        return tool_call


class CompletionChoiceFormatter:
    """Formats a choice as plain text. What it has of the prompt comes with its first output."""

    def __init__(
        self,
        text_to_echo: str,
        logprobs: CompletionLogprobs | None,
        prompt_logprobs: Deferred | None,
        prompt_token_ids: list[int] | None,
    ) -> None:
        self._text_to_echo = text_to_echo
        self._logprobs = logprobs
        self._prompt_logprobs = prompt_logprobs
        self._prompt_token_ids = prompt_token_ids
        self._num_chars = 0

    def format(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        text = self._text_to_echo + output.text
        self._text_to_echo = ""
        self._num_chars += len(text)
        logprobs = self._logprobs.render(output, self._num_chars) if self._logprobs else None
        choice: Json = {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}
        if self._prompt_logprobs:
            choice["prompt_logprobs"] = self._prompt_logprobs
        if self._prompt_token_ids:
            choice["prompt_token_ids"] = number_array(self._prompt_token_ids)
            self._prompt_token_ids = None
        return choice
