"""Structured output: says which tokens a grammar allows next. llguidance does the parsing."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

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
    """Follows one answer. After a failure, `error` says why, and nothing more is forbidden."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        assert vocabulary.compiled
        self._vocab_size = vocabulary.size
        self._eos_token_ids = frozenset(vocabulary.compiled.eos_tokens)
        self._matcher = LLMatcher(vocabulary.compiled, source, log_level=0, limits=_PARSER_LIMITS)
        # The drafter and the target ask for the same masks in one step, so they are kept.
        self._masks: dict[tuple[int, ...], Tensor | None] = {}
        self._has_ended = False

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def forbidden_mask(self, draft_token_ids: tuple[int, ...]) -> Tensor | None:
        """Return the mask for the token after the answer and these drafts, or None past its end."""
        if draft_token_ids not in self._masks:
            self._masks[draft_token_ids] = self._compute_mask(draft_token_ids)
        return self._masks[draft_token_ids]

    def accept_tokens(self, token_ids: list[int]) -> None:
        self._masks.clear()
        for token_id in token_ids:
            if token_id in self._eos_token_ids:
                self._has_ended = True
            if not self._has_ended:
                self._matcher.consume_token(token_id)

    def _compute_mask(self, draft_token_ids: tuple[int, ...]) -> Tensor | None:
        if self._has_ended or self._eos_token_ids.intersection(draft_token_ids):
            return None
        # Drafts go to a copy, so that one which overruns a parser limit cannot fail the answer.
        matcher = self._matcher.deep_copy() if draft_token_ids else self._matcher
        matcher.consume_tokens(list(draft_token_ids))
        allowed_bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        if matcher.is_error():
            return None
        forbidden = np.unpackbits(~allowed_bits, count=self._vocab_size, bitorder="little")
        return torch.from_numpy(forbidden).bool()
