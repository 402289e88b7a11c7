"""Where page ids come from: a shared pool, or a private arena for each slot."""

from collections import OrderedDict
from collections.abc import Callable

SCRATCH = 0
"""The page that takes every write that nothing will read. No request owns it."""


class PagePool:
    """Reference-counted pages. A cached page that nobody holds stays until its room is needed."""

    def __init__(self, pages: int) -> None:
        self.total = pages
        self.holders = [0] * (pages + 1)
        self._free = list(range(pages, SCRATCH, -1))  # a stack, so that warm memory is reused
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._on_eviction: dict[int, Callable[[], object]] = {}  # by cached page

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.total - self.available

    def take(self, slot: int, index: int) -> int:
        if not self._free:
            oldest = next(iter(self._idle))
            self._on_eviction[oldest]()
            self.uncache(oldest)
        page = self._free.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self.holders[page] += 1

    def release(self, page: int) -> None:
        if self.holders[page] == 0:
            raise RuntimeError(f"page {page} was released more often than it was held")
        self.holders[page] -= 1
        if self.holders[page] == 0:
            if page in self._on_eviction:
                self._idle[page] = None
            else:
                self._free.append(page)

    def cache(self, page: int, on_eviction: Callable[[], object]) -> None:
        self._on_eviction[page] = on_eviction

    def uncache(self, page: int) -> None:
        del self._on_eviction[page]
        if self.holders[page] == 0:
            del self._idle[page]
            self._free.append(page)


class Arena:
    """Consecutive pages that belong to a slot. If a sequence needs more, they are a ring."""

    in_use = total = 0  # there is nothing to run out of, and nothing to leak

    def __init__(self, pages: int, slots: int) -> None:
        self.available = pages
        self._per_slot = pages // slots

    def take(self, slot: int, index: int) -> int:
        return SCRATCH + 1 + slot * self._per_slot + index % self._per_slot

    def hold(self, page: int) -> None:
        """The slot holds it."""

    def release(self, page: int) -> None:
        """The slot keeps it."""
