"""One manager for each way of keeping pages: all of them, or those of a sliding window.

A manager answers three questions for its pool: which prefix it can serve, which pages a request
needs, and which it can give back. A per-token group lives as long as the attention that reads it,
so it is in that attention's pool and needs no manager of its own. Recurrent state has its
manager in `state_manager.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from splitflash.engine.cache.block_table import BlockTable
from splitflash.engine.cache.pool import SCRATCH_PAGE, Arena, PagePool
from splitflash.engine.cache.prefix_cache import CachedPage, PrefixCache
from splitflash.engine.cache.spec import PoolSpec, pages_for
from splitflash.engine.plan import PageCopy
from splitflash.engine.request import Request, UnloadedPage
from splitflash.engine.spec import SchedulerLimits

# The next turn may drop the last tokens of a prompt, and the next question about a document
# replaces them. So a window pool prefers to keep every hit that ends this near a prompt's end.
_PROMPT_TAIL_TOKENS = 256
# Until a request is admitted, this stands in its table for a hit that a cache tier has.
_IN_TIER = -1


class PoolManager(ABC):
    """Keeps the block tables that requests have in one pool."""

    _first_page_entry = 0  # a table's entry for the request's first page of tokens

    def __init__(self, spec: PoolSpec, limits: SchedulerLimits) -> None:
        self.spec = spec
        self.page_size = spec.page_size
        self._limits = limits
        self._draft_groups = [group for group in spec.groups if group.for_drafter]
        self.pool: PagePool | Arena
        self.prefix_cache: PrefixCache | None = None
        # The cache tiers hear of each newly cached page that a later hit may need, by its hash.
        self.on_page_to_save: Callable[[bytes], object] = lambda page_hash: None
        if spec.is_arena:
            self.pool = Arena(spec.num_pages, limits.max_running)
        else:
            self.pool = PagePool(spec.num_pages)
            if spec.caches_prefixes:
                self.prefix_cache = PrefixCache(self.pool, spec.page_size)

    @abstractmethod
    def first_needed_position(self, request: Request, num_computed_tokens: int) -> int:
        """Return the first position that is still read once so many tokens are computed."""

    @abstractmethod
    def cache_and_free_pages(self, request: Request) -> None:
        """After a step, cache the request's full pages and free those that it no longer needs."""

    @abstractmethod
    def _count_hit_pages(self, request: Request, max_pages: int) -> int:
        """Return the length in pages of the longest prefix that the prefix cache can serve."""

    def longest_hit(self, request: Request, max_tokens: int) -> int:
        """Return the most tokens, up to `max_tokens`, that prefill can skip for this pool."""
        if self.prefix_cache is None:
            # Whatever is read later has to be computed again.
            return min(max_tokens, self.first_needed_position(request, 0))
        return self._count_hit_pages(request, max_tokens // self.page_size) * self.page_size

    def new_table(self, request: Request, max_reused_tokens: int) -> BlockTable:
        """Return a table with the request's prefix cache hits, which it does not yet hold."""
        first_index = self._first_held_position(request, max_reused_tokens) // self.page_size
        hits = self._find_hits(request, first_index, max_reused_tokens // self.page_size)
        return BlockTable(
            page_ids=[SCRATCH_PAGE] * first_index + hits,
            first_held_index=first_index,
            first_new_index=first_index + len(hits),
            first_uncached_index=first_index + len(hits),
        )

    def forked_table(self, parent: Request) -> BlockTable:
        """Return a table with the pages that another choice shares of a prompt just computed."""
        parent_table = parent.block_tables[self.spec.name]
        num_shared = parent.num_prefill_tokens // self.page_size
        if self.spec.is_arena:  # its pages belong to the parent's slot
            num_shared = parent_table.first_held_index
        return BlockTable(
            page_ids=parent_table.page_ids[:num_shared],
            first_held_index=parent_table.first_held_index,
            first_new_index=num_shared,
            first_uncached_index=parent_table.first_uncached_index,
        )

    def copies_at_admission(self, request: Request) -> list[PageCopy]:
        """Return the copies that a prefix hit needs. Pages that are only read need none."""
        return []

    def prepare_step(self, request: Request, end: int) -> None:  # noqa: B027, as most need nothing
        """Hear that a step which may compute the positions below `end` is about to be planned."""

    def end_at_admission(self, request: Request, num_cached_tokens: int, end: int) -> int:
        """Return the position up to which a request needs pages in order to be admitted."""
        return end

    def on_request_end(self, request: Request) -> None:
        """As a request ends, make the cached pages behind its window outlive those that it held.

        They were freed from the start, and would be evicted in that order. But the start is what
        other prompts share, and a full pool keeps it longest too.
        """
        table = request.block_tables.get(self.spec.name)
        if table is None or self.prefix_cache is None:
            return
        for page_index in reversed(range(table.first_held_index)):
            if self._is_worth_keeping(request, page_index):
                self.prefix_cache.touch(request, page_index)

    def count_missing_pages(self, table: BlockTable, end: int) -> int:
        return pages_for(end, self.page_size) - len(table.page_ids)

    def extend(self, request: Request, end: int) -> None:
        """Allocate pages for the positions below `end`. The caller has checked that they fit."""
        table = request.block_tables[self.spec.name]
        for _ in range(self.count_missing_pages(table, end)):
            self._append_page(request, table)

    def cached_hits(self, table: BlockTable) -> list[int]:
        """Return those hits of a new table that are in the prefix cache, and not in a tier."""
        return [page_id for page_id in table.held_page_ids if page_id != _IN_TIER]

    def unloaded_indices(self, table: BlockTable) -> list[int]:
        """Return the indices of the pages that a new table expects from a tier."""
        entries = enumerate(table.page_ids, start=-self._first_page_entry)
        return [page_index for page_index, page_id in entries if page_id == _IN_TIER]

    def allocate_unloaded(self, request: Request) -> list[UnloadedPage]:
        """Give each hit that is in a tier a page to be loaded into."""
        assert request.slot is not None
        table = request.block_tables[self.spec.name]
        pages = []
        for page_index in self.unloaded_indices(table):
            page_id = self.pool.allocate(request.slot, page_index)
            table.page_ids[self._first_page_entry + page_index] = page_id
            pages.append(UnloadedPage(self.spec.name, page_index, page_id))
        return pages

    def cache_loaded_page(self, request: Request, page: UnloadedPage) -> None:
        assert self.prefix_cache
        cached = CachedPage(page.page_id, has_draft_kv=True)  # the tiers take no other pages
        self.prefix_cache.insert(request, page.page_index, cached)

    def indices_to_save_at_end(self, request: Request) -> Iterable[int]:
        """List, from the last, the pages that the tiers should have of a request that ends now."""
        num_pages = min(len(request.page_hashes), request.num_computed_tokens // self.page_size)
        # A hit at the last page boundary may need the page that was freed last.
        first_in_use = request.block_tables[self.spec.name].first_held_index - 1
        return (
            page_index
            for page_index in reversed(range(num_pages))
            if page_index >= first_in_use or self._is_worth_keeping(request, page_index)
        )

    def _is_worth_keeping(self, request: Request, page_index: int) -> bool:
        """Return whether a later hit is likely to need this page, which the request has freed."""
        return True

    def _append_page(self, request: Request, table: BlockTable) -> None:
        assert request.slot is not None
        table.page_ids.append(self.pool.allocate(request.slot, len(table.page_ids)))

    def _first_held_position(self, request: Request, num_cached_tokens: int) -> int:
        if self.spec.sends_all_pages and request.remote_prefill:
            return 0
        if self.spec.sends_all_pages and request.remote_decode:
            return num_cached_tokens
        return self.first_needed_position(request, num_cached_tokens)

    def _context_start(self, request: Request) -> int:
        """Return the first position that has anything in this pool."""
        return request.draft_context_start if self.spec.for_drafter else 0

    def _find_hits(self, request: Request, first_index: int, end_index: int) -> list[int]:
        """Return the run of reusable cached pages that starts at `first_index`."""
        hits = []
        for page_index in range(first_index, end_index):
            page_id = self._lookup(request, page_index)
            if page_id is None:
                break
            hits.append(page_id)
        return hits

    def _lookup(self, request: Request, page_index: int) -> int | None:
        """Return the cached page at this index, if it has all that this request needs of it."""
        cached = self.prefix_cache.lookup(request, page_index) if self.prefix_cache else None
        is_loadable = page_index in request.loadable_pages.get(self.spec.name, ())
        if is_loadable and not (cached and cached.has_draft_kv):
            cached = CachedPage(_IN_TIER, has_draft_kv=True)
        if cached is None:
            return None
        page_end = (page_index + 1) * self.page_size
        if page_end <= request.draft_context_start:
            return cached.page_id  # this request's drafter sees none of the page
        # Cached draft KV was made with the whole prompt in view. A request whose drafter sees less
        # would have made other values, unless they depend only on what it does see.
        if cached.has_draft_kv and self._draft_kv_is_whole(request, page_end):
            return cached.page_id
        return None

    def _cache_pages(self, request: Request, end_index: int) -> None:
        """Put the request's pages below `end_index` in the prefix cache."""
        if self.prefix_cache is None:
            return
        table = request.block_tables[self.spec.name]
        for page_index in range(table.first_uncached_index, end_index):
            has_draft_kv = self._draft_kv_is_whole(request, page_index * self.page_size)
            page = CachedPage(table.page_ids[page_index], has_draft_kv)
            is_new = self.prefix_cache.insert(request, page_index, page)
            if is_new and has_draft_kv and self._is_worth_keeping(request, page_index):
                self.on_page_to_save(request.page_hashes[page_index])
            table.first_uncached_index = page_index + 1

    def _draft_kv_is_whole(self, request: Request, position: int) -> bool:
        """Return whether the request's drafter sees all that draft KV here is made from."""
        for group in self._draft_groups:
            first_input = 0 if group.lookback is None else max(0, position - group.lookback)
            if first_input < request.draft_context_start:
                return False
        return True


class FullAttentionManager(PoolManager):
    """A request keeps every page until it ends, and a prefix hit needs every page."""

    def first_needed_position(self, request: Request, num_computed_tokens: int) -> int:
        return self._context_start(request)

    def cache_and_free_pages(self, request: Request) -> None:
        self._cache_pages(request, request.num_computed_tokens // self.page_size)

    def _count_hit_pages(self, request: Request, max_pages: int) -> int:
        first_index = min(self._context_start(request) // self.page_size, max_pages)
        return first_index + len(self._find_hits(request, first_index, max_pages))


class SlidingWindowManager(PoolManager):
    """A request keeps only its window's pages, and a prefix hit needs only the window at its end.

    A long prompt is admitted with pages for one window and the chunks in flight. Each page that it
    frees behind the window is replaced by one ahead, so a chunk never runs short of pages.

    If this pool is smaller than the full pool, one long prompt that slides through it could evict
    every other request's cached window. So the pages that no likely hit needs are evicted first.
    """

    def __init__(self, spec: PoolSpec, limits: SchedulerLimits) -> None:
        super().__init__(spec, limits)
        assert spec.window is not None
        self._window = spec.window

    def first_needed_position(self, request: Request, num_computed_tokens: int) -> int:
        next_query = num_computed_tokens
        if not self._is_read_by_prefill(request):
            next_query = max(next_query, request.num_prefill_tokens)
        return max(self._context_start(request), next_query - self._window + 1)

    def end_at_admission(self, request: Request, num_cached_tokens: int, end: int) -> int:
        if not self._is_read_by_prefill(request):
            return end
        # A window may begin anywhere in a page, which takes up to one page more.
        span = self._window + self.page_size + self._limits.max_prefill_tokens_in_flight
        return min(end, num_cached_tokens + span)

    def cache_and_free_pages(self, request: Request) -> None:
        if self.spec.sends_all_pages and request.remote_decode:
            return  # the decode worker has yet to read the pages behind the window
        table = request.block_tables[self.spec.name]
        first_needed = self.first_needed_position(request, request.num_computed_tokens)
        while table.first_held_index < first_needed // self.page_size:
            self._slide_by_one_page(request, table)
        # While a prompt still slides, its pages are cached only as it frees them. Otherwise
        # another request could share one, and freeing that page would yield none to go on with.
        if self._covers_prompt(request, table):
            self._cache_pages(request, request.num_computed_tokens // self.page_size)

    def _slide_by_one_page(self, request: Request, table: BlockTable) -> None:
        page_index = table.first_held_index
        self._cache_pages(request, page_index + 1)
        self.pool.release(table.page_ids[page_index])
        table.page_ids[page_index] = SCRATCH_PAGE
        table.first_held_index += 1
        # This lags by a page, since a hit at the last page boundary may need the one just freed.
        if self.prefix_cache and page_index and not self._is_worth_keeping(request, page_index - 1):
            self.prefix_cache.demote(request, page_index - 1)
        # A prefix cache hit may be shared, so releasing one need not make any page available.
        was_own_page = page_index >= table.first_new_index
        if was_own_page and not self._covers_prompt(request, table):
            self._append_page(request, table)

    def _is_worth_keeping(self, request: Request, page_index: int) -> bool:
        interval = self.spec.cached_window_interval
        if interval is None:
            return True
        # A hit needs this page if it ends anywhere from `first_end` to `last_end`.
        first_end = (page_index + 1) * self.page_size
        last_end = first_end + self._window - 2
        prompt_end = len(request.job.prompt_token_ids)
        if first_end <= prompt_end and last_end >= prompt_end - _PROMPT_TAIL_TOKENS:
            return True
        likely_ends = (
            request.num_cached_tokens,
            request.num_full_pool_hit_tokens,  # where one prompt parts from another, more will
            last_end // interval * interval,
        )
        return any(first_end <= end <= last_end for end in likely_ends)

    def _count_hit_pages(self, request: Request, max_pages: int) -> int:
        # Walk backwards. Each miss moves the end of the hit to the start of the missing page.
        num_pages = max_pages
        for page_index in reversed(range(max_pages)):
            first_needed = self.first_needed_position(request, num_pages * self.page_size)
            if page_index < first_needed // self.page_size:
                break
            if self._lookup(request, page_index) is None:
                num_pages = page_index
        return num_pages

    def _covers_prompt(self, request: Request, table: BlockTable) -> bool:
        return self.count_missing_pages(table, request.num_prefill_tokens) <= 0

    def _is_read_by_prefill(self, request: Request) -> bool:
        """Return whether this worker attends to the pool while it computes the prompt.

        The target does. A drafter's KV is only written then, and is first read by a decode step.
        """
        return not self.spec.for_drafter and not request.remote_prefill
