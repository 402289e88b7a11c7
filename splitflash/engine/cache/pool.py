"""Where page ids come from: a pool that all requests share, or an arena for each request slot."""

from collections import OrderedDict
from collections.abc import Callable

SCRATCH_PAGE = 0
"""This page takes every write that nothing will read, like vLLM's null block. Nobody owns it."""


class PagePool:
    """Hands out reference-counted pages.

    A page in the prefix cache keeps its contents after its last release, until its room is needed.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.ref_counts = [0] * (num_pages + 1)
        # The free pages are a stack, so that warm memory is used again first.
        self._free = list(range(num_pages, SCRATCH_PAGE, -1))
        # These are the cached pages that nobody holds, the least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._on_eviction: dict[int, Callable[[], object]] = {}  # for every cached page

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_in_use(self) -> int:
        return self.num_pages - self.num_available

    def allocate(self, request_slot: int, page_index: int) -> int:
        """Return a page with one reference. The caller has checked `num_available`."""
        if not self._free:
            oldest = next(iter(self._evictable))
            self._on_eviction[oldest]()
            self.uncache(oldest)
        page_id = self._free.pop()
        self.ref_counts[page_id] = 1
        return page_id

    def count_evictable(self, page_ids: list[int]) -> int:
        """Count those of the pages that would cease to be available if they were held."""
        return sum(page_id in self._evictable for page_id in page_ids)

    def hold(self, page_id: int) -> None:
        self._evictable.pop(page_id, None)
        self.ref_counts[page_id] += 1

    def release(self, page_id: int) -> None:
        if self.ref_counts[page_id] == 0:
            raise RuntimeError(f"page {page_id} was released more often than it was held")
        self.ref_counts[page_id] -= 1
        if self.ref_counts[page_id] > 0:
            return
        if page_id in self._on_eviction:
            self._evictable[page_id] = None
        else:
            self._free.append(page_id)

    def touch(self, page_id: int) -> None:
        """Make a cached page that nobody holds the last to be evicted."""
        if page_id in self._evictable:
            self._evictable.move_to_end(page_id)

    def demote(self, page_id: int) -> None:
        """Make a cached page that nobody holds the first to be evicted."""
        if page_id in self._evictable:
            self._evictable.move_to_end(page_id, last=False)

    def cache(self, page_id: int, on_eviction: Callable[[], object]) -> None:
        """Keep a page's contents after its last release, and tell the caller when they go."""
        self._on_eviction[page_id] = on_eviction

    def uncache(self, page_id: int) -> None:
        del self._on_eviction[page_id]
        if self.ref_counts[page_id] == 0:
            del self._evictable[page_id]
            self._free.append(page_id)


class Arena:
    """Gives each request slot its own consecutive pages. A longer sequence uses them as a ring.

    The slot owns its pages for good, so there is nothing to count, run out of or leak.
    """

    num_pages = 0
    num_in_use = 0

    def __init__(self, num_pages: int, num_slots: int) -> None:
        self.num_available = num_pages
        self._pages_per_slot = num_pages // num_slots

    def allocate(self, request_slot: int, page_index: int) -> int:
        first_page = SCRATCH_PAGE + 1 + request_slot * self._pages_per_slot
        return first_page + page_index % self._pages_per_slot

    def count_evictable(self, page_ids: list[int]) -> int:
        return 0

    def hold(self, page_id: int) -> None:
        """Do nothing, since the slot holds the page."""

    def release(self, page_id: int) -> None:
        """Do nothing, since the slot keeps the page."""
