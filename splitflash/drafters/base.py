"""What the engine asks of a drafter.

The engine owns the draft cache, its page tables and its lengths. A drafter owns only weights.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from torch import Tensor

from splitflash.kernels.base import Batch
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import Architecture
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights


class ContextEncoder(Protocol):
    """Makes draft KV. It is all of a drafter that prefill loads."""

    def store(self, tapped: list[Tensor], cache: Tensor, batch: Batch) -> None:
        """Write the draft KV of the batch's tokens, given the target's tapped states for them."""


class Proposer(Protocol):
    def propose(self, anchors: Tensor, cache: Tensor, batch: Batch, width: int) -> Tensor:
        """Logits for the `width` tokens after each anchor, `[sequence, width, vocab]` float32.

        `batch` has `block_size` queries for each sequence. Their rows are scratch.
        """


@dataclass(frozen=True)
class DrafterSpec(ABC):
    checkpoint: Checkpoint
    architecture: Architecture
    taps: tuple[int, ...]  # the target layers whose outputs make the context
    block_size: int  # rows that one proposal writes past the context
    max_drafts: int
    # For a cheaper head, draft only tokens below this id. A BPE vocabulary has common ones first.
    shortlist: int | None = field(default=None, kw_only=True)

    def with_window(self, window: int) -> Self:
        layers = tuple(replace(layer, window=window) for layer in self.architecture.layers)
        return replace(self, architecture=replace(self.architecture, layers=layers))

    @abstractmethod
    def load_encoder(self, weights: Weights, rope: Tensor) -> ContextEncoder: ...

    @abstractmethod
    def load_proposer(self, weights: Weights, rope: Tensor, target: Transformer) -> Proposer: ...
