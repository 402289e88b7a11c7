"""Puts an engine's cache groups into pools, and sizes them."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from splitflash.assembly.draft_layout import DraftLayout
from splitflash.drafters.base import DrafterSpec
from splitflash.engine.cache.spec import CacheSpec, PoolSpec, pages_for
from splitflash.engine.spec import SchedulerLimits
from splitflash.models.cache_groups import CacheGroup, CacheKind, target_groups
from splitflash.models.spec import ModelSpec

# On a CPU, an unsized cache takes this much, or up to four times it to hold one longest sequence.
_DEFAULT_CPU_BYTES = 512 << 20
# These bound the pool of states if `kv_cache.max_states` is not set. A running request takes one
# state, and the others hold snapshots of conversations that are between turns.
_MIN_STATES = 4
_MAX_STATES_PER_REQUEST = 4


@dataclass(frozen=True)
class PoolPlanner:
    """Holds all that decides one role's pools, but for their size."""

    model: ModelSpec
    drafter: DrafterSpec | None
    draft_layout: DraftLayout | None  # there is one if there is a drafter
    limits: SchedulerLimits
    page_size: int
    prefix_reuse: bool
    has_handoff: bool
    dtype: str
    max_states: int | None

    def default_num_tokens(self) -> int:
        """Return the size of a CPU's cache if `kv_cache.max_tokens` is not set."""
        usual = _DEFAULT_CPU_BYTES // self._page_bytes(self._kv_groups, page_size=1)
        one_request = self.limits.max_positions + self.page_size
        num_tokens = max(usual, min(one_request, 4 * usual))
        return min(num_tokens, self.limits.max_running * one_request)

    def plan(self, num_tokens: int) -> CacheSpec:
        """Return the pools in which each of the target's layers has room for so many tokens."""
        num_pages = num_tokens // self.page_size
        pools = self._shared_pools(num_pages)
        layout = self.draft_layout
        if layout and layout.name != "paired":
            pools.append(self._draft_pool(num_pages * self.page_size))

        # Where every pool slides, a request may be longer than the cache.
        max_request_tokens = num_pages * self.page_size
        if all(self._max_held_tokens(pool) <= max_request_tokens for pool in pools):
            max_request_tokens = max(max_request_tokens, self.limits.max_positions)
        if self._state_groups:
            pools.append(self._state_pool(num_tokens))

        sends_draft_kv = layout is not None and layout.transfer != "off"
        transferred = [
            group.name
            for pool in pools
            for group in pool.groups
            if self.has_handoff and (sends_draft_kv or not group.for_drafter)
        ]
        return CacheSpec(
            pools=tuple(pools),
            max_request_tokens=max_request_tokens,
            draft_layout=layout.name if layout else "paired",
            transferred_groups=tuple(transferred),
        )

    @cached_property
    def _kv_groups(self) -> tuple[CacheGroup, ...]:
        groups = target_groups(self.model.architecture)
        return tuple(group for group in groups if group.kind is not CacheKind.STATE)

    @cached_property
    def _state_groups(self) -> tuple[CacheGroup, ...]:
        groups = target_groups(self.model.architecture)
        return tuple(group for group in groups if group.kind is CacheKind.STATE)

    def _page_bytes(self, groups: tuple[CacheGroup, ...], page_size: int) -> int:
        num_bytes = 0
        for group in groups:
            dtype: torch.dtype = getattr(torch, group.dtype or self.dtype)
            num_bytes += math.prod(group.page_shape(page_size)) * dtype.itemsize
        return num_bytes

    def _state_pool(self, num_tokens: int) -> PoolSpec:
        """Return the pool of recurrent states. Unsized, it takes as much memory as the KV does."""
        num_states = self.max_states
        if num_states is None:
            kv_bytes = self._page_bytes(self._kv_groups, page_size=num_tokens)
            num_states = kv_bytes // self._page_bytes(self._state_groups, self.page_size)
            states_per_request = _MAX_STATES_PER_REQUEST if self.prefix_reuse else 1
            num_states = min(num_states, states_per_request * self.limits.max_running)
            num_states = max(num_states, _MIN_STATES)
        return PoolSpec(
            name="state",
            groups=self._state_groups,
            page_size=self.page_size,
            num_pages=num_states,
            caches_prefixes=self.prefix_reuse,
        )

    def _shared_pools(self, num_pages: int) -> list[PoolSpec]:
        """Return a pool for each of the target's lifetimes. Paired draft pages join `full`."""
        groups_by_window: dict[int | None, list[CacheGroup]] = {}
        for group in self._kv_groups:
            # A window that no request can outgrow never frees a page.
            slides = group.window is not None and group.window < self.limits.max_model_len
            groups_by_window.setdefault(group.window if slides else None, []).append(group)
        if self.drafter and self.draft_layout and self.draft_layout.name == "paired":
            groups_by_window.setdefault(None, []).extend(self.drafter.cache_groups)
        return [
            PoolSpec(
                name="full" if window is None else f"window_{window}",
                groups=tuple(groups),
                page_size=self.page_size,
                num_pages=num_pages,
                window=window,
                caches_prefixes=self.prefix_reuse,
            )
            for window, groups in groups_by_window.items()
        ]

    def _draft_pool(self, num_target_tokens: int) -> PoolSpec:
        """Return the drafter's own pool. It has room for whatever the target's pools can hold."""
        assert self.drafter and self.draft_layout
        layout = self.draft_layout
        limits = self.limits
        window = self.drafter.window
        sends_all_pages = layout.transfer == "full"
        num_kept_tokens = limits.max_model_len
        if window is not None and not sends_all_pages:
            num_kept_tokens = min(window, num_kept_tokens)

        # A request keeps the pages that its lookups took, and another would then find none.
        num_tokens_ahead = max(limits.num_lookahead_tokens, 1 + limits.max_lookup_tokens)
        # What a request keeps may start anywhere in a page, which takes up to one page more.
        per_request = pages_for(num_kept_tokens + num_tokens_ahead, layout.page_size) + 1
        like_target = pages_for(num_target_tokens, layout.page_size)
        num_pages = limits.max_running * min(per_request, like_target)
        if layout.name == "unpaired":
            num_pages = min(num_pages, like_target)
        return PoolSpec(
            name=layout.name,
            groups=self.drafter.cache_groups,
            page_size=layout.page_size,
            num_pages=num_pages,
            window=window,
            caches_prefixes=False,
            is_arena=layout.name == "dense",
            sends_all_pages=sends_all_pages,
        )

    def _max_held_tokens(self, pool: PoolSpec) -> int:
        """Return an upper bound of the room that one request takes in a pool."""
        limits = self.limits
        if pool.sends_chunk_by_chunk:
            return limits.max_positions
        assert pool.window is not None
        window = pool.window + 2 * pool.page_size  # it may begin and end anywhere in a page
        if pool.for_drafter:
            return window + limits.num_lookahead_tokens
        # A prompt holds the window of its prefix cache hit, and a window of its own.
        return 2 * window + limits.max_prefill_tokens_in_flight + limits.num_lookahead_tokens
