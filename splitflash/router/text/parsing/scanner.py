"""This module lets a parser read a text that has not all arrived yet.

The parser is a generator, and calls the scanner with `yield from`. When the scanner needs more text
it yields, which suspends the whole parser until the next token. No answer of the scanner depends on
where the text was cut, so the deltas of a stream join to the whole message.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]  # This is a part of a parser, which returns a T in the end.
Write = Callable[[str], None]
# Unlike `re`, this library can tell that more text may complete a match.
Pattern: TypeAlias = regex.Pattern
Match: TypeAlias = regex.Match

_NOT_WHITESPACE = regex.compile(r"(?=\S)")


class Scanner:
    """Holds the text that has arrived and is still unread.

    Every pattern matches a bounded length. So little text stays unread, and the cost of parsing is
    linear in the answer's length.
    """

    def __init__(self) -> None:
        self.unread = ""
        self.num_read_chars = 0
        self.has_ended = False
        self.was_cut = False  # The answer was ended from outside, as by `max_tokens`.

    @property
    def has_more(self) -> bool:
        """This says whether any text is unread, or may still arrive."""
        return bool(self.unread) or not self.has_ended

    def take(self, num_chars: int) -> str:
        text = self.unread[:num_chars]
        self.unread = self.unread[num_chars:]
        self.num_read_chars += len(text)
        return text

    def peek(self, pattern: Pattern) -> Reading[Match | None]:
        """Return the match with which the unread text begins, if any, and leave it unread."""
        while True:
            match = pattern.match(self.unread, partial=not self.has_ended)
            if match is None or not match.partial:
                return match
            yield

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        """Read the match with which the unread text begins, if any."""
        match = yield from self.peek(pattern)
        if match:
            self.take(match.end())
        return match

    def read_until(
        self, pattern: Pattern, write: Write, *, drop_if_cut: bool = False
    ) -> Reading[Match | None]:
        """Pass text on to `write` up to the next match, and read that. Return None at the end.

        With `drop_if_cut`, the beginning of a match in which the answer was cut is not passed on.
        """
        while True:
            allows_partial = not self.has_ended or (drop_if_cut and self.was_cut)
            match = pattern.search(self.unread, partial=allows_partial)
            if text := self.take(match.start() if match else len(self.unread)):
                write(text)
            if match and not match.partial:
                self.take(len(match[0]))
                return match
            if self.has_ended:
                self.unread = ""
                return None
            yield

    def read_whitespace(self, write: Write) -> Reading[None]:
        yield from self.read_until(_NOT_WHITESPACE, write)

    def read_rest(self, write: Write) -> Reading[None]:
        while True:
            if self.unread:
                write(self.take(len(self.unread)))
            if self.has_ended:
                return
            yield

    def was_cut_inside(self, pattern: Pattern) -> bool:
        """Return whether the answer was cut, and the unread text is the beginning of a match."""
        match = pattern.match(self.unread, partial=True) if self.was_cut else None
        return bool(match and match.partial)

    def drop_if_cut_inside(self, pattern: Pattern) -> bool:
        """Drop the markup in which the answer was cut, if it is this. Return whether it is."""
        is_inside = self.was_cut_inside(pattern)
        if is_inside:
            self.unread = ""
        return is_inside


def discard(text: str) -> None:
    """This is the `Write` for text that belongs to no part of the message."""
