"""Holds an input embedding or an LM head. Ranks split it by vocabulary."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from splitflash.kernels.interface import Kernels, Matrix
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.models.weights import Weights


@dataclass(frozen=True)
class VocabTable:
    """Holds a vector for each token. With tied weights, one table is both embedding and LM head."""

    kernels: Kernels
    matrix: Matrix  # this rank's tokens
    vocab_size: int  # of all ranks together
    tp_group: TensorParallelGroup = SINGLE_RANK

    @classmethod
    def load(
        cls, weights: Weights, module: str, vocab_size: int, hidden_size: int, *, can_embed: bool
    ) -> Self:
        """Load this rank's part. Unless it `can_embed`, it may be coarse, and only give logits."""
        shard = weights.shard(vocab_size)
        matrix = weights.table(module, shard, hidden_size, can_embed=can_embed)
        return cls(weights.kernels, matrix, vocab_size, weights.tp_group)

    @property
    def hidden_size(self) -> int:
        return self.matrix.inputs

    def embed(self, token_ids: Tensor) -> Tensor:
        """Return `[token, hidden]`."""
        if self.tp_group.world_size == 1:
            return self.kernels.embed(token_ids, self.matrix)
        # Each rank contributes the vectors of its own tokens, and zeros for the others.
        local = self.tp_group.local_range(self.vocab_size)
        clamped_ids = token_ids.clamp(local.start, local.stop - 1)
        vectors = self.kernels.embed(clamped_ids - local.start, self.matrix)
        is_local = clamped_ids == token_ids
        return self.tp_group.all_reduce(vectors * is_local[:, None])

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return float32 `[token, vocab]`, whole on every rank."""
        local_logits = self.kernels.logits(hidden_states, self.matrix)
        return self.tp_group.all_gather_columns(local_logits, self.vocab_size)

    def subset(self, token_ids: Tensor, *, exact: bool) -> "VocabTable":
        """Return a table of only these tokens, in their order."""
        local = self.tp_group.local_range(len(token_ids))
        vectors = self.embed(token_ids)[local.start : local.stop].clone()
        matrix = self.kernels.pack(vectors, exact=exact)
        return VocabTable(self.kernels, matrix, len(token_ids), self.tp_group)
