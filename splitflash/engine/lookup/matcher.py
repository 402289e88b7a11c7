"""Finds an earlier place where a request's text ended as it does now."""

from collections.abc import Iterable
from typing import NamedTuple

MAX_MATCH_LENGTH = 16  # a longer match counts as one of this length
_MAX_SEARCHED_TOKENS = 32_768


class Prediction(NamedTuple):
    """Says whether a match of some length foretold the token that came next."""

    match_length: int
    was_right: bool


class ContextMatcher:
    """Follows one request, and keeps the longest match of its last tokens. Of equals, the latest.

    The tokens are kept as a string, with one character for each. `str.rfind` then does the search,
    and there is no index of n-grams to build for a long prompt.
    """

    def __init__(self, token_ids: list[int]) -> None:
        self.match_length = 0  # it is 0 if even the last token is new
        self._num_seen_tokens = len(token_ids)
        self._text = _as_text(token_ids[-_MAX_SEARCHED_TOKENS:])
        self._match_end = 0  # the index in `_text` of the token that followed the match
        self._search()

    def catch_up(self, token_ids: list[int]) -> list[Prediction]:
        """Take in the request's new tokens, and return how the match fared on them."""
        new_text = _as_text(token_ids[self._num_seen_tokens :])
        self._num_seen_tokens = len(token_ids)
        self._text += new_text

        predictions = []
        for token in new_text:
            is_right = self.match_length > 0 and self._text[self._match_end] == token
            if self.match_length > 0:
                predictions.append(Prediction(self.match_length, is_right))
            if not is_right:
                self._search()
                break
            # A match that goes on is still the longest, so copying needs no search.
            self.match_length = min(self.match_length + 1, MAX_MATCH_LENGTH)
            self._match_end += 1
        return predictions

    def continuation(self, num_tokens: int) -> tuple[int, ...]:
        """Return the tokens that followed the match."""
        tokens = self._text[self._match_end : self._match_end + num_tokens]
        # If they run into the text's end, the text is repeating itself with that period.
        return tuple(ord(tokens[index % len(tokens)]) for index in range(num_tokens))

    def _search(self) -> None:
        """Look for ever longer suffixes. Each lies at or before the last, so this is one scan."""
        text = self._text
        start = max(0, len(text) - _MAX_SEARCHED_TOKENS)
        self.match_length = 0
        self._match_end = len(text) - 1  # a token has to follow the match
        for length in range(1, MAX_MATCH_LENGTH + 1):
            found_at = text.rfind(text[-length:], start, self._match_end)
            if found_at < 0:
                return
            self.match_length = length
            self._match_end = found_at + length


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))
