"""Keeps each request's recurrent state, and the snapshots of it from which prefixes resume.

A request's block table in this pool begins with the page that it works on. Entry `i` after that is
the page that gets its state after `i * page_size` tokens, or the scratch page for no snapshot. The
kernels write a snapshot as they apply that token, so neither a chunk nor a step has to end there.
"""

from dataclasses import dataclass, field

from splitflash.engine.cache.block_table import BlockTable
from splitflash.engine.cache.pool import SCRATCH_PAGE
from splitflash.engine.cache.pool_managers import PoolManager
from splitflash.engine.cache.prefix_cache import CachedPage
from splitflash.engine.cache.snapshots import prompt_snapshot_positions
from splitflash.engine.cache.spec import PoolSpec
from splitflash.engine.plan import PageCopy
from splitflash.engine.request import Request
from splitflash.engine.spec import SchedulerLimits


@dataclass
class StateTable(BlockTable):
    """Lists a request's own state, and then its snapshots, as the module's docstring says."""

    # A decode worker whose prompts come from prefill would find no use for snapshots.
    saves_snapshots: bool = True
    prompt_positions: set[int] = field(default_factory=set)  # at which the prompt gets snapshots

    @property
    def held_page_ids(self) -> list[int]:
        page_ids = [self.page_ids[0], *self.page_ids[self.first_uncached_index :]]
        return [page_id for page_id in page_ids if page_id != SCRATCH_PAGE]


class StateManager(PoolManager):
    """A request needs one page, and a prefix hit needs a snapshot at exactly its end.

    Snapshots take only what is spare. Once written they are held by nobody, and so give way to a
    new request.
    """

    _first_page_entry = 1  # the request's own state comes first

    def __init__(self, spec: PoolSpec, limits: SchedulerLimits) -> None:
        super().__init__(spec, limits)
        self._unwritten_snapshots: set[int] = set()  # pages that steps have yet to fill
        self._max_unwritten_snapshots = max(1, spec.num_pages // 2)

    def first_needed_position(self, request: Request, num_computed_tokens: int) -> int:
        return 0

    def new_table(self, request: Request, max_reused_tokens: int) -> BlockTable:
        if request.remote_prefill:
            return self._empty_table(request.num_prefill_tokens, saves_snapshots=False)

        table = self._empty_table(max_reused_tokens, saves_snapshots=self.prefix_cache is not None)
        num_prompt_tokens = len(request.job.prompt_token_ids)
        table.prompt_positions = prompt_snapshot_positions(num_prompt_tokens, self.page_size)
        # Where this prompt parts from a cached one, others are likely to part too.
        table.prompt_positions.add(request.num_matched_tokens)
        if num_hit_pages := max_reused_tokens // self.page_size:
            snapshot = self._lookup(request, num_hit_pages - 1)
            assert snapshot is not None
            table.page_ids[num_hit_pages] = snapshot
            table.first_uncached_index = num_hit_pages
        return table

    def forked_table(self, parent: Request) -> BlockTable:
        return self._empty_table(parent.num_prefill_tokens, self._table(parent).saves_snapshots)

    def copies_at_admission(self, request: Request) -> list[PageCopy]:
        if not request.num_cached_tokens:
            return []
        page_ids = self._table(request).page_ids
        snapshot = page_ids[request.num_cached_tokens // self.page_size]
        return [PageCopy(self.spec.name, source=snapshot, destination=page_ids[0])]

    def count_missing_pages(self, table: BlockTable, end: int) -> int:
        return 1 if table.page_ids[0] == SCRATCH_PAGE else 0

    def extend(self, request: Request, end: int) -> None:
        table = self._table(request)
        if self.count_missing_pages(table, end):
            table.page_ids[0] = self._allocate(request)

    def prepare_step(self, request: Request, end: int) -> None:
        """Choose the snapshots up to `end`. One that finds no page is left out."""
        table = self._table(request)
        while (position := len(table.page_ids) * self.page_size) <= end:
            page_id = SCRATCH_PAGE
            if self._wants_snapshot(request, position) and self._has_room_for_snapshot():
                page_id = self._allocate(request)
                self._unwritten_snapshots.add(page_id)
            table.page_ids.append(page_id)

    def cache_and_free_pages(self, request: Request) -> None:
        table = self._table(request)
        end_index = request.num_computed_tokens // self.page_size + 1
        for index in range(table.first_uncached_index, end_index):
            if table.page_ids[index] != SCRATCH_PAGE:
                self._cache_snapshot(request, index)
        table.first_uncached_index = max(table.first_uncached_index, end_index)

    def on_request_end(self, request: Request) -> None:
        if self.spec.name in request.block_tables:
            self._unwritten_snapshots -= {*self._table(request).held_page_ids}

    def _count_hit_pages(self, request: Request, max_pages: int) -> int:
        for num_pages in range(max_pages, 0, -1):
            if self._lookup(request, num_pages - 1) is not None:
                return num_pages
        return 0

    def _wants_snapshot(self, request: Request, position: int) -> bool:
        table = self._table(request)
        if not table.saves_snapshots:
            return False
        # An answer may end anywhere, so each of its pages gets a snapshot that replaces the last.
        is_in_answer = position > request.num_prefill_tokens
        if not is_in_answer and position not in table.prompt_positions:
            return False
        if position > len(request.token_ids):
            return True  # its tokens have yet to be sampled, so the cache cannot be asked
        return self._lookup(request, position // self.page_size - 1) is None

    def _has_room_for_snapshot(self) -> bool:
        is_within_budget = len(self._unwritten_snapshots) < self._max_unwritten_snapshots
        return is_within_budget and self.pool.num_available > 0

    def _cache_snapshot(self, request: Request, index: int) -> None:
        """Hand a written snapshot, or the one that the request began from, to the prefix cache."""
        assert self.prefix_cache
        page_ids = self._table(request).page_ids
        page_id = page_ids[index]
        if page_id in self._unwritten_snapshots:
            self._unwritten_snapshots.remove(page_id)
            # Entry `i` of the table follows page `i - 1` of KV, under whose hash it is cached.
            snapshot = CachedPage(page_id, has_draft_kv=True)
            is_new = self.prefix_cache.insert(request, index - 1, snapshot)
            # Of an answer's snapshots the tiers get only the last, as the request ends.
            if is_new and index * self.page_size <= request.num_prefill_tokens:
                self.on_page_to_save(request.page_hashes[index - 1])
            # Within the answer, the snapshot that this one follows is no longer needed.
            previous_position = (index - 1) * self.page_size
            if previous_position > request.num_prefill_tokens:
                self.prefix_cache.remove(request, index - 2)
        self.pool.release(page_id)
        page_ids[index] = SCRATCH_PAGE

    def _empty_table(self, num_computed_tokens: int, saves_snapshots: bool) -> StateTable:
        num_entries = num_computed_tokens // self.page_size + 1
        return StateTable(
            page_ids=[SCRATCH_PAGE] * num_entries,
            first_held_index=0,
            first_new_index=0,
            first_uncached_index=num_entries,
            saves_snapshots=saves_snapshots,
        )

    def _allocate(self, request: Request) -> int:
        assert request.slot is not None
        return self.pool.allocate(request.slot, page_index=0)

    def _table(self, request: Request) -> StateTable:
        table = request.block_tables[self.spec.name]
        assert isinstance(table, StateTable)
        return table
