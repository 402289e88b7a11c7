"""Decides which pages each request holds, in every pool. It counts ids, and touches no tensor."""

import math
from collections.abc import Iterator

from splitflash.engine.cache.block_table import BlockTable
from splitflash.engine.cache.pool_managers import (
    FullAttentionManager,
    PoolManager,
    SlidingWindowManager,
)
from splitflash.engine.cache.spec import CacheSpec, PoolSpec
from splitflash.engine.cache.state_manager import StateManager
from splitflash.engine.plan import BlockTableUpdate, PageCopy
from splitflash.engine.request import Request
from splitflash.engine.spec import SchedulerLimits
from splitflash.messages import PageUsage

PagesByPool = dict[str, list[int]]


class KVCacheManager:
    """Asks each pool's manager, and changes either all pools or none."""

    def __init__(self, spec: CacheSpec, limits: SchedulerLimits) -> None:
        self.spec = spec
        self.managers = {pool.name: _make_manager(pool, limits) for pool in spec.pools}

    def usage(self) -> tuple[int, int]:
        """Return how many pages are in use, and how many there are.

        The target's pools count as one, of the size that `kv_cache.max_tokens` gives. It is as full
        as the fullest of them, since that one stops admission. An unpaired draft pool is added.
        States are no pages of KV, and show only in `usage_by_group`.
        """
        pools = [self.managers[spec.name].pool for spec in self.spec.target_kv_pools]
        num_pages = max(pool.num_pages for pool in pools)
        num_in_use = max(math.ceil(pool.num_in_use * num_pages / pool.num_pages) for pool in pools)
        for manager in self.managers.values():
            if manager.spec.for_drafter and self.spec.draft_layout != "paired":
                num_in_use += manager.pool.num_in_use
                num_pages += manager.pool.num_pages
        return num_in_use, num_pages

    def usage_by_group(self) -> dict[str, PageUsage]:
        """Return each cache group's pages. Groups that share a pool have the same figures."""
        usage = {}
        for group, spec in self.spec.pool_of.items():
            pool = self.managers[spec.name].pool
            usage[group] = PageUsage(pool.num_in_use, pool.num_pages, pool=spec.name)
        return usage

    def limiting_setting(self, requests: list[Request]) -> str | None:
        """Name the setting that sizes the first pool in which one of the requests found no room."""
        for request in requests:
            if request.waits_for_pool:
                return self.managers[request.waits_for_pool].spec.size_setting
        return None

    def manager_of(self, group_name: str) -> PoolManager:
        return self.managers[self.spec.pool_of[group_name].name]

    def find_hit(self, request: Request) -> int:
        """Return how many of a waiting request's tokens need not be computed."""
        # The last token is always computed, for its logits, or is the anchor of a resumed request.
        max_tokens = len(request.token_ids) - 1
        managers = list(self.managers.values())
        kv_managers = [manager for manager in managers if not manager.spec.holds_states]
        request.num_matched_tokens = _longest_hit(kv_managers, request, max_tokens)
        if any(pool.cached_window_interval for pool in self.spec.pools):
            full = [manager for manager in kv_managers if manager.spec.window is None]
            request.num_full_pool_hit_tokens = _longest_hit(full, request, max_tokens)
        if self.spec.state_pool:
            return _longest_hit(managers, request, request.num_matched_tokens)
        return request.num_matched_tokens

    def reserve(self, request: Request, slot: int, end: int, num_running: int) -> bool:
        """Give a new request its pages for the positions below `end`, if they fit.

        It reuses what it can of the prefix cache, and sets `request.num_cached_tokens`. Any
        hits among `request.loadable_pages` get new pages, which go in `request.unloaded_pages`.
        If the pages do not fit, it sets `request.waits_for_pool`.
        """
        max_reused_tokens = len(request.token_ids) - 1
        num_cached_tokens = 0
        # With a remote prefill, each pool reuses what it has, and the rest is pulled. Otherwise
        # all pools have to agree on one position from which prefill goes on.
        if not request.remote_prefill:
            num_cached_tokens = self.find_hit(request)
            max_reused_tokens = num_cached_tokens

        tables = {}
        ends = {}
        hits = {}
        for name, manager in self.managers.items():
            tables[name] = manager.new_table(request, max_reused_tokens)
            ends[name] = manager.end_at_admission(request, num_cached_tokens, end)
            num_needed = manager.count_missing_pages(tables[name], ends[name])
            hits[name] = manager.cached_hits(tables[name])
            num_needed += manager.pool.count_evictable(hits[name])
            num_needed += len(manager.unloaded_indices(tables[name]))
            if request.will_decode:
                num_needed += _watermark(manager, num_running)
            if num_needed > manager.pool.num_available:
                request.waits_for_pool = name
                return False

        request.waits_for_pool = None
        request.slot = slot
        request.block_tables = tables
        request.num_cached_tokens = num_cached_tokens
        self.pin(hits)
        for name, manager in self.managers.items():
            request.unloaded_pages += manager.allocate_unloaded(request)
            manager.extend(request, ends[name])
        return True

    def copies_at_admission(self, request: Request) -> list[PageCopy]:
        """Return the copies that have to run before a newly admitted request's first step."""
        managers = self.managers.values()
        return [copy for manager in managers for copy in manager.copies_at_admission(request)]

    def prepare_step(self, request: Request, end: int) -> None:
        """Tell the pools that the next step may compute the request's positions below `end`."""
        for manager in self.managers.values():
            manager.prepare_step(request, end)

    def extend(self, request: Request, end: int) -> bool:
        """Give a running request pages for the positions below `end`, if they fit."""
        request.waits_for_pool = self._find_short_pool(request.block_tables, end)
        if request.waits_for_pool:
            return False
        for manager in self.managers.values():
            manager.extend(request, end)
        return True

    def fork(self, parent: Request, child: Request, slot: int, end: int) -> list[PageCopy] | None:
        """Let another choice share the full pages of a prompt that has just been computed.

        Returns the copies that give it the prompt's other pages, or None if there is no room.
        """
        tables = {name: manager.forked_table(parent) for name, manager in self.managers.items()}
        if self._find_short_pool(tables, end):
            return None

        child.slot = slot
        child.block_tables = tables
        self.pin(child.held_pages)
        self.extend(child, end)
        copies = []
        for name, table in tables.items():
            pool = self.managers[name].spec
            num_prompt_pages = pool.num_table_entries(parent.num_prefill_tokens)
            for index in range(table.first_new_index, num_prompt_pages):
                source = parent.block_tables[name].page_ids[index]
                copies.append(PageCopy(name, source, destination=table.page_ids[index]))
        return copies

    def cache_and_free_pages(self, request: Request) -> None:
        """After a step, cache the request's full pages, and free those behind a window."""
        for manager in self.managers.values():
            manager.cache_and_free_pages(request)

    def free(self, request: Request) -> None:
        """Release all of a request's pages. Calling it again does nothing."""
        self.unpin(request.held_pages)
        for manager in self.managers.values():
            manager.on_request_end(request)
        request.block_tables = {}

    def pin(self, pages: PagesByPool) -> PagesByPool:
        """Take a reference to each page, so that none is reused whatever becomes of its request."""
        for name, page_ids in pages.items():
            for page_id in page_ids:
                self.managers[name].pool.hold(page_id)
        return pages

    def unpin(self, pages: PagesByPool) -> None:
        """Release the pages, and empty the lists."""
        for name, page_ids in pages.items():
            # The last page goes first, so that a cached prefix is evicted after what follows it.
            while page_ids:
                self.managers[name].pool.release(page_ids.pop())

    def take_table_updates(self, request: Request) -> Iterator[BlockTableUpdate]:
        """Yield the entries that the device's block tables lack, and count them as sent."""
        assert request.slot is not None
        for name, table in request.block_tables.items():
            first_index = table.first_unsent_index
            if first_index < len(table.page_ids):
                page_ids = tuple(table.page_ids[first_index:])
                table.first_unsent_index = len(table.page_ids)
                yield BlockTableUpdate(name, request.slot, first_index, page_ids)

    def _find_short_pool(self, tables: dict[str, BlockTable], end: int) -> str | None:
        """Name the first pool that cannot extend its table to `end`, if there is one."""
        for name, manager in self.managers.items():
            if manager.count_missing_pages(tables[name], end) > manager.pool.num_available:
                return name
        return None


def _make_manager(spec: PoolSpec, limits: SchedulerLimits) -> PoolManager:
    if spec.holds_states:
        return StateManager(spec, limits)
    if spec.window is None:
        return FullAttentionManager(spec, limits)
    return SlidingWindowManager(spec, limits)


def _longest_hit(managers: list[PoolManager], request: Request, max_tokens: int) -> int:
    """Return the last position, up to `max_tokens`, that all these pools can serve."""
    if request.job.prompt_logprobs is not None and request.num_output_tokens == 0:
        return 0  # the cache keeps no logits
    if not any(manager.prefix_cache for manager in managers):
        return 0
    # A window or a state that serves one length need not serve a shorter, so ask until all agree.
    while True:
        num_tokens = max_tokens
        for manager in managers:
            num_tokens = manager.longest_hit(request, num_tokens)
        if num_tokens == max_tokens:
            return num_tokens
        max_tokens = num_tokens


def _watermark(manager: PoolManager, num_running: int) -> int:
    """Return how many pages an admission leaves free, for the running requests to grow into.

    A pool that is filled to the brim would at once preempt what prefill has just computed.
    """
    if manager.spec.for_drafter:
        return 0  # it is sized to go with the target's pools, which run short first
    if manager.spec.holds_states:
        return 0  # a state does not grow
    return min(2 * num_running, manager.spec.num_pages // 32)
