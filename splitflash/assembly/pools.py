"""Puts an engine's cache groups into pools. `pool_sizes.py` divides the room between them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from splitflash.assembly.draft_layout import DraftLayout
from splitflash.assembly.pool_sizes import (
    PagesByWindow,
    PoolSizer,
    max_held_tokens,
    pages_while_decoding,
)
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
    max_window_tokens: int | None

    @cached_property
    def sizer(self) -> PoolSizer:
        return PoolSizer(
            page_bytes={
                window: self._page_bytes(groups, self.page_size)
                for window, groups in self._groups_by_window.items()
            },
            page_size=self.page_size,
            limits=self.limits,
            prefix_reuse=self.prefix_reuse,
            max_window_tokens=self.max_window_tokens,
        )

    def default_sizes(self) -> PagesByWindow:
        """Return the sizes of a CPU's pools if `kv_cache.max_tokens` is not set."""
        longest = self.sizer.longest_request_pages
        budget = self._target_bytes(self.sizer.balanced(longest))
        budget = min(max(budget, _DEFAULT_CPU_BYTES), 4 * _DEFAULT_CPU_BYTES)
        max_tokens = self.limits.max_running * (self.limits.max_positions + self.page_size)
        sizes = self.sizer.largest_fitting(
            range(max_tokens // self.page_size + 1),
            fits=lambda sizes: self._target_bytes(sizes) <= budget,
        )
        assert sizes is not None  # pools of no pages fit any budget
        return sizes

    def plan(self, sizes: PagesByWindow) -> CacheSpec:
        """Return the target's pools at these sizes, and the other pools that go with them."""
        num_pages = max(sizes.values())
        pools = [self._target_kv_pool(window, sizes) for window in self._groups_by_window]
        layout = self.draft_layout
        if layout and layout.name != "paired":
            pools.append(self._draft_pool(num_pages * self.page_size))

        # Where every pool slides, a request may be longer than the cache.
        max_request_tokens = num_pages * self.page_size
        if all(self._max_held_tokens(pool) <= max_request_tokens for pool in pools):
            max_request_tokens = max(max_request_tokens, self.limits.max_positions)
        if self._state_groups:
            pools.append(self._state_pool(num_pages * self.page_size))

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

    @cached_property
    def _groups_by_window(self) -> dict[int | None, tuple[CacheGroup, ...]]:
        """Return the groups of each of the target's lifetimes. Paired draft pages never slide."""
        groups_by_window: dict[int | None, list[CacheGroup]] = {}
        for group in self._kv_groups:
            # A window that no request can outgrow never frees a page.
            slides = group.window is not None and group.window < self.limits.max_model_len
            groups_by_window.setdefault(group.window if slides else None, []).append(group)
        if self.drafter and self.draft_layout and self.draft_layout.name == "paired":
            groups_by_window.setdefault(None, []).extend(self.drafter.cache_groups)
        return {window: tuple(groups) for window, groups in groups_by_window.items()}

    def _target_bytes(self, sizes: PagesByWindow) -> int:
        """Return the memory of these pools, without draft KV that is paired with the target's."""
        num_bytes = 0
        for window, groups in self._groups_by_window.items():
            own_groups = tuple(group for group in groups if not group.for_drafter)
            num_bytes += sizes[window] * self._page_bytes(own_groups or groups, self.page_size)
        return num_bytes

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
            size_setting="kv_cache.max_states",
        )

    def _target_kv_pool(self, window: int | None, sizes: PagesByWindow) -> PoolSpec:
        pool = PoolSpec(
            name="full" if window is None else f"window_{window}",
            groups=self._groups_by_window[window],
            page_size=self.page_size,
            num_pages=sizes[window],
            window=window,
            caches_prefixes=self.prefix_reuse,
        )
        num_full_pages = max(sizes.values())
        if window is None or pool.num_pages == num_full_pages:
            return pool
        # Windows at regular intervals, over a full pool's worth of text, take half of the window
        # pool. The other half is for the windows at the ends of prompts and answers.
        num_windows = pool.num_pages / 2 / pages_for(window, self.page_size)
        return replace(
            pool,
            cached_window_interval=math.ceil(num_full_pages / num_windows) * self.page_size,
            size_setting="kv_cache.max_window_tokens",
        )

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

        per_request = pages_while_decoding(num_kept_tokens, layout.page_size, limits)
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
        if pool.for_drafter:
            # The window may begin and end anywhere in a page.
            return pool.window + 2 * pool.page_size + limits.num_lookahead_tokens
        return max_held_tokens(pool.window, pool.page_size, limits)
