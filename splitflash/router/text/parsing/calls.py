"""This module reads tool calls: their markup and names. `arguments` reads what is in them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
import regex

from splitflash.router.text.chat_formats import BareKeyArguments, TaggedArguments, first_marker
from splitflash.router.text.chat_plan import ChatPlan
from splitflash.router.text.message_parts import PartKind
from splitflash.router.text.parsing import arguments
from splitflash.router.text.parsing.patterns import call_patterns, tag_patterns
from splitflash.router.text.parsing.scanner import Match, Pattern, Reading, Scanner, Write, discard
from splitflash.router.text.parsing.text_writer import TextWriter

_OBJECT_START = regex.compile(r"\s{0,32}+(?=\{)")
_USUAL_NAME = regex.compile(r"[\w.:/-]+")


class CallReader:
    """Reads the calls in one choice's text.

    A call counts once its name has been read, and its arguments are passed on as they come.
    Markup that leads to no name stays in the content.
    """

    def __init__(
        self,
        plan: ChatPlan,
        scanner: Scanner,
        add_part: Callable[[PartKind, str], None],
        content: TextWriter,
    ) -> None:
        self._plan = plan
        self._scanner = scanner
        self._add_part = add_part
        self._content = content
        self._calls = plan.format.calls
        self._patterns = call_patterns(self._calls, has_grammar=plan.needs_grammar)
        self._num_calls = 0

    def read_message_to(self, recipient: str) -> Reading[bool]:
        """Read the calls in a message to a tool, and return whether there are any."""
        if not self._plan.functions:
            return False
        if self._calls.call_start:
            yield from self._scanner.read_whitespace(discard)
            return (yield from self.read_block())
        if not (yield from self._scanner.match(_OBJECT_START)):
            return False
        yield from self._read_arguments(recipient)
        return True

    def read_block(self) -> Reading[bool]:
        """Read a block of calls if the unread text begins with one, and return whether it does."""
        patterns = self._patterns
        if match := (yield from self.peek_known_call(patterns.unmarked_call)):
            self._scanner.take(match.end())
            yield from self._read_arguments(match["name"].strip())
        elif not (yield from self._read_call(patterns.first_call, patterns.first_object)):
            return self._drop_cut_block_start()
        while True:
            yield from self._read_markup(patterns.call_end)
            if (yield from self._read_markup(patterns.block_end)):
                break
            if not (yield from self._read_call(patterns.next_call, patterns.next_object)):
                self._scanner.drop_if_cut_inside(patterns.next_call)
                break
        yield from self._scanner.read_whitespace(discard)
        return True

    def peek_known_call(self, call_start: Pattern) -> Reading[Match | None]:
        """Return the match if the unread text begins with a call to one of the request's tools."""
        match = yield from self._scanner.peek(call_start)
        return match if match and match["name"].strip() in self._plan.functions else None

    def _read_markup(self, pattern: Pattern) -> Reading[bool]:
        """Read markup that the model may have left out, or in which the answer may be cut."""
        match = yield from self._scanner.match(pattern)
        if not match:
            self._scanner.drop_if_cut_inside(pattern)
        return match is not None

    def _drop_cut_block_start(self) -> bool:
        """Drop a call that was cut before its name was whole, if it is surely a call."""
        scanner = self._scanner
        marker = first_marker(self._calls.block_start)
        has_marker = bool(marker) and scanner.unread.startswith(marker)
        is_call = has_marker or self._plan.must_call or self._plan.format.channels is not None
        if not is_call or not scanner.drop_if_cut_inside(self._patterns.first_call):
            return False
        self._content.drop_whitespace()
        return True

    def _read_call(self, call_start: Pattern, object_start: Pattern) -> Reading[bool]:
        """Read a call up to the end of its arguments, and return whether there is one."""
        scanner = self._scanner
        match = yield from scanner.peek(call_start)
        if match and self._is_tool_name(name := match["name"].strip()):
            scanner.take(match.end())
            yield from self._read_arguments(name)
            return True
        if scanner.was_cut_inside(call_start):
            return False
        return (yield from self._read_call_as_whole_object(object_start))

    def _read_call_as_whole_object(self, object_start: Pattern) -> Reading[bool]:
        """Read a call in JSON that does not begin with its name. It cannot be streamed."""
        scanner = self._scanner
        match = yield from scanner.match(object_start)
        if not match:
            return False
        pieces: list[str] = []
        yield from arguments.read_json_object(scanner, pieces.append)
        text = "".join(pieces)
        call = _decode_call(text, is_marked=bool(self._calls.block_start))
        if call and self._is_tool_name(call.name):
            self._begin_call(call.name)(call.arguments)
            return True
        if scanner.was_cut and not scanner.unread and self._calls.block_start:
            self._content.drop_whitespace()
        else:
            self._content.write(match[0] + text)
        return False

    def _is_tool_name(self, name: str) -> bool:
        """A model may make up a tool, and the client should hear of it. But text is no call."""
        if name in self._plan.functions:
            return True
        if not self._calls.block_start:
            return False  # Only its name tells a call from an answer in JSON.
        if self._calls.begins_with_name:
            return bool(_USUAL_NAME.fullmatch(name))  # Prose may mention the marker.
        return bool(name)

    def _read_arguments(self, name: str) -> Reading[None]:
        write = self._begin_call(name)
        match self._calls.arguments:
            case TaggedArguments() as tags:
                function = self._plan.functions.get(name)
                parameters = (function and function.parameters) or {}
                patterns = tag_patterns(self._calls, tags, has_grammar=self._plan.needs_grammar)
                yield from arguments.read_tagged_arguments(
                    self._scanner, write, patterns, parameters
                )
            case BareKeyArguments(quote):
                yield from arguments.read_bare_key_object(self._scanner, write, quote)
            case _:
                yield from arguments.read_json_object(self._scanner, write)

    def _begin_call(self, name: str) -> Write:
        """Return where the call's arguments go. A call that the client ruled out is dropped."""
        self._content.drop_whitespace()
        self._num_calls += 1
        if self._num_calls > 1 and not self._plan.allows_parallel_calls:
            return discard
        self._add_part("tool_name", name)
        return partial(self._add_part, "tool_arguments")


class _Call(NamedTuple):
    name: str
    arguments: str


def _decode_call(text: str, *, is_marked: bool) -> _Call | None:
    """Return the call that a JSON object stands for, with its arguments as they were written.

    After a marker it is surely a call, so its arguments may also be missing, or be in a string.
    """
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        name = msgspec.json.decode(fields.pop("name", b"null"), type=str)
        written = bytes(fields.get("arguments") or fields.get("parameters") or b"").decode()
        if is_marked and not fields:
            written = "{}"
        elif is_marked and written.startswith('"'):
            written = msgspec.json.decode(written)
    except (msgspec.DecodeError, RecursionError):
        return None
    return _Call(name, written) if written.startswith("{") else None
