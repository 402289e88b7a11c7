"""The scheduler's side of the cache tiers. It counts pages, and waits for nothing.

A request's way through it:

1. Near the front of the queue, the tiers are searched for its pages.
2. At admission, those pages count as prefix cache hits, if loading them is faster than computing.
3. It holds its slot and pages while they load, as `LOADING`. They then enter the prefix cache.
4. If any has failed, the request is admitted again, with a hit that does without that page.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from splitflash.engine.cache.kv_cache_manager import KVCacheManager, PagesByPool
from splitflash.engine.request import Request, RequestStatus, UnloadedPage
from splitflash.engine.tiers.costs import TierCosts
from splitflash.engine.tiers.search import StoredPages, search_tiers
from splitflash.engine.tiers.store import PageStore, StartTask, TaskResult, TierPage, TierTask
from splitflash.engine.tiers.write_behind import WriteBehind
from splitflash.messages import TierName, TierStatus

log = logging.getLogger(__name__)

# A later search would be fresher, and an earlier one never keeps an admission waiting.
_SEARCH_AHEAD = 8


@dataclass
class _Search:
    future: Future[StoredPages]
    available_at_last_try: dict[str, int] = field(default_factory=dict)  # pages, by pool


class _Task(NamedTuple):
    future: Future[TaskResult]
    pinned_pages: PagesByPool


class _Load(NamedTuple):
    task: _Task
    request: Request
    stored: StoredPages
    pages: list[UnloadedPage]
    num_saved_tokens: int


class _Choice(NamedTuple):
    """Says what the tiers would do for the request that is up for admission."""

    num_saved_tokens: int = 0
    num_declined_tokens: int = 0


class TierManager:
    """Belongs to the scheduler's thread. The store's threads do all that grows with a request."""

    def __init__(
        self, kv_cache: KVCacheManager, store: PageStore, clock: Callable[[], float]
    ) -> None:
        self.costs = TierCosts(clock)
        self.searcher: Executor = ThreadPoolExecutor(1, thread_name_prefix="tier-searches")
        # With tensor parallelism, this starts a task on every rank.
        self.start_task: StartTask = store.start
        # This is called on another thread when it is time to `poll`.
        self.on_work_done: Callable[[], object] = lambda: None

        self._kv_cache = kv_cache
        self._store = store
        self._pools = [pool for pool in kv_cache.spec.pools if pool.caches_prefixes]
        self._write_behind = WriteBehind(kv_cache, store.page_bytes)
        self._may_save = True
        self._searches: dict[Request, _Search] = {}
        self._choice = _Choice()
        self._loads: list[_Load] = []
        self._save: _Task | None = None

        self._num_hit_tokens = 0
        self._num_declined_tokens = 0
        self._num_unwritten_pages = 0
        self._num_damaged_pages = 0
        self._loaded_bytes: Counter[TierName] = Counter()
        self._written_bytes: Counter[TierName] = Counter()

    def status(self) -> TierStatus:
        num_saving = sum(map(len, self._save.pinned_pages.values())) if self._save else 0
        return TierStatus(
            hit_tokens=self._num_hit_tokens,
            declined_tokens=self._num_declined_tokens,
            dropped_pages=self._write_behind.num_dropped + self._num_unwritten_pages,
            damaged_pages=self._num_damaged_pages,
            unsaved_pages=len(self._write_behind) + num_saving,
            loaded_bytes=dict(self._loaded_bytes),
            written_bytes=dict(self._written_bytes),
            used_bytes=self._store.used_bytes(),
        )

    def poll(self, waiting: list[Request]) -> Iterator[tuple[Request, bool]]:
        """Yield each request whose load has ended, and whether all its pages have come."""
        if self._save and self._save.future.done():
            result = self._end_task(self._save)
            self._save = None
            self._num_unwritten_pages += len(result.failed)
            self._written_bytes.update(result.num_bytes)
        for load in [load for load in self._loads if load.task.future.done()]:
            self._loads.remove(load)
            is_whole = self._end_load(load)
            if load.request.status is RequestStatus.LOADING:  # it may have been aborted
                yield load.request, is_whole
        for request in waiting[:_SEARCH_AHEAD]:
            self.is_searching(request)

    def on_request_end(self, request: Request) -> None:
        """Hear of a request that ends or is preempted, before it gives up its pages."""
        if request.status is not RequestStatus.LOADING:  # a failed load's retry needs its search
            self._forget_search(request)
        if request.block_tables and request.num_computed_tokens:
            self._write_behind.add_ended_request(request)

    # Loading.

    def is_searching(self, request: Request) -> bool:
        """Return whether the request has to wait for a search. The first call starts that."""
        # A prefill worker loads what it needs for a hand-off, and decode then reads it from there.
        if request.remote_prefill or len(request.token_ids) <= self._pools[0].page_size:
            return False
        if request not in self._searches:
            future = self.searcher.submit(search_tiers, self._store, self._pools, request)
            future.add_done_callback(lambda _: self.on_work_done())
            self._searches[request] = _Search(future)
        return not self._searches[request].future.done()

    def choose_pages(self, request: Request) -> bool:
        """Set `request.loadable_pages` for a try at admission. Returns False if it must wait."""
        if self.is_searching(request):
            return False
        self._choice = _Choice()
        request.loadable_pages = {}
        search = self._searches.get(request)
        if search is None:
            return True
        stored = search.future.result()
        request.page_hashes += stored.page_hashes[len(request.page_hashes) :]
        if not any(stored.tiers.values()):
            return True

        # A choice walks all the prompt's pages. So a prompt that found no room is not tried again
        # at every step, but only once there is more.
        managers = self._kv_cache.managers
        available = {name: manager.pool.num_available for name, manager in managers.items()}
        pool = request.waits_for_pool
        if pool and available[pool] <= search.available_at_last_try.get(pool, -1):
            return False
        search.available_at_last_try = available
        self._choice = self._choose_among(stored, request)
        return True

    def start_load(self, request: Request) -> bool:
        """Load what `choose_pages` chose for a request that is now admitted, if it chose any."""
        self._num_declined_tokens += self._choice.num_declined_tokens
        pages = request.unloaded_pages
        request.unloaded_pages = []
        request.loadable_pages = {}
        if not pages:
            self._forget_search(request)
            return False
        tier_pages = [
            TierPage(pool, request.page_hashes[page_index], page_id)
            for pool, page_index, page_id in pages
        ]
        task = self._start_task(TierTask("load", tier_pages))
        stored = self._searches[request].future.result()
        self._loads.append(_Load(task, request, stored, pages, self._choice.num_saved_tokens))
        return True

    def _choose_among(self, stored: StoredPages, request: Request) -> _Choice:
        num_cached_tokens = self._kv_cache.find_hit(request)
        num_offered_tokens = 0
        # If the disk is too slow, host memory alone may still serve a shorter hit.
        for usable_tiers in ({"host", "disk"}, {"host"}):
            request.loadable_pages = {
                pool: {page_index for page_index, tier in tiers.items() if tier in usable_tiers}
                for pool, tiers in stored.tiers.items()
            }
            num_hit_tokens = self._kv_cache.find_hit(request)
            num_saved_tokens = num_hit_tokens - num_cached_tokens
            num_offered_tokens = max(num_offered_tokens, num_saved_tokens)
            if not num_saved_tokens:
                break
            num_bytes = self._count_bytes_to_load(request, num_hit_tokens, stored)
            if self.costs.is_worth_loading(num_bytes, num_saved_tokens):
                return _Choice(num_saved_tokens, num_offered_tokens - num_saved_tokens)
        request.loadable_pages = {}
        return _Choice(num_declined_tokens=num_offered_tokens)

    def _count_bytes_to_load(
        self, request: Request, num_hit_tokens: int, stored: StoredPages
    ) -> Counter[TierName]:
        num_bytes: Counter[TierName] = Counter()
        for pool in self._pools:
            manager = self._kv_cache.managers[pool.name]
            page_bytes = self._store.page_bytes(pool.name) * self._store.world_size
            for page_index in manager.unloaded_indices(manager.new_table(request, num_hit_tokens)):
                num_bytes[stored.tiers[pool.name][page_index]] += page_bytes
        return num_bytes

    def _end_load(self, load: _Load) -> bool:
        request = load.request
        result = load.task.future.result()
        for index, page in enumerate(load.pages):
            if index in result.failed:
                del load.stored.tiers[page.pool][page.page_index]  # no retry will ask for it
            else:
                self._kv_cache.managers[page.pool].cache_loaded_page(request, page)
        self._end_task(load.task)

        self._num_damaged_pages += result.num_damaged
        self._loaded_bytes.update(result.num_bytes)
        for tier, num_bytes in result.num_bytes.items():
            self.costs.record_load(tier, num_bytes, result.seconds[tier])
        is_wanted = request.status is RequestStatus.LOADING
        if is_wanted and not result.failed:
            self._num_hit_tokens += load.num_saved_tokens
        if not (is_wanted and result.failed):
            self._forget_search(request)
        return not result.failed

    def _forget_search(self, request: Request) -> None:
        if search := self._searches.pop(request, None):
            search.future.cancel()

    # Saving.

    def start_saving(self) -> None:
        """Save the next batch of pages, unless one is under way."""
        while not self._save and (pages := self._write_behind.take_batch()):
            if self._may_save:
                self._save = self._start_task(TierTask("save", pages))

    def stop_saving(self, reason: str) -> None:
        if self._may_save:
            log.info("This worker saves no pages to its tiers, because %s", reason)
        self._may_save = False

    # A task pins its pages, so that none is reused under it, whatever becomes of its request.

    def _start_task(self, task: TierTask) -> _Task:
        page_ids: PagesByPool = {}
        for page in task.pages:
            page_ids.setdefault(page.pool, []).append(page.page_id)
        if task.kind == "save":
            # `unpin` goes backwards, and the pages should be evicted in the batch's own order.
            page_ids = {pool: ids[::-1] for pool, ids in page_ids.items()}
        self._kv_cache.pin(page_ids)
        future = self.start_task(task)
        future.add_done_callback(lambda _: self.on_work_done())
        return _Task(future, page_ids)

    def _end_task(self, task: _Task) -> TaskResult:
        self._kv_cache.unpin(task.pinned_pages)
        return task.future.result()
