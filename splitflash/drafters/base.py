"""What the engine asks of a drafter.

The engine owns the draft cache, its page tables and its lengths. A drafter owns only weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from splitflash.drafters.head import DraftHead
from splitflash.kernels.base import AttentionMetadata, Caches, CacheView
from splitflash.models.cache_groups import (
    DRAFT_KV,
    CacheGroup,
    draft_kv_group,
)
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import Architecture
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:  # it imports transformers, which workers do without
    from splitflash.drafters.config import DrafterConfig


class DraftLogits(NamedTuple):
    """For the next few slots of every block. It rests on the drafts before them alone."""

    logits: Tensor  # [sequence, slot, vocab] float32, which last until the next guess
    confidence: Tensor | None = None  # [sequence], for one slot: its chance, if it is reached


Proposal = Generator[DraftLogits, Tensor, None]
"""After each guess it is sent the draft drawn for that guess's last slot. It may be dropped."""


class Proposer(Protocol):
    head: DraftHead

    def propose(self, anchors: Tensor, caches: Caches, width: int) -> Proposal:
        """Guess the `width` tokens after each anchor.

        `batch` has `DrafterSpec.num_query_tokens(width)` queries a sequence, in scratch rows.
        """


class DraftKVWriter(Protocol):
    """Makes draft KV. It is all of a drafter that prefill loads."""

    def store(
        self,
        tokens: Tensor,
        aux_hidden_states: list[Tensor],
        caches: Caches,
    ) -> None:
        """Write the draft KV of the batch's tokens, given the target's tapped states for them.

        A row may depend on no later token, so that it can be chunked, cached and sent.
        """

    def load_proposer(self, weights: Weights, slots: int) -> Proposer:
        """The rest of the drafter. Unless `weights.exact`, it may take shortcuts."""


@dataclass(frozen=True)
class DrafterSpec(ABC):
    """A family is a subclass, listed in `describe.FAMILIES`."""

    methods: ClassVar[tuple[str, ...]]  # what other engines call it. The first is our name.
    architectures: ClassVar[tuple[str, ...]]  # what a config.json calls it
    # How many earlier rows of the cache `store` reads. None is all of them.
    lookback: ClassVar[int | None] = 0

    checkpoint: Checkpoint
    architecture: Architecture
    aux_layer_ids: tuple[
        int, ...
    ]  # the target's states that make the context, as `Transformer` counts
    num_draft_tokens: int  # K, unless the settings give another
    block_size: int | None  # of a family that drafts in one pass. Its K cannot pass `drafts`.

    @classmethod
    @abstractmethod
    def describe(cls, config: "DrafterConfig") -> Self: ...

    @abstractmethod
    def load(self, weights: Weights, target: Transformer, positions: int) -> DraftKVWriter: ...

    @property
    def gives_confidence(self) -> bool:
        return self.block_size is None

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """The groups that this drafter keeps. They always share one block table."""
        return (draft_kv_group(self.architecture, self.window, self.lookback),)

    @property
    def context_maths(self) -> object:
        """What shapes draft KV besides the weights and the architecture. Peers compare it."""
        return self.aux_layer_ids

    @property
    def window(self) -> int | None:
        """A block needs only the rows that are less than this far back."""
        window = self.architecture.window
        return None if window is None or self.lookback is None else window + self.lookback

    def num_query_tokens(self, width: int) -> int:
        """How many a proposal writes past the context."""
        return self.block_size or width

    def with_window(self, window: int) -> Self:
        layers = tuple(replace(layer, window=window) for layer in self.architecture.layers)
        return replace(self, architecture=replace(self.architecture, layers=layers))


def with_metadata(caches: Caches, metadata: AttentionMetadata) -> Caches:
    return {name: CacheView(view.pages, metadata) for name, view in caches.items()}


def row_by_row(caches: Caches) -> Iterator[Caches]:
    """A batch of blocks, for a drafter that takes one row of each at a time."""
    batch = caches[DRAFT_KV].metadata
    rows = batch.max_query_len
    starts = torch.arange(len(batch.request_slots) + 1, device=batch.request_slots.device)
    positions, places = (
        x.view(-1, rows).T.contiguous() for x in (batch.positions, batch.slot_mapping)
    )
    for at, place, lengths in zip(positions, places, positions + 1, strict=True):
        fields = batch.first_visible, batch.request_slots, batch.block_table
        yield with_metadata(caches, AttentionMetadata(starts, lengths, *fields, at, place, 1))
