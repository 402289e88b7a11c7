"""This module finds a request's stop strings in text that arrives a little at a time."""

import bisect


class StopStrings:
    """Searches for several stop strings at once."""

    def __init__(self, stop_strings: list[str]) -> None:
        self._sorted = sorted(stop_strings)
        self._first_chars = {stop_string[0] for stop_string in stop_strings}

    def find(self, text: str, num_old_chars: int) -> tuple[int, str] | None:
        """Return where the earliest stop string that ends in the new text starts, and which."""
        matches = []
        for stop_string in self._sorted:
            start = text.find(stop_string, max(0, num_old_chars - len(stop_string) + 1))
            if start >= 0:
                matches.append((start, stop_string))
        return min(matches, default=None)

    def num_safe_chars(self, text: str) -> int:
        """Return how many characters come before the first that may yet begin a stop string.

        The caller releases those, so each character is ruled out only once.
        """
        for start, char in enumerate(text):
            if char in self._first_chars and self._could_grow_to_match(text[start:]):
                return start
        return len(text)

    def _could_grow_to_match(self, text: str) -> bool:
        # The strings that begin with `text` are sorted right after it.
        index = bisect.bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)
