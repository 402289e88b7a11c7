"""What EAGLE-3 and MTP share: one layer that drafts token by token, from the target's states.

A row joins a token with the state of the position before it. Kept at the token's position, it
needs nothing that comes later, so a page depends only on the text up to its end. For the next row,
the cache also keeps each position's state, in a per-token group. That state then crosses
chunks, cached prefixes and the hand-off as any KV does.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import DrafterSpec, DraftLogits, Proposal, row_by_row, with_metadata
from splitflash.drafters.head import DraftHead
from splitflash.kernels.base import Caches, Forward
from splitflash.models.cache_groups import (
    DRAFT_HIDDEN_STATES,
    DRAFT_KV,
    CacheGroup,
    draft_hidden_states_group,
)
from splitflash.models.spec import Architecture
from splitflash.models.weights import Weights


@dataclass(frozen=True)
class ChainSpec(DrafterSpec):
    lookback = 1

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        hidden_states = draft_hidden_states_group(self.architecture, self.window)
        return (*super().cache_groups, hidden_states)


class KeptStates:
    """A state lies across the KV heads, so a rank keeps only the part that is in its own."""

    def __init__(self, weights: Weights, arch: Architecture) -> None:
        self._kernels, self._ranks = weights.kernels, weights.tp_group
        self._width, self._heads = arch.hidden_size, arch.num_kv_heads

    def keep(self, states: Tensor, caches: Caches) -> Tensor:
        """As `Kernels.keep`."""
        cache, batch = caches[DRAFT_HIDDEN_STATES]
        if self._ranks.world_size == 1:
            return self._kernels.store_hidden_states(states, cache, batch)
        size, own = _room(cache) // cache.shape[1], self._ranks.part(self._heads)
        padded = F.pad(states, (0, size * self._heads - self._width))
        part = padded[:, own.start * size : own.stop * size].contiguous()
        return self._whole(self._kernels.store_hidden_states(part, cache, batch))

    def recall(self, caches: Caches) -> Tensor:
        cache, batch = caches[DRAFT_HIDDEN_STATES]
        if self._ranks.world_size == 1:
            return self._kernels.load_hidden_states(self._width, cache, batch)
        return self._whole(self._kernels.load_hidden_states(_room(cache), cache, batch))

    def _whole(self, part: Tensor) -> Tensor:
        copies = max(1, self._ranks.world_size // self._heads)
        return torch.cat(self._ranks.all_gather(part)[::copies], dim=1)[
            :, : self._width
        ].contiguous()


def _room(cache: Tensor) -> int:
    _, parts, _, dim = cache.shape
    return parts * dim


class ChainProposer:
    """From a row's token and state, `guess` gives the next state, its scores and their peak."""

    def __init__(self, states: KeptStates, head: DraftHead, guess: Forward) -> None:
        self.states, self.head, self.guess = states, head, guess

    def propose(self, anchors: Tensor, caches: Caches, width: int) -> Proposal:
        tokens, state = anchors, self.states.recall(caches)
        batch = caches[DRAFT_KV].metadata
        # The context's first row had no state to read, so only its own block sees it.
        hidden = torch.minimum(batch.first_visible + 1, batch.seq_lens - width)
        for row in row_by_row(with_metadata(caches, replace(batch, first_visible=hidden))):
            state, scores, chance = self.guess(row, tokens, state)
            tokens = yield DraftLogits(self.head.spread(scores[:, None]), chance)
