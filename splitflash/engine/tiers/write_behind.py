"""Chooses the cached pages to copy to the tiers, a bounded batch at a time.

A page is copied soon after it enters the prefix cache, and not when it is evicted. So an eviction
waits for nothing, and a worker that is killed has saved all but its last moments.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from splitflash.engine.cache.kv_cache_manager import KVCacheManager
from splitflash.engine.request import Request
from splitflash.engine.tiers.store import TierPage

# A batch is pinned while it is copied, so it is kept small beside its pools.
_MAX_BATCH_PAGES = 64
_MAX_BATCH_BYTES = 64 << 20
_MAX_SHARE_OF_POOL = 1 / 8
_MIN_PAGES_OF_POOL = 3  # so that a request's last KV does not wait behind its few states
_MAX_ENDED_REQUESTS = 256


class _PageName(NamedTuple):
    pool: str
    page_hash: bytes


class WriteBehind:
    """Queues pages by their hashes. A queued page is not pinned, and may be evicted meanwhile."""

    def __init__(self, kv_cache: KVCacheManager, page_bytes: Callable[[str], int]) -> None:
        self.num_dropped = 0  # new pages that were gone before their turn
        self._page_bytes = page_bytes
        self._managers = {
            name: manager for name, manager in kv_cache.managers.items() if manager.prefix_cache
        }
        # No more pages than this can be cached, so a longer queue would only list evicted ones.
        self._new_pages: deque[_PageName] = deque(
            maxlen=sum(manager.spec.num_pages for manager in self._managers.values())
        )
        self._ended_requests: deque[Iterator[_PageName]] = deque(maxlen=_MAX_ENDED_REQUESTS)
        for name, manager in self._managers.items():
            manager.on_page_to_save = partial(self._add_new_page, name)

    def __len__(self) -> int:
        return len(self._new_pages)

    def add_ended_request(self, request: Request) -> None:
        """Go over all its pages once more, in later batches. Call this before they are freed.

        That saves the window and the state at its answer's end. It also keeps a prefix that never
        leaves the KV cache from growing old in the tiers. Its last pages go first, so that the
        tiers evict a prefix after what follows it.
        """
        indices_by_pool = {
            name: manager.indices_to_save_at_end(request)
            for name, manager in reversed(self._managers.items())  # states are evicted soonest
        }
        self._ended_requests.append(
            _PageName(name, request.page_hashes[page_index])
            for name, page_indices in indices_by_pool.items()
            for page_index in page_indices
        )

    def take_batch(self) -> list[TierPage]:
        """Return the next pages to save. The caller pins them."""
        batch: dict[_PageName, TierPage] = {}
        num_bytes = 0
        num_pages: Counter[str] = Counter()
        for name, page_id in self._take_cached_pages():
            batch[name] = TierPage(name.pool, name.page_hash, page_id)
            num_bytes += self._page_bytes(name.pool)
            num_pages[name.pool] += 1
            pool_size = self._managers[name.pool].spec.num_pages
            max_pages = max(_MIN_PAGES_OF_POOL, pool_size * _MAX_SHARE_OF_POOL)
            is_full = len(batch) == _MAX_BATCH_PAGES or num_bytes >= _MAX_BATCH_BYTES
            if is_full or num_pages[name.pool] >= max_pages:
                break
        return list(batch.values())

    def _add_new_page(self, pool: str, page_hash: bytes) -> None:
        if len(self._new_pages) == self._new_pages.maxlen:
            self.num_dropped += 1
        self._new_pages.append(_PageName(pool, page_hash))

    def _take_cached_pages(self) -> Iterator[tuple[_PageName, int]]:
        while self._new_pages:
            name = self._new_pages.popleft()
            if page_id := self._find_page_id(name):
                yield name, page_id
            else:
                self.num_dropped += 1
        while self._ended_requests:
            for name in self._ended_requests[0]:
                if page_id := self._find_page_id(name):
                    yield name, page_id
            self._ended_requests.popleft()

    def _find_page_id(self, name: _PageName) -> int | None:
        """A cached page is full and committed, so no step will write it again."""
        prefix_cache = self._managers[name.pool].prefix_cache
        assert prefix_cache
        cached = prefix_cache.entries.get(name.page_hash)
        return cached.page_id if cached and cached.has_draft_kv else None
