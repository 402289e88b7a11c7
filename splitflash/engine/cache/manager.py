"""Which pages each request holds, under every layout. Counts and ids only, no tensors."""

from collections.abc import Iterator

from splitflash.engine.cache.pool import SCRATCH, Arena, PagePool
from splitflash.engine.cache.prefix_cache import CachedPage, PrefixCache
from splitflash.engine.plan import PageCopy, TableUpdate
from splitflash.engine.request import PageTable, Request
from splitflash.engine.spec import DRAFT, TARGET, Limits, pages_for

Pin = dict[str, list[int]]
"""Held pages, by pool."""


class PageManager:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._paging = limits, limits.groups
        self._target = PagePool(limits.target.pages)
        self.pools: dict[str, PagePool | Arena] = {TARGET: self._target}
        if limits.draft and limits.layout == "unpaired":
            self.pools[DRAFT] = PagePool(limits.draft.pages)
        elif limits.draft and limits.layout == "dense":
            self.pools[DRAFT] = Arena(limits.draft.pages, limits.max_running)
        self.cache = PrefixCache(self._target, limits.target.page_size)

    def reserve(self, request: Request, slot: int, end: int, spare: int) -> bool:
        """Give a request all its pages below `end`, reusing a prefix, if `spare` more stay free."""
        hits = self._cached_prefix(request)
        cached = len(hits) * self._limits.target.page_size
        tables = {TARGET: PageTable(hits)}
        if DRAFT in self.pools:
            start = self._first_draft_page(request, cached)
            tables[DRAFT] = PageTable([SCRATCH] * start, first=start)
        revived = sum(self._target.holders[page] == 0 for page in hits)
        if not self._fits(tables, end, revived + spare):
            return False
        for page in hits:
            self._target.hold(page)
        request.slot, request.tables = slot, tables
        request.cached, request.published = cached, len(hits)
        return self.extend(request, end)

    def fork(self, parent: Request, child: Request, slot: int, end: int) -> list[PageCopy] | None:
        """Share the prompt's full pages. Returns the copies that make the rest, if they fit."""
        tables, length = {}, parent.prefill_end
        for name, table in parent.tables.items():
            shareable = isinstance(self.pools[name], PagePool)
            shared = length // self._paging[name].page_size if shareable else table.first
            tables[name] = PageTable(table.pages[:shared], table.first)
        if not self._fits(tables, end):
            return None
        child.slot, child.tables, child.published = slot, tables, parent.published
        self.pin(child.held)
        starts = {name: len(table.pages) for name, table in tables.items()}
        self.extend(child, end)
        return [
            PageCopy(name, parent.tables[name].pages[index], table.pages[index])
            for name, table in tables.items()
            for index in range(starts[name], pages_for(length, self._paging[name].page_size))
        ]

    def extend(self, request: Request, end: int) -> bool:
        """Cover the positions below `end` in every pool, or change nothing."""
        assert request.slot is not None
        if not self._fits(request.tables, end):
            return False
        for name, table in request.tables.items():
            for index in range(len(table.pages), pages_for(end, self._paging[name].page_size)):
                table.pages.append(self.pools[name].take(request.slot, index))
        return True

    def settle(self, request: Request) -> None:
        """After a commit: offer full pages for reuse, and free draft pages behind the window."""
        self._publish(request)
        if DRAFT in self.pools and request.decodes and request.computed >= request.prefill_end:
            table = request.tables[DRAFT]
            needed = self.draft_needed_from(request, request.computed)
            while table.first < needed // self._paging[DRAFT].page_size:
                self.pools[DRAFT].release(table.pages[table.first])
                table.pages[table.first] = SCRATCH
                table.first += 1

    def release(self, request: Request) -> None:
        """The one way that a request gives up its pages. Calling it again does nothing."""
        self.unpin(request.held)
        request.tables = {}

    def pin(self, pin: Pin) -> Pin:
        """Keep pages from reuse, whatever becomes of their request."""
        for name, pages in pin.items():
            for page in pages:
                self.pools[name].hold(page)
        return pin

    def unpin(self, pin: Pin) -> None:
        for name, pages in pin.items():
            while pages:  # from the end, so that a cached prefix outlives what follows it
                self.pools[name].release(pages.pop())

    def updates(self, request: Request) -> Iterator[TableUpdate]:
        """The entries that the device has not been sent."""
        assert request.slot is not None
        for name, table in request.tables.items():
            if new := table.pages[table.on_device :]:
                yield TableUpdate(name, request.slot, table.on_device, tuple(new))
                table.on_device = len(table.pages)

    def table(self, request: Request, group: str) -> PageTable:
        return request.tables[self._limits.table_of(group)]

    def draft_needed_from(self, request: Request, length: int) -> int:
        """The first position that a block after `length` tokens can see."""
        window = self._paging[DRAFT].window
        return max(request.context_start, length - window + 1 if window else 0)

    def _cached_prefix(self, request: Request) -> list[int]:
        """The longest run of cached pages after which the drafter still misses nothing."""
        if not self._limits.prefix_reuse:
            return []
        size = self._limits.target.page_size
        # The last token is computed for its logits, or is an anchor.
        limit = len(request.tokens) - 1
        scored = request.job.prompt_logprobs is not None and not request.generated
        if scored and not request.remote_prompt:
            return []  # the cache keeps no logits
        if DRAFT in self.pools and not request.remote_prompt:
            limit = min(limit, self.draft_needed_from(request, request.prefill_end))
        paired = self._limits.draft and DRAFT not in self.pools
        hits: list[int] = []
        for page, has_draft in self.cache.match(request, limit // size):
            end = (len(hits) + 1) * size
            # Rows that were made from more than this request's drafter sees are not its own.
            usable = has_draft and self._made_from(end) >= request.context_start
            if paired and not usable and end > request.context_start:
                break
            hits.append(page)
        return hits

    def _first_draft_page(self, request: Request, cached: int) -> int:
        start = self.draft_needed_from(request, request.prefill_end)
        if request.whole_draft:
            start = 0 if request.remote_prompt else cached
        return start // self._paging[DRAFT].page_size

    def _fits(self, tables: dict[str, PageTable], end: int, withheld: int = 0) -> bool:
        return all(
            pages_for(end, self._paging[name].page_size) - len(table.pages)
            <= self.pools[name].available - (withheld if name == TARGET else 0)
            for name, table in tables.items()
        )

    def _publish(self, request: Request) -> None:
        if not self._limits.prefix_reuse:
            return
        size, pages = self._limits.target.page_size, request.tables[TARGET].pages
        for index in range(request.published, request.computed // size):
            has_draft = self._made_from(index * size) >= request.context_start
            self.cache.publish(request, index, CachedPage(pages[index], has_draft))
            request.published = index + 1

    def _made_from(self, position: int) -> int:
        """The first row that the draft KV at this position is made from."""
        lookback = self._limits.draft.lookback if self._limits.draft else 0
        return 0 if lookback is None else max(0, position - lookback)
