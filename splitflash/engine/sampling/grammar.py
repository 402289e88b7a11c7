"""Which tokens a grammar allows next. llguidance does the parsing."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

_LIMITS = LLParserLimits(verbose_errors=False)  # the verbose ones quote the answer so far


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    size: int  # of the model's head, which may be wider than the tokenizer
    eos_token_ids: tuple[int, ...]

    @cached_property
    def compiled(self) -> LLTokenizer | None:
        """Takes most of a second. None if llguidance cannot read this kind of tokenizer."""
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
        self._size, self._eos = vocabulary.size, frozenset(vocabulary.compiled.eos_tokens)
        self._matcher = LLMatcher(vocabulary.compiled, source, log_level=0, limits=_LIMITS)
        self._masks: dict[tuple[int, ...], Tensor | None] = {}  # drafter and target share them
        self._ended = False

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def forbidden(self, drafts: tuple[int, ...]) -> Tensor | None:
        """A mask for the token after the answer and these drafts. None once the answer is over."""
        if drafts not in self._masks:
            self._masks[drafts] = self._compute(drafts)
        return self._masks[drafts]

    def accept(self, tokens: list[int]) -> None:
        self._masks.clear()
        for token in tokens:
            self._ended |= token in self._eos
            if not self._ended:
                self._matcher.consume_token(token)

    def _compute(self, drafts: tuple[int, ...]) -> Tensor | None:
        if self._ended or self._eos.intersection(drafts):
            return None
        # Drafts go to a copy, so that one which overruns a limit cannot fail the answer.
        matcher = self._matcher.deep_copy() if drafts else self._matcher
        matcher.consume_tokens(list(drafts))
        allowed = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        if matcher.is_error():
            return None
        return torch.from_numpy(np.unpackbits(~allowed, count=self._size, bitorder="little")).bool()
