"""The KV cache as data: its pools of page ids, and the cache groups that each pool addresses."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from splitflash.config.schema import Layout
from splitflash.models.cache_groups import CacheGroup, CacheKind


def pages_for(num_tokens: int, page_size: int) -> int:
    """Return how many pages it takes to hold so many tokens."""
    return -(-num_tokens // page_size)


@dataclass(frozen=True)
class PoolSpec:
    """Page ids that some cache groups share, because their pages have one lifetime.

    A request has one block table for each pool. Page 7 of the pool is page 7 in the tensor of
    each of its groups.
    """

    name: str
    groups: tuple[CacheGroup, ...]
    page_size: int
    num_pages: int  # besides the scratch page
    # Pages that lie further back than this are freed. With None, a request keeps all its pages.
    window: int | None = None
    # Full pages stay in the prefix cache after their request has ended.
    caches_prefixes: bool = True
    # Each request slot owns a fixed run of the pages. This is the `dense` layout.
    is_arena: bool = False
    # A hand-off sends the whole prompt's pages, even those behind the window.
    sends_all_pages: bool = False
    # A window pool that is smaller than the full pool cannot cache all that the full pool does. It
    # prefers the windows that end at multiples of this many tokens. With None, all pages are equal.
    cached_window_interval: int | None = None
    size_setting: str = "kv_cache.max_tokens"  # an operator raises this to make the pool larger

    @cached_property
    def for_drafter(self) -> bool:
        """Whether only the drafter reads these pages."""
        return all(group.for_drafter for group in self.groups)

    @cached_property
    def holds_states(self) -> bool:
        """Whether each page is one whole recurrent state. Snapshots are then `page_size` apart."""
        return any(group.kind is CacheKind.STATE for group in self.groups)

    @property
    def sends_chunk_by_chunk(self) -> bool:
        """Whether pages travel as they are finished. A window or a state waits for the end."""
        return not self.holds_states and (self.window is None or self.sends_all_pages)

    def num_table_entries(self, num_tokens: int) -> int:
        """Return how many entries of a block table hold what a request keeps of so many tokens."""
        return 1 if self.holds_states else pages_for(num_tokens, self.page_size)


@dataclass(frozen=True)
class CacheSpec:
    """All of one engine's pools."""

    pools: tuple[PoolSpec, ...]
    # One request may hold at most so many tokens, its lookahead included.
    max_request_tokens: int
    draft_layout: Layout = "paired"
    # The names of the groups that a hand-off moves. An aggregated server has none.
    transferred_groups: tuple[str, ...] = ()

    @classmethod
    def without_windows(
        cls, groups: tuple[CacheGroup, ...], page_size: int, num_pages: int, num_states: int
    ) -> Self:
        """Return pools that keep every page, as training and the GPU check do."""
        state_groups = tuple(group for group in groups if group.kind is CacheKind.STATE)
        token_groups = tuple(group for group in groups if group not in state_groups)
        pools = [PoolSpec("full", token_groups, page_size, num_pages)]
        if state_groups:
            pools.append(
                PoolSpec("state", state_groups, page_size, num_states, caches_prefixes=False)
            )
        return cls(pools=tuple(pools), max_request_tokens=num_pages * page_size)

    @cached_property
    def state_pool(self) -> PoolSpec | None:
        """Return the pool of recurrent states, which only a hybrid model has."""
        return next((pool for pool in self.pools if pool.holds_states), None)

    @cached_property
    def groups(self) -> dict[str, CacheGroup]:
        return {group.name: group for pool in self.pools for group in pool.groups}

    @cached_property
    def pool_of(self) -> dict[str, PoolSpec]:
        """Map each group's name to the pool that addresses it."""
        return {group.name: pool for pool in self.pools for group in pool.groups}

    @cached_property
    def target_kv_pools(self) -> tuple[PoolSpec, ...]:
        """Return the pools of the target's KV. Paired draft KV is in one of them."""
        pools = [pool for pool in self.pools if not pool.holds_states]
        if self.draft_layout != "paired":
            pools = [pool for pool in pools if not pool.for_drafter]
        return tuple(pools)

    @property
    def num_target_tokens(self) -> int:
        """Return the tokens that the target's largest pool has room for: `kv_cache.max_tokens`."""
        return max(pool.num_pages * pool.page_size for pool in self.target_kv_pools)
