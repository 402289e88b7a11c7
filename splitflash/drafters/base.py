"""Defines what the engine asks of a drafter.

A drafter owns only weights. The engine owns the draft KV, its block tables and its lengths.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from splitflash.drafters.head import DraftHead
from splitflash.kernels.interface import AttentionMetadata, Caches, CacheView
from splitflash.models.cache_groups import DRAFT_KV, CacheGroup, draft_kv_groups
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import Architecture
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:  # it imports transformers, which workers do without
    from splitflash.drafters.config import DrafterConfig


class DraftLogits(NamedTuple):
    """Holds every sequence's logits for its next draft position, or for the next several.

    They may depend on earlier draft tokens, but not on one that is sampled from them.
    """

    logits: Tensor  # [sequence, draft position, vocab] float32, valid until the next are yielded
    # With one draft position: the estimated chance that it is accepted, if those before it are.
    confidence: Tensor | None = None  # [sequence]


Proposal = Generator[DraftLogits, Tensor, None]
"""Yields logits, and is then sent the tokens that were sampled at their last draft position.

The engine may drop it at any point.
"""


class Proposer(Protocol):
    """Computes draft logits. Only a worker that decodes loads it."""

    head: DraftHead

    def propose(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Proposal:
        """Yield the logits of the `num_draft_tokens` positions after each sequence's anchor.

        The metadata in `caches` has `DrafterSpec.num_query_tokens` queries for each sequence, from
        its anchor on. The KV that is written there is scratch, and is never committed.
        """


class DraftKVWriter(Protocol):
    """Writes draft KV. It is the only part of a drafter that a prefill worker loads."""

    def store(self, token_ids: Tensor, aux_hidden_states: list[Tensor], caches: Caches) -> None:
        """Write the draft KV of a step's tokens, given the target's aux hidden states for them.

        A token's draft KV must depend on no later token, so that it can be computed in chunks,
        cached and sent.
        """

    def load_proposer(self, weights: Weights, num_request_slots: int) -> Proposer:
        """Load the rest of the drafter. It may take shortcuts unless `weights.exact` is set."""


@dataclass(frozen=True, kw_only=True)
class DrafterSpec(ABC):
    """Describes a drafter before it loads. A family is a subclass in `describe.FAMILIES`."""

    # These are the values of `speculative.method`. The first is our name, the rest other engines'.
    methods: ClassVar[tuple[str, ...]]
    architectures: ClassVar[tuple[str, ...]]  # as in a config's `architectures`
    # For a token, `store` reads what is cached of so many earlier tokens. None means all of them.
    lookback: ClassVar[int | None] = 0

    checkpoint: Checkpoint
    architecture: Architecture
    aux_layer_ids: tuple[int, ...]  # counted as `Transformer` counts them
    num_draft_tokens: int  # K, unless the settings give another
    # Only a family that drafts in one pass has a draft block. `num_draft_tokens` is then its limit.
    block_size: int | None = None

    @classmethod
    @abstractmethod
    def from_config(cls, config: "DrafterConfig") -> Self:
        """Return the spec, or raise a `SetupError` that names the key which we cannot follow."""

    @abstractmethod
    def load_kv_writer(
        self, weights: Weights, target: Transformer, max_positions: int
    ) -> DraftKVWriter:
        """Load the part of the drafter that writes draft KV."""

    @property
    def can_shorten_block(self) -> bool:
        """Tell whether a draft block may end at the last draft that is wanted.

        A causal one may. In any other, the later positions improve the earlier ones' drafts.
        """
        return False

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Return the groups that this drafter keeps. They always share one block table."""
        return draft_kv_groups(self.architecture, self.window, self.lookback)

    @property
    def context_maths(self) -> object:
        """Return all that decides draft KV, besides weights and architecture. Peers compare it."""
        return self.aux_layer_ids

    @property
    def window(self) -> int | None:
        """Return how far back drafting needs cached tokens, or None if it needs them all."""
        attention_window = self.architecture.window
        if attention_window is None or self.lookback is None:
            return None
        return attention_window + self.lookback

    def num_query_tokens(self, num_draft_tokens: int) -> int:
        """Return for how many positions of each sequence a proposal writes scratch KV."""
        if self.block_size is None:
            return num_draft_tokens
        if self.can_shorten_block:
            num_unwanted = self.num_draft_tokens - num_draft_tokens
            return self.block_size - num_unwanted
        return self.block_size

    def with_window(self, window: int) -> Self:
        """Return a copy that follows the setting `speculative.window`."""
        return replace(self, architecture=self.architecture.with_window(window))


def with_metadata(caches: Caches, metadata: AttentionMetadata) -> Caches:
    """Return the same pages with other metadata."""
    return {name: CacheView(view.pages, metadata) for name, view in caches.items()}


def split_by_draft_position(caches: Caches) -> Iterator[Caches]:
    """Yield a proposal's caches for each draft position in turn, with one query a sequence."""
    metadata = caches[DRAFT_KV].metadata
    request_slots = metadata.request_slots
    query_start_loc = torch.arange(len(request_slots) + 1, device=request_slots.device)
    # These three are [draft position, sequence].
    positions = metadata.positions.view(-1, metadata.max_query_len).T.contiguous()
    slot_mapping = metadata.slot_mapping.view(-1, metadata.max_query_len).T.contiguous()
    seq_lens = positions + 1
    for draft_position in range(metadata.max_query_len):
        one_position = AttentionMetadata(
            query_start_loc=query_start_loc,
            seq_lens=seq_lens[draft_position],
            first_visible=metadata.first_visible,
            request_slots=request_slots,
            block_table=metadata.block_table,
            positions=positions[draft_position],
            slot_mapping=slot_mapping[draft_position],
            max_query_len=1,
        )
        yield with_metadata(caches, one_position)
