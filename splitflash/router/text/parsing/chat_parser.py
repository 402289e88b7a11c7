"""This module reads a chat's answer, and says which part of the message each piece of it is."""

from dataclasses import dataclass
from functools import partial

import msgspec
import regex

from splitflash.router.text.chat_formats import (
    BareKeyArguments,
    Channels,
    TaggedArguments,
    all_markers,
    first_marker,
)
from splitflash.router.text.chat_plan import ChatPlan
from splitflash.router.text.message_parts import MessagePart, PartKind
from splitflash.router.text.parsing import arguments
from splitflash.router.text.parsing.patterns import (
    call_patterns,
    channel_patterns,
    reasoning_patterns,
    tag_patterns,
)
from splitflash.router.text.parsing.scanner import Pattern, Reading, Scanner, Write, discard

_RECIPIENT = regex.compile(r"to=(?:functions\.)?([^\s<]+)")
_CHANNEL = regex.compile(r"<\|channel\|>(\w+)")
_ANY_TEXT = regex.compile(r"(?s).")
_OBJECT_START = regex.compile(r"\s{0,32}+(?=\{)")


class ChatParser:
    """Parses one choice's text. The `_read_*` methods are written as if it were all there.

    A call counts once its name has been read, and its arguments are passed on as they come.
    Markup that leads to no name stays in the content.
    """

    def __init__(self, plan: ChatPlan) -> None:
        self.is_reasoning = plan.opening == "reasoning"
        self._plan = plan
        self._calls = plan.format.calls
        self._patterns = call_patterns(self._calls)
        self._scanner = Scanner()
        self._parts: list[MessagePart] = []
        self._num_calls = 0
        self._reasoning = _TextPart(partial(self._add, "reasoning"))
        self._content = _TextPart(partial(self._add, "content"))
        channels = plan.format.channels
        self._reading = self._read_messages(channels) if channels else self._read_answer()

    def push(self, text: str) -> list[MessagePart]:
        """Parse more text, and return the parts that it makes certain."""
        self._scanner.unread += text
        next(self._reading, None)
        parts = self._parts
        self._parts = []
        return parts

    def finish(self, *, was_cut: bool) -> list[MessagePart]:
        """Return all that was held back. `was_cut` says that the model had more to write."""
        self._scanner.has_ended = True
        self._scanner.was_cut = was_cut
        return self.push("")

    def has_marker(self, text: str) -> bool:
        markers = all_markers(self._plan.format, self._plan.reasoning)
        return any(marker in text for marker in markers)

    def _add(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append(MessagePart(kind, text))

    def _read_answer(self) -> Reading[None]:
        """Read an answer that is reasoning, and then text with calls in it."""
        scanner = self._scanner
        reasoning = reasoning_patterns(self._plan.reasoning)
        yield from scanner.read_whitespace(self._content.hold)
        if self.is_reasoning or (yield from scanner.match(reasoning.start)):
            self._content.drop_whitespace()
            yield from self._read_reasoning(reasoning.end)
            yield from scanner.read_whitespace(discard)

        if self._plan.functions:
            has_calls = yield from self._read_calls()
            # An answer of a fixed format is no call, whatever its strings may hold.
            if self._calls.block_start and (has_calls or not self._plan.has_answer_format):
                yield from self._read_text_with_calls()
        self._content.release()
        yield from scanner.read_rest(partial(self._add, "content"))

    def _read_reasoning(self, end: Pattern) -> Reading[None]:
        self.is_reasoning = True
        yield from self._scanner.read_whitespace(discard)
        if (yield from self._scanner.read_until(end, self._reasoning.write)):
            self._reasoning.drop_whitespace()
            self.is_reasoning = False
        self._reasoning.release()

    def _read_text_with_calls(self) -> Reading[None]:
        while (yield from self._scanner.read_until(self._patterns.trigger, self._content.write)):
            if not (yield from self._read_calls()):
                self._content.write(self._scanner.take(1))

    def _read_messages(self, channels: Channels) -> Reading[None]:
        """Read an answer that is a series of messages, each with a header."""
        scanner = self._scanner
        patterns = channel_patterns(self._plan.format, channels)
        text_labels = set(map(_label, [channels.preamble_header, *channels.answer_headers]))
        write_content = partial(self._add, "content")
        has_content = False
        # This is the header of a message that the prompt has begun.
        header = {"reasoning": channels.reasoning_header, "answer": ""}.get(self._plan.opening)
        while not scanner.has_ended or scanner.unread:
            if header is None:
                header = yield from self._read_header(patterns.header)
            label = _label(header)
            header = None

            if label == _label(channels.reasoning_header):
                yield from self._read_reasoning(patterns.message_end)
                self._reasoning.hold("\n\n")  # This stands before any further reasoning.
                continue
            if label and label not in text_labels and (yield from self._read_message_to(label)):
                yield from scanner.read_until(patterns.message_end, discard)
                continue
            if has_content and (yield from scanner.peek(_ANY_TEXT)):
                write_content("\n\n")
            has_content = True
            self._content.release()
            if self._plan.has_answer_format and label != _label(channels.preamble_header):
                yield from scanner.read_rest(write_content)
            yield from scanner.read_until(patterns.message_end, write_content)

    def _read_header(self, pattern: Pattern) -> Reading[str]:
        """Read a message's header. Text that has none is taken for the answer."""
        scanner = self._scanner
        yield from scanner.read_whitespace(self._content.hold)
        match = yield from scanner.match(pattern)
        if match or scanner.drop_if_cut_inside(pattern):
            self._content.drop_whitespace()
        return match[0] if match else ""

    def _read_message_to(self, recipient: str) -> Reading[bool]:
        """Read the calls in a message to a tool, and return whether there are any."""
        if not self._plan.functions:
            return False
        if self._calls.call_start:
            yield from self._scanner.read_whitespace(discard)
            return (yield from self._read_calls())
        if not (yield from self._scanner.match(_OBJECT_START)):
            return False
        yield from self._read_arguments(recipient)
        return True

    def _read_calls(self) -> Reading[bool]:
        """Read a block of calls if the unread text begins with one, and return whether it does."""
        patterns = self._patterns
        if not (yield from self._read_call(patterns.first_call, patterns.first_object)):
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
        call = _decode_call(text)
        if call and self._is_tool_name(call.name):
            self._begin_call(call.name)(call.arguments)
            return True
        if scanner.was_cut and not scanner.unread and self._calls.block_start:
            self._content.drop_whitespace()
        else:
            self._content.write(match[0] + text)
        return False

    def _is_tool_name(self, name: str) -> bool:
        """Without a marker, only its name tells a call from an answer in JSON."""
        return bool(name) and (bool(self._calls.block_start) or name in self._plan.functions)

    def _read_arguments(self, name: str) -> Reading[None]:
        write = self._begin_call(name)
        match self._calls.arguments:
            case TaggedArguments() as tags:
                function = self._plan.functions.get(name)
                parameters = (function and function.parameters) or {}
                patterns = tag_patterns(self._calls, tags)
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
        self._add("tool_name", name)
        return partial(self._add, "tool_arguments")


class _TextPart:
    """Passes text on, but holds back its trailing whitespace, which may belong to a marker."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._whitespace: list[str] = []
        self.hold = self._whitespace.append

    def write(self, text: str) -> None:
        stripped = text.rstrip()
        if stripped:
            self.release()
            self._write(stripped)
        if len(stripped) < len(text):
            self.hold(text[len(stripped) :])

    def release(self) -> None:
        if self._whitespace:
            self._write("".join(self._whitespace))
            self._whitespace.clear()

    def drop_whitespace(self) -> None:
        self._whitespace.clear()


def _label(header: str) -> str:
    """Return what a header says of its message: the recipient, or else the channel."""
    match = _RECIPIENT.search(header) or _CHANNEL.search(header)
    return match[1] if match else ""


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: str


class _CallObject(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def _decode_call(text: str) -> _Call | None:
    """Return the call that a JSON object stands for, with its arguments as they were written."""
    try:
        call = msgspec.json.decode(text, type=_CallObject)
    except (msgspec.DecodeError, RecursionError):
        return None
    arguments_text = bytes(call.arguments or call.parameters).decode()
    return _Call(call.name, arguments_text) if arguments_text.startswith("{") else None
