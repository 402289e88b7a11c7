"""Structured output: says which tokens a grammar allows next. llguidance does the parsing."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_PARSER_LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors quote the answer so far


@dataclass(frozen=True)
class Vocabulary:
    """Describes the model's tokens to llguidance. It can be pickled, and sent to a worker."""

    tokenizer_json: str
    size: int  # of the model's head, which may be wider than the tokenizer
    eos_token_ids: tuple[int, ...]

    @cached_property
    def compiled(self) -> LLTokenizer | None:
        """This takes most of a second. It is None if llguidance cannot read the tokenizer."""
        try:
            return LLTokenizer(self.tokenizer_json, self.size, list(self.eos_token_ids) or None)
        except ValueError:
            return None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "compiled"}


class Grammar:
    """Follows one answer. After a failure, `error` says why, in words that are fit for a client."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        """Compile the grammar. A large one takes most of a second, without holding the GIL."""
        assert vocabulary.compiled
        self._vocab_size = vocabulary.size
        self._eos_token_ids = frozenset(vocabulary.compiled.eos_tokens)
        self._matcher = LLMatcher(vocabulary.compiled, source, log_level=0, limits=_PARSER_LIMITS)
        self._has_ended = False
        self.error = _explain_compile_error(self._matcher.get_error())

    def copy(self) -> Self:
        """Return a grammar that goes on from here by itself. Nothing is compiled again."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def accept_tokens(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if token_id in self._eos_token_ids:
                self._has_ended = True
            if not self._has_ended:
                self._matcher.consume_token(token_id)

    def compute_mask(self) -> bytes | None:
        """Return one bit for each token, set if it may come next. After a failure there is none."""
        if self._has_ended:
            return b"\xff" * -(-self._vocab_size // 8)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error() and not self.error:
            self.error = _explain(self._matcher.get_error())
        return None if self.error else mask


def _explain_compile_error(compile_error: str) -> str:
    """Keep what names the fault, and drop the places in a grammar that the client never wrote."""
    first_line = re.sub(r"^at \d+\(\d+\): ", "", compile_error.partition("\n")[0])
    # For a regex, the reason follows a quotation of it.
    reason = re.search(r"^error: (.*)", compile_error, re.MULTILINE)
    return f"{first_line} {reason[1]}" if reason else first_line


def _explain(parser_error: str) -> str:
    if "NoExtensionBias" in parser_error:
        return "no text fits it"
    if "doesn't satisfy" in parser_error:
        return "the model gave no token that fits it"
    # Every other error is one of the parser's limits.
    return (
        "it leaves too many ways open at once. Use fewer optional properties or alternatives, "
        "or shorter repeats"
    )
