"""This module splits a chat answer into reasoning, content and tool calls, as its text arrives.

It does the work of vLLM's reasoning parser and tool parser. The result does not depend on where the
text is cut, so the deltas of a stream join to the whole message. Text that is held back is not
read again at each step, so the cost is linear in the answer's length.
"""

import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from splitflash.config.schema import ToolFormat
from splitflash.router.text.markers import (
    THINK_END,
    THINK_START,
    TOOL_CALL_END,
    TOOL_CALL_START,
    partial_match_length,
)

# These are all that matters in finding a call's end: escapes, quotes, and the end marker.
_HERMES_CALL_SYNTAX = re.compile(rf'\\.|"|{TOOL_CALL_END}', re.DOTALL)
_CALL_SEPARATOR = re.compile(r"[; \t\r\n]*")


@dataclass
class DeltaMessage:
    """Holds what some new text adds to the assistant's message."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class ChatParser:
    """A state machine that parses one choice's text.

    Each `_parse_*` method is a state. It moves what it can from the buffer to the delta, and
    returns the next state, or None if it needs more text.

    A tool call is returned whole, once it has ended. One that does not parse stays in the content.
    """

    def __init__(
        self,
        *,
        starts_in_reasoning: bool,
        tool_format: ToolFormat | None,
        max_tool_calls: int | None,
    ) -> None:
        """Without a `tool_format` nothing is a call. Calls beyond `max_tool_calls` are dropped."""
        self.num_tool_calls = 0
        self._tool_format = tool_format
        self._max_tool_calls = max_tool_calls
        self._state: _State = self._parse_reasoning if starts_in_reasoning else self._parse_start
        self._buffer = ""
        self._buffer_is_blank = False
        self._held_whitespace: list[str] = []  # This follows a blank buffer, and changes no state.
        self._call_texts: list[str] = []  # These are the parts so far of an unfinished call.
        self._is_in_json_string = False
        self._is_final = False
        self._delta = DeltaMessage()
        # Whitespace that follows a marker belongs to the marker, and is dropped with it.
        self._follows_marker = starts_in_reasoning

    def push(self, text: str, *, final: bool = False) -> DeltaMessage:
        """Parse more text. With `final` no more will come, so nothing is held back."""
        self._delta = DeltaMessage()
        if self._buffer_is_blank:
            self._held_whitespace.append(text)
            if not final and not text.strip():
                return self._delta
            text = "".join(self._held_whitespace)
            self._held_whitespace.clear()

        self._buffer += text
        self._is_final = final
        while next_state := self._state():
            self._state = next_state
        self._buffer_is_blank = self._buffer.isspace()
        return self._delta

    def _parse_start(self) -> "_State | None":
        """Decide whether the answer opens with reasoning."""
        start = self._buffer.lstrip()
        if start.startswith(THINK_START):
            self._continue_after_marker(start.removeprefix(THINK_START))
            return self._parse_reasoning
        if THINK_START.startswith(start) and not self._is_final:
            return None
        return self._parse_after_reasoning

    def _parse_reasoning(self) -> "_State | None":
        reasoning, after_marker = self._take_text_before(THINK_END)
        self._delta.reasoning += reasoning
        if after_marker is None:
            return None
        self._continue_after_marker(after_marker)
        return self._parse_after_reasoning

    def _parse_after_reasoning(self) -> "_State | None":
        """Decide between content and Llama 3's calls, which are an answer of JSON alone."""
        if self._tool_format != "llama3":
            return self._parse_content
        start = self._buffer.lstrip()
        if start.startswith("{"):
            return self._parse_llama3_calls
        if start or self._is_final:
            return self._parse_content
        return None

    def _parse_content(self) -> "_State | None":
        marker = TOOL_CALL_START if self._tool_format == "hermes" else None
        content, after_marker = self._take_text_before(marker)
        self._delta.content += content
        if after_marker is None:
            return None
        self._buffer = after_marker
        return self._parse_hermes_call

    def _parse_hermes_call(self) -> "_State | None":
        has_ended = self._read_to_end_of_call()
        if not has_ended and not self._is_final:
            return None
        call_text = "".join(self._call_texts)
        self._call_texts.clear()
        if not has_ended:
            # The answer may end without the end marker, and the call still counts if it parses.
            call_text += self._buffer
            self._buffer = ""
        if self._add_tool_calls(call_text):
            self._continue_after_marker(self._buffer.removeprefix(TOOL_CALL_END))
            return self._parse_content
        self._delta.content += TOOL_CALL_START + call_text
        return self._parse_after_invalid_call

    def _read_to_end_of_call(self) -> bool:
        """Move the call's text out of the buffer, and return whether its end marker comes next."""
        num_read_chars = 0
        for match in _HERMES_CALL_SYNTAX.finditer(self._buffer):
            # A string in the arguments may hold the end marker, which does not end the call.
            if match[0] == TOOL_CALL_END and not self._is_in_json_string:
                self._move_to_call(match.start())
                return True
            if match[0] == '"':
                self._is_in_json_string = not self._is_in_json_string
            num_read_chars = match.end()
        rest = self._buffer[num_read_chars:]
        num_held_chars = 1 if rest.endswith("\\") else partial_match_length(rest, TOOL_CALL_END)
        self._move_to_call(len(self._buffer) - num_held_chars)
        return False

    def _move_to_call(self, num_chars: int) -> None:
        self._call_texts.append(self._buffer[:num_chars])
        self._buffer = self._buffer[num_chars:]

    def _parse_after_invalid_call(self) -> "_State | None":
        """Pass all further text on as content, since it is not known where the call ends."""
        self._delta.content += self._buffer
        self._buffer = ""
        return None

    def _parse_llama3_calls(self) -> "_State | None":
        self._move_to_call(len(self._buffer))
        if not self._is_final:
            return None
        self._buffer = "".join(self._call_texts)
        return None if self._add_tool_calls(self._buffer) else self._parse_content

    def _continue_after_marker(self, text: str) -> None:
        self._buffer = text
        self._follows_marker = True

    def _take_text_before(self, marker: str | None) -> tuple[str, str | None]:
        """Return the buffered text that surely precedes the marker, and the text after the marker.

        If the marker has not come, the second is None and the doubtful text stays in the buffer.
        """
        if self._follows_marker:
            self._buffer = self._buffer.lstrip()
            self._follows_marker = not self._buffer
        text = self._buffer
        if marker and marker in text:
            before, _, after = text.partition(marker)
            return before.rstrip(), after
        if marker and not self._is_final:
            # Whitespace before a marker is dropped too, so trailing whitespace has to wait.
            num_safe_chars = len(text) - partial_match_length(text, marker)
            text = text[:num_safe_chars].rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, None

    def _add_tool_calls(self, text: str) -> bool:
        """Add the calls that `text` consists of, and return whether it does consist of calls."""
        functions = _parse_function_calls(text)
        for function in functions:
            if self.num_tool_calls == self._max_tool_calls:
                break
            tool_call = {
                "index": self.num_tool_calls,
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": function,
            }
            self._delta.tool_calls.append(tool_call)
            self.num_tool_calls += 1
        return bool(functions)


_State = Callable[[], "_State | None"]


def _parse_function_calls(text: str) -> list[dict[str, str]]:
    """Return each call's name and JSON arguments, or nothing unless the whole text is calls."""
    functions = []
    decoder = json.JSONDecoder()
    end = 0
    while (separator := _CALL_SEPARATOR.match(text, end)) and separator.end() < len(text):
        try:
            call, end = decoder.raw_decode(text, separator.end())
            arguments = call.get("arguments", call.get("parameters"))
            name = call["name"]
            if not isinstance(name, str) or not isinstance(arguments, dict):
                return []
            arguments_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            # An escape may have made half a surrogate pair, which no reply can hold. This raises.
            (name + arguments_json).encode()
        except (ValueError, KeyError, AttributeError, RecursionError):
            return []
        functions.append({"name": name, "arguments": arguments_json})
    return functions
