"""This module finds a request's stop strings in text that arrives a little at a time."""

import bisect


class StopStrings:
    """Passes a text on up to the first of several stop strings."""

    def __init__(self, stop_strings: list[str], *, include_match: bool) -> None:
        self.match: str | None = None  # This is the stop string, once one has come.
        self._sorted = sorted(stop_strings)
        self._first_chars = {stop_string[0] for stop_string in stop_strings}
        self._include_match = include_match
        self._held_text = ""  # This text may yet turn out to begin a stop string.

    def push(self, new_text: str, *, may_stop: bool) -> str:
        """Add text, and return what surely comes before any stop."""
        if not self._sorted:
            return new_text
        num_old_chars = len(self._held_text)
        text = self.release() + new_text
        if may_stop and (found := self._find(text, num_old_chars)):
            start, self.match = found
            return text[:start] + self.match if self._include_match else text[:start]
        num_safe_chars = self._num_safe_chars(text)
        self._held_text = text[num_safe_chars:]
        return text[:num_safe_chars]

    def release(self) -> str:
        """Return the text that is held back, since nothing more will follow it."""
        text = self._held_text
        self._held_text = ""
        return text

    def _find(self, text: str, num_old_chars: int) -> tuple[int, str] | None:
        """Return where the earliest stop string that ends in the new text starts, and which."""
        matches = []
        for stop_string in self._sorted:
            start = text.find(stop_string, max(0, num_old_chars - len(stop_string) + 1))
            if start >= 0:
                matches.append((start, stop_string))
        return min(matches, default=None)

    def _num_safe_chars(self, text: str) -> int:
        """Return how many characters come before the first that may yet begin a stop string.

        Those are passed on, so each character is ruled out only once.
        """
        for start, char in enumerate(text):
            if char in self._first_chars and self._could_grow_to_match(text[start:]):
                return start
        return len(text)

    def _could_grow_to_match(self, text: str) -> bool:
        # The strings that begin with `text` are sorted right after it.
        index = bisect.bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)
