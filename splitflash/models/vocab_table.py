"""An embedding or a head: a matrix with a row for each token, of which each rank holds a part."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from splitflash.kernels.base import Kernels, Matrix
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.models.weights import Weights


@dataclass(frozen=True)
class VocabTable:
    kernels: Kernels
    matrix: Matrix
    size: int  # on all ranks together
    tp_group: TensorParallelGroup = SINGLE_RANK

    @classmethod
    def load(cls, weights: Weights, module: str, size: int, width: int, *, exact: bool) -> Self:
        """Only an exact one is sure to have rows that can be looked up."""
        matrix = weights.matrix({module: weights.share(size)}, width, exact=exact)
        return cls(weights.kernels, matrix, size, weights.tp_group)

    @property
    def width(self) -> int:
        return self.matrix.inputs

    def rows(self, tokens: Tensor) -> Tensor:
        if self.tp_group.world_size == 1:
            return self.kernels.embed(tokens, self.matrix)
        own = self.tp_group.span(self.size)
        nearest = tokens.clamp(own.start, own.stop - 1)
        rows = self.kernels.embed(nearest - own.start, self.matrix)
        return self.tp_group.all_reduce(rows * (nearest == tokens)[:, None])

    def logits(self, states: Tensor) -> Tensor:
        return self.tp_group.all_gather_columns(self.kernels.logits(states, self.matrix), self.size)

    def subset(self, tokens: Tensor, *, exact: bool) -> "VocabTable":
        own = self.tp_group.span(len(tokens))
        matrix = self.kernels.pack(self.rows(tokens)[own.start : own.stop].clone(), exact=exact)
        return VocabTable(self.kernels, matrix, len(tokens), self.tp_group)
