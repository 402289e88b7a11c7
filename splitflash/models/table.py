"""An embedding or a head: a matrix with a row for each token, of which each rank holds a part."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from splitflash.kernels.base import Kernels, Matrix
from splitflash.models.ranks import ALONE, Ranks
from splitflash.models.weights import Weights


@dataclass(frozen=True)
class Table:
    kernels: Kernels
    matrix: Matrix
    size: int  # on all ranks together
    ranks: Ranks = ALONE

    @classmethod
    def load(cls, weights: Weights, module: str, size: int, width: int, *, exact: bool) -> Self:
        """Only an exact one is sure to have rows that can be looked up."""
        matrix = weights.matrix({module: weights.share(size)}, width, exact=exact)
        return cls(weights.kernels, matrix, size, weights.ranks)

    @property
    def width(self) -> int:
        return self.matrix.inputs

    def rows(self, tokens: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return self.kernels.embed(tokens, self.matrix)
        own = self.ranks.span(self.size)
        nearest = tokens.clamp(own.start, own.stop - 1)
        rows = self.kernels.embed(nearest - own.start, self.matrix)
        return self.ranks.sum(rows * (nearest == tokens)[:, None])

    def logits(self, states: Tensor) -> Tensor:
        return self.ranks.side_by_side(self.kernels.logits(states, self.matrix), self.size)

    def subset(self, tokens: Tensor, *, exact: bool) -> "Table":
        own = self.ranks.span(len(tokens))
        matrix = self.kernels.pack(self.rows(tokens)[own.start : own.stop].clone(), exact=exact)
        return Table(self.kernels, matrix, len(tokens), self.ranks)
