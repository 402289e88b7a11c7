"""Holds what EAGLE-3 and MTP share: one layer that drafts a chain of tokens, one at a time.

The layer's input joins a token with the hidden state of the position before it. We keep the
resulting KV at the token's position, so that a page depends only on the text up to its end. The
next token needs this position's hidden state, so that is cached too, in the per-token group
`draft_hidden_states`. It then crosses chunks, cached prefixes and the hand-off as any KV does.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import (
    DrafterSpec,
    DraftLogits,
    Proposal,
    split_by_draft_position,
    with_metadata,
)
from splitflash.drafters.head import DraftHead
from splitflash.kernels.interface import Caches, Forward
from splitflash.models.cache_groups import (
    DRAFT_HIDDEN_STATES,
    DRAFT_KV,
    CacheGroup,
    draft_hidden_states_group,
)
from splitflash.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class ChainSpec(DrafterSpec):
    lookback = 1

    @property
    def hidden_states_group(self) -> CacheGroup:
        return draft_hidden_states_group(self.architecture, self.window)

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return (*super().cache_groups, self.hidden_states_group)


class HiddenStateCache:
    """Stores and loads the group `draft_hidden_states`.

    A hidden state is cut into one part for each KV head, and a rank keeps the parts of its heads.
    """

    def __init__(self, spec: ChainSpec, weights: Weights) -> None:
        group = spec.hidden_states_group
        self._kernels = weights.kernels
        self._tp_group = weights.tp_group
        self._hidden_size = spec.architecture.hidden_size
        self._padded_size = group.num_heads * group.head_dim
        self._local_columns = weights.shard_heads(group.num_heads, group.head_dim).local
        self._num_replicas = max(1, weights.tp_group.world_size // group.num_heads)

    def store_and_shift(self, hidden_states: Tensor, caches: Caches) -> Tensor:
        """Store each token's hidden state, and return that of the position before each token.

        Where that position is not visible, as before a sequence's start, the result is zeros.
        """
        pages, metadata = caches[DRAFT_HIDDEN_STATES]
        if self._tp_group.world_size == 1:
            return self._kernels.store_hidden_states(hidden_states, pages, metadata)
        padded = F.pad(hidden_states, (0, self._padded_size - self._hidden_size))
        local_part = padded[:, self._local_columns].contiguous()
        return self._all_gather(self._kernels.store_hidden_states(local_part, pages, metadata))

    def load_before_anchors(self, caches: Caches) -> Tensor:
        """Return `[sequence, hidden]`: the hidden state of the position before each anchor."""
        pages, metadata = caches[DRAFT_HIDDEN_STATES]
        if self._tp_group.world_size == 1:
            return self._kernels.load_hidden_states(self._hidden_size, pages, metadata)
        local_size = self._local_columns.stop - self._local_columns.start
        return self._all_gather(self._kernels.load_hidden_states(local_size, pages, metadata))

    def _all_gather(self, local_part: Tensor) -> Tensor:
        distinct_parts = self._tp_group.all_gather(local_part)[:: self._num_replicas]
        padded = torch.cat(distinct_parts, dim=1)
        return padded[:, : self._hidden_size].contiguous()


class ChainProposer:
    """Runs the layer once for each draft position, on the token and the state from the last run.

    `draft_step(caches, token_ids, hidden_states)` returns the next hidden states, the logits from
    `head`, and the highest probability among them.
    """

    def __init__(
        self, hidden_state_cache: HiddenStateCache, head: DraftHead, draft_step: Forward
    ) -> None:
        self.head = head
        self._hidden_state_cache = hidden_state_cache
        self._run_draft_step = draft_step

    def propose(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Proposal:
        token_ids = anchors
        hidden_states = self._hidden_state_cache.load_before_anchors(caches)

        # The first visible token had no earlier hidden state to read, so its KV is hidden too.
        # If that token is the anchor itself, it stays visible: a query needs at least one key.
        metadata = caches[DRAFT_KV].metadata
        anchor_positions = metadata.seq_lens - num_draft_tokens
        first_visible = torch.minimum(metadata.first_visible + 1, anchor_positions)
        caches = with_metadata(caches, replace(metadata, first_visible=first_visible))

        for position_caches in split_by_draft_position(caches):
            hidden_states, logits, confidence = self._run_draft_step(
                position_caches, token_ids, hidden_states
            )
            token_ids = yield DraftLogits(self.head.to_target_vocab(logits[:, None]), confidence)
