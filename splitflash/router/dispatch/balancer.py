"""This module chooses among the workers of one role, by their load and by what they have cached."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from splitflash.config.schema import Policy
from splitflash.engine.cache.snapshots import prompt_snapshot_positions

# The unit of these costs is one prompt token that waits on a worker.
_COST_PER_OPEN_JOB = 128
# An uncached token both delays its own prompt and is work that another worker could have skipped.
_COST_PER_COMPUTED_TOKEN = 3
_COST_PER_TRANSFERRED_TOKEN = 1 / 8

_MAX_TRACKED_PAGES_PER_WORKER = 1 << 16


@dataclass(eq=False)
class WorkerLoad:
    """Holds what the balancer knows of one worker. The dispatcher updates the first two fields."""

    num_open_jobs: int = 0
    num_pending_prompt_tokens: int = 0
    last_chosen: int = 0  # This is the serial number of the last decision that fell on it.
    bit: int = 0  # This one bit stands for the worker in a mask of workers.
    max_pages: int = 0
    # These are the hashes of the pages that it should have cached, least recently used first.
    page_hashes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    # A hybrid model resumes a prompt only after a page at whose end its state was saved.
    max_snapshots: int = 0  # the size of its pool of states, or 0 if the model has none
    snapshot_hashes: OrderedDict[int, None] = field(default_factory=OrderedDict)


class LoadBalancer:
    """Applies `router.policy` to the workers of one role.

    It guesses each worker's prefix cache from the prompts sent to it. A wrong guess only costs
    time.
    """

    def __init__(self, policy: Policy, page_size: int) -> None:
        self.worker_masks: dict[int, int] = {}  # This maps a page's hash to the workers with it.
        self._policy = policy
        self._page_size = page_size
        self._all_workers_mask = 0
        self._decision_serials = itertools.count(1)

    def add_worker(self, num_pages: int, num_states: int = 0) -> WorkerLoad:
        lowest_free_bit = ~self._all_workers_mask & (self._all_workers_mask + 1)
        self._all_workers_mask |= lowest_free_bit
        max_pages = min(num_pages, _MAX_TRACKED_PAGES_PER_WORKER)
        return WorkerLoad(bit=lowest_free_bit, max_pages=max_pages, max_snapshots=num_states)

    def remove_worker(self, worker: WorkerLoad) -> None:
        self._forget_oldest_pages(worker, len(worker.page_hashes))
        self._all_workers_mask &= ~worker.bit

    def choose(
        self,
        workers: Sequence[WorkerLoad],
        prompt_token_ids: list[int],
        cache_salt: str,
        *,
        computes_prompt: bool,
    ) -> WorkerLoad:
        """Pick a worker. Of equally good ones, the one that was chosen longest ago wins.

        `computes_prompt` is false if the worker will fetch the prompt's pages from a prefill
        worker. A cache hit saves much less then.
        """
        if self._policy == "round_robin":
            chosen = min(workers, key=lambda worker: worker.last_chosen)
        else:
            page_hashes = []
            if self._policy == "kv_aware":
                page_hashes = self._hash_pages(prompt_token_ids, cache_salt)
            chosen = self._cheapest(workers, page_hashes, computes_prompt=computes_prompt)
            if chosen.max_snapshots and page_hashes and computes_prompt:
                self._remember_snapshots(chosen, page_hashes, len(prompt_token_ids))
            self._remember_pages(chosen, page_hashes)
        chosen.last_chosen = next(self._decision_serials)
        return chosen

    def _cheapest(
        self, workers: Sequence[WorkerLoad], page_hashes: list[int], *, computes_prompt: bool
    ) -> WorkerLoad:
        token_cost = _COST_PER_COMPUTED_TOKEN if computes_prompt else _COST_PER_TRANSFERRED_TOKEN
        page_cost = self._page_size * token_cost
        num_cached_pages = self._count_cached_pages(page_hashes)

        def rank(worker: WorkerLoad) -> tuple[float, int]:
            load = worker.num_pending_prompt_tokens + worker.num_open_jobs * _COST_PER_OPEN_JOB
            num_pages = num_cached_pages.get(worker.bit, 0)
            if worker.max_snapshots and computes_prompt:
                num_pages = _count_resumable_pages(worker, page_hashes, num_pages)
            return load - num_pages * page_cost, worker.last_chosen

        return min(workers, key=rank)

    def _hash_pages(self, prompt_token_ids: list[int], cache_salt: str) -> list[int]:
        """Hash each full page of a prompt, together with all that comes before that page."""
        token_ids = array("i", prompt_token_ids)
        data = token_ids.tobytes()
        page_bytes = self._page_size * token_ids.itemsize
        page_hashes = []
        page_hash = hash(cache_salt)
        for end in range(page_bytes, len(data) + 1, page_bytes):
            page_hash = hash((page_hash, data[end - page_bytes : end]))
            page_hashes.append(page_hash)
        return page_hashes

    def _count_cached_pages(self, page_hashes: list[int]) -> dict[int, int]:
        """Return how many of the prompt's first pages each worker has, by the worker's bit.

        A hit on a quarter of the prompt or less does not count. Otherwise a shared system prompt
        would draw every new conversation to one worker, and leave the others' caches empty.
        """
        num_cached_pages = {}
        still_matching = self._all_workers_mask
        for num_pages in range(len(page_hashes) + 1):
            have_next_page = 0
            if num_pages < len(page_hashes):
                have_next_page = self.worker_masks.get(page_hashes[num_pages], 0)
            ending_here = still_matching & ~have_next_page
            if num_pages * 4 > len(page_hashes):
                while ending_here:
                    lowest_bit = ending_here & -ending_here
                    num_cached_pages[lowest_bit] = num_pages
                    ending_here ^= lowest_bit
            still_matching &= have_next_page
            if not still_matching:
                break
        return num_cached_pages

    def _remember_pages(self, worker: WorkerLoad, page_hashes: list[int]) -> None:
        # The last page goes in first, because a worker's cache evicts a prompt from its end too.
        for page_hash in reversed(page_hashes):
            worker.page_hashes[page_hash] = None
            worker.page_hashes.move_to_end(page_hash)
            self.worker_masks[page_hash] = self.worker_masks.get(page_hash, 0) | worker.bit
        self._forget_oldest_pages(worker, len(worker.page_hashes) - worker.max_pages)

    def _remember_snapshots(
        self, worker: WorkerLoad, page_hashes: list[int], num_prompt_tokens: int
    ) -> None:
        """Note where the worker will save this prompt's state. Call it before `_remember_pages`."""
        matched = itertools.takewhile(worker.page_hashes.__contains__, page_hashes)
        num_matched_pages = sum(1 for _ in matched)
        num_hit_pages = _count_resumable_pages(worker, page_hashes, num_matched_pages)
        positions = prompt_snapshot_positions(num_prompt_tokens, self._page_size)
        page_counts = {position // self._page_size for position in positions}
        # The worker uses the snapshot at its hit, and saves one where this prompt forks.
        for num_pages in sorted(page_counts | {num_hit_pages, num_matched_pages}):
            if num_pages >= max(num_hit_pages, 1):
                worker.snapshot_hashes[page_hashes[num_pages - 1]] = None
                worker.snapshot_hashes.move_to_end(page_hashes[num_pages - 1])
        while len(worker.snapshot_hashes) > worker.max_snapshots:
            worker.snapshot_hashes.popitem(last=False)

    def _forget_oldest_pages(self, worker: WorkerLoad, num_pages: int) -> None:
        for _ in range(num_pages):
            page_hash, _ = worker.page_hashes.popitem(last=False)
            other_workers = self.worker_masks.pop(page_hash) & ~worker.bit
            if other_workers:
                self.worker_masks[page_hash] = other_workers


def _count_resumable_pages(worker: WorkerLoad, page_hashes: list[int], num_cached: int) -> int:
    """Cut a run of cached pages back to the last one that has a snapshot."""
    while num_cached and page_hashes[num_cached - 1] not in worker.snapshot_hashes:
        num_cached -= 1
    return num_cached
