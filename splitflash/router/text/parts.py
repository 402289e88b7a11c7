"""Splits a chat answer into reasoning, content and tool calls, as its text arrives.

The result does not depend on how the text is cut up, so a stream joins to the whole message.
"""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from splitflash.config.schema import ToolFormat
from splitflash.router.text.tokenizer import CALL, END_CALL, END_THINK, THINK, unfinished


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class PartsParser:
    """Each state takes what it can of the held text, and says whether another state follows.

    A call is given whole, once it has ended. One that does not parse is left in the content.
    """

    def __init__(self, *, thinking: bool, tools: ToolFormat | None, max_calls: int | None) -> None:
        self._tools, self._max_calls = tools, max_calls
        self._state: Callable[[], bool] = self._reasoning if thinking else self._opening
        self._held, self._final, self._out = "", False, Parts()
        self._trimming = thinking  # whitespace that follows a marker belongs to the marker
        self.calls = 0

    def push(self, text: str, *, final: bool = False) -> Parts:
        self._held, self._final, self._out = self._held + text, final, Parts()
        while self._state():
            pass
        return self._out

    def _opening(self) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            return self._pass(start.removeprefix(THINK), self._reasoning)
        if THINK.startswith(start) and not self._final:
            return False
        self._state = self._answer
        return True

    def _reasoning(self) -> bool:
        text, after = self._up_to(END_THINK)
        self._out.reasoning += text
        return after is not None and self._pass(after, self._answer)

    def _answer(self) -> bool:
        if self._tools != "llama3":
            self._state = self._content
        elif self._held.strip() or self._final:  # Llama 3 calls by answering with JSON alone
            self._state = self._bare_calls if self._held.lstrip().startswith("{") else self._content
        return self._state != self._answer

    def _content(self) -> bool:
        text, after = self._up_to(CALL if self._tools == "hermes" else None)
        self._out.content += text
        if after is not None:
            self._held, self._state = after, self._tagged_call
        return after is not None

    def _tagged_call(self) -> bool:
        end = -1
        while (end := self._held.find(END_CALL, end + 1)) >= 0:  # a string may hold the marker
            if self._take_calls(self._held[:end]):
                return self._pass(self._held[end + len(END_CALL) :], self._content)
        if self._final and not self._take_calls(self._held):
            self._out.content += CALL + self._held
        return False

    def _bare_calls(self) -> bool:
        if self._final and not self._take_calls(self._held):
            self._state = self._content
        return self._state == self._content

    def _pass(self, after: str, state: Callable[[], bool]) -> bool:
        self._held, self._state, self._trimming = after, state, True
        return True

    def _up_to(self, marker: str | None) -> tuple[str, str | None]:
        """The text that surely comes before the marker, and what follows it if it has come."""
        if self._trimming:
            self._held = self._held.lstrip()
            self._trimming = not self._held
        text = self._held
        if marker and marker in text:
            before, _, after = text.partition(marker)
            return before.rstrip(), after
        if marker and not self._final:
            text = text[: len(text) - unfinished(text, marker)].rstrip()
        self._held = self._held[len(text) :]
        return text, None

    def _take_calls(self, text: str) -> bool:
        calls = _parse_calls(text)
        for name, arguments in calls:
            if self._max_calls is None or self.calls < self._max_calls:
                function = {"name": name, "arguments": arguments}
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                self._out.tool_calls.append({"index": self.calls, **call, "function": function})
                self.calls += 1
        return bool(calls)


def _parse_calls(text: str) -> list[tuple[str, str]]:
    """Names and JSON arguments. Empty unless the whole text is calls."""
    calls, decoder = [], json.JSONDecoder()
    while text := text.lstrip("; \t\r\n"):
        try:
            call, end = decoder.raw_decode(text)
            arguments = call.get("arguments", call.get("parameters"))
            if not isinstance(call["name"], str) or not isinstance(arguments, dict):
                return []
            calls.append((call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
            "".join(calls[-1]).encode()  # an escape may have made half a surrogate pair
        except (ValueError, KeyError, AttributeError, RecursionError):
            return []
        text = text[end:]
    return calls
