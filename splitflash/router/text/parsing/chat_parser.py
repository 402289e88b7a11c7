"""This module reads a chat's answer, and says which part of the message each piece of it is."""

import io
from dataclasses import replace
from functools import partial

import regex

from splitflash.router.text.chat_formats import (
    Channels,
    all_markers,
)
from splitflash.router.text.chat_plan import ChatPlan
from splitflash.router.text.message_parts import JoinedParts, MessagePart, PartKind
from splitflash.router.text.parsing.calls import CallReader
from splitflash.router.text.parsing.patterns import (
    call_patterns,
    channel_patterns,
    reasoning_patterns,
)
from splitflash.router.text.parsing.scanner import Match, Pattern, Reading, Scanner, discard
from splitflash.router.text.parsing.text_writer import TextWriter

_RECIPIENT = regex.compile(r"to=(?:functions\.)?([^\s<]+)")
_CHANNEL = regex.compile(r"<\|channel\|>(\w+)")
_ANY_TEXT = regex.compile(r"(?s).")


class ChatParser:
    """Parses one choice's text. The `_read_*` methods are written as if it were all there."""

    def __init__(self, plan: ChatPlan) -> None:
        self.is_reasoning = plan.opening == "reasoning"
        self._plan = plan
        # A grammar closes the reasoning before any call.
        self._may_call_in_reasoning = not plan.needs_grammar
        self._calls = plan.format.calls
        self._call_patterns = call_patterns(self._calls, has_grammar=plan.needs_grammar)
        self._reasoning_patterns = reasoning_patterns(plan.reasoning, self._calls)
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
        yield from scanner.read_whitespace(self._content.hold)
        yield from self._read_reasoning_if_any()
        if self._plan.functions:
            has_calls = yield from self._read_blocks()
            # An answer of a fixed format is no call, whatever its strings may hold.
            if self._calls.block_start and (has_calls or not self._plan.has_answer_format):
                yield from self._read_text_with_calls()
        self._content.release()
        yield from scanner.read_rest(partial(self._add, "content"))

    def _read_reasoning_if_any(self) -> Reading[None]:
        patterns = self._reasoning_patterns
        # A model may repeat the marker with which its prompt has begun the reasoning.
        if (yield from self._scanner.match(patterns.start)) or self.is_reasoning:
            self._content.drop_whitespace()
            may_call = self._plan.functions and self._may_call_in_reasoning
            yield from self._read_reasoning(patterns.end_or_call if may_call else patterns.end)
            yield from self._scanner.read_whitespace(discard)

    def _read_reasoning(self, end: Pattern) -> Reading[None]:
        """Read up to `end`, whose match is empty where a call may begin."""
        scanner = self._scanner
        self.is_reasoning = True
        yield from scanner.read_whitespace(discard)
        while match := (yield from scanner.read_until(end, self._reasoning.write)):
            if match[0]:
                break
            if (yield from self._call_reader.peek_known_call(self._call_patterns.first_call)):
                match = yield from self._read_call_in_reasoning()
                break
            self._reasoning.write(scanner.take(1))
        if match:
            self.is_reasoning = False
            self._reasoning.drop_whitespace()
            self._reasoning.hold("\n\n")  # This stands before any further reasoning.
        else:
            self._reasoning.release()

    def _read_call_in_reasoning(self) -> Reading[Match | None]:
        """Read from a call to the reasoning's end, and return that end if there is one.

        Models draft calls while they reason, but they also call without closing the reasoning.
        Only the end tells which it was, so both readings are held back until then.
        """
        as_reasoning = io.StringIO()
        as_calls = JoinedParts()
        parser = ChatParser(replace(self._plan, opening="answer"))
        parser._may_call_in_reasoning = False  # Otherwise parsers could nest without bound.

        def write(text: str) -> None:
            as_reasoning.write(text)
            as_calls.extend(parser.push(text))

        end = yield from self._scanner.read_until(self._reasoning_patterns.end, write)
        if end or self._scanner.was_cut:
            self._reasoning.write(as_reasoning.getvalue())
        else:
            self._reasoning.drop_whitespace()
            as_calls.extend(parser.finish(was_cut=False))
            self._parts += as_calls.to_list()
        return end

    def _read_text_with_calls(self) -> Reading[None]:
        scanner = self._scanner
        while (yield from scanner.read_until(self._call_patterns.trigger, self._content.write)):
            num_read_chars = scanner.num_read_chars
            yield from self._read_blocks()
            if scanner.num_read_chars == num_read_chars:
                self._content.write(scanner.take(1))  # The search goes on past this trigger.

    def _read_blocks(self) -> Reading[bool]:
        """Read the calls that come next, and return whether there are any."""
        has_calls = False
        while self._scanner.has_more and (yield from self._call_reader.read_block()):
            has_calls = True
            yield from self._read_reasoning_if_any()  # Gemma 4 may reason between calls.
        return has_calls

    def _read_messages(self, channels: Channels) -> Reading[None]:
        """Read an answer that is a series of messages, each with a header."""
        scanner = self._scanner
        patterns = channel_patterns(self._plan.format, channels)
        text_labels = set(map(_label, [channels.preamble_header, *channels.answer_headers]))
        write_content = partial(self._add, "content")
        has_content = False
        # This is the header of a message that the prompt has begun.
        header = {"reasoning": channels.reasoning_header, "answer": ""}.get(self._plan.opening)
        while scanner.has_more:
            if header is None:
                header = yield from self._read_header(patterns.header)
            label = _label(header)
            header = None

            if label == _label(channels.reasoning_header):
                yield from self._read_reasoning(patterns.message_end)
                continue
            recipient = label.partition("to=")[2] if label not in text_labels else ""
            if recipient and (yield from self._call_reader.read_message_to(recipient)):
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
    """Return what a header says of its message: "to=" and the recipient, or else the channel."""
    if recipient := _RECIPIENT.search(header):
        return f"to={recipient[1]}"
    channel = _CHANNEL.search(header)
    return channel[1] if channel else ""
