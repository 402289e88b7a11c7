"""This module reads a chat's answer, and says which part of the message each piece of it is."""

from functools import partial

import regex

from splitflash.router.text.chat_formats import (
    Channels,
    all_markers,
)
from splitflash.router.text.chat_plan import ChatPlan
from splitflash.router.text.message_parts import MessagePart, PartKind
from splitflash.router.text.parsing.calls import CallReader
from splitflash.router.text.parsing.patterns import (
    call_patterns,
    channel_patterns,
    reasoning_patterns,
)
from splitflash.router.text.parsing.scanner import Pattern, Reading, Scanner, discard
from splitflash.router.text.parsing.text_writer import TextWriter

_RECIPIENT = regex.compile(r"to=(?:functions\.)?([^\s<]+)")
_CHANNEL = regex.compile(r"<\|channel\|>(\w+)")
_ANY_TEXT = regex.compile(r"(?s).")


class ChatParser:
    """Parses one choice's text. The `_read_*` methods are written as if it were all there."""

    def __init__(self, plan: ChatPlan) -> None:
        self.is_reasoning = plan.opening == "reasoning"
        self._plan = plan
        self._calls = plan.format.calls
        self._patterns = call_patterns(self._calls)
        self._scanner = Scanner()
        self._parts: list[MessagePart] = []
        self._reasoning = TextWriter(partial(self._add, "reasoning"))
        self._content = TextWriter(partial(self._add, "content"))
        self._call_reader = CallReader(plan, self._scanner, self._add, self._content)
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
            has_calls = yield from self._call_reader.read_block()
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
            if not (yield from self._call_reader.read_block()):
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
            if (
                label
                and label not in text_labels
                and (yield from self._call_reader.read_message_to(label))
            ):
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


def _label(header: str) -> str:
    """Return what a header says of its message: the recipient, or else the channel."""
    match = _RECIPIENT.search(header) or _CHANNEL.search(header)
    return match[1] if match else ""
