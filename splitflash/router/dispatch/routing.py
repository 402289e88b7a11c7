"""Chooses a worker for a prompt, by what each has cached and how much it has to do."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from splitflash.config.schema import Policy

# Costs are in tokens of prompt.
_STREAM_COST = 128  # of each open answer on a worker
_COMPUTE_COST = 3  # of a token not cached: it delays this prompt, and is work that need not be done
_TRANSFER_COST = 1 / 8  # the same, where another worker computes it
_MAX_PAGES = 1 << 16  # remembered for one worker


@dataclass(eq=False)
class Candidate:
    """One worker, as routing sees it. The dispatcher keeps the first two figures."""

    streams: int = 0
    backlog: int = 0  # tokens of the prompts that it has yet to compute
    chosen_at: int = 0
    bit: int = 0
    capacity: int = 0
    pages: OrderedDict[int, None] = field(default_factory=OrderedDict)  # least recently used first


class Routing:
    """For one role. It guesses what is cached from what it sent: a wrong guess costs only time."""

    def __init__(self, policy: Policy, page_size: int) -> None:
        self._policy, self._page_size = policy, page_size
        self.holders: dict[int, int] = {}  # by a prefix's hash: one bit for each worker that has it
        self._bits_in_use, self._clock = 0, itertools.count(1)

    def add(self, pages: int) -> Candidate:
        bit = ~self._bits_in_use & (self._bits_in_use + 1)  # the lowest that is free
        self._bits_in_use |= bit
        return Candidate(bit=bit, capacity=min(pages, _MAX_PAGES))

    def remove(self, worker: Candidate) -> None:
        self._evict(worker, len(worker.pages))
        self._bits_in_use &= ~worker.bit

    def choose(
        self, workers: Sequence[Candidate], prompt: list[int], salt: str, *, computes: bool
    ) -> Candidate:
        """`computes` is false where the chosen worker will only fetch the prompt's pages."""
        if self._policy == "round_robin":
            chosen = min(workers, key=lambda worker: worker.chosen_at)
        else:
            hashes = self._hashes(prompt, salt) if self._policy == "kv_aware" else []
            page_cost = self._page_size * (_COMPUTE_COST if computes else _TRANSFER_COST)
            hits = self._hits(hashes)
            chosen = min(
                workers,
                key=lambda w: (
                    w.backlog + w.streams * _STREAM_COST - hits.get(w.bit, 0) * page_cost,
                    w.chosen_at,
                ),
            )
            self._remember(chosen, hashes)
        chosen.chosen_at = next(self._clock)
        return chosen

    def _hashes(self, prompt: list[int], salt: str) -> list[int]:
        """Of each whole-page prefix."""
        tokens = array("i", prompt)
        data, step = tokens.tobytes(), self._page_size * tokens.itemsize
        chain, hashes = hash(salt), []
        for end in range(step, len(data) + 1, step):
            hashes.append(chain := hash((chain, data[end - step : end])))
        return hashes

    def _hits(self, hashes: list[int]) -> dict[int, int]:
        """Cached pages, by worker's bit.

        A short hit does not count. Otherwise a shared system prompt would draw every new
        conversation to one worker, and leave the others' caches empty.
        """
        hits, still = {}, self._bits_in_use
        for depth, prefix in enumerate([*hashes, None]):
            holders = 0 if prefix is None else self.holders.get(prefix, 0)
            ending, still = still & ~holders, still & holders
            while ending and depth * 4 > len(hashes):
                hits[bit := ending & -ending] = depth
                ending ^= bit
            if not still:
                break
        return hits

    def _remember(self, worker: Candidate, hashes: list[int]) -> None:
        for prefix in reversed(hashes):  # as in a worker's cache, a prefix outlives its tail
            worker.pages[prefix] = None
            worker.pages.move_to_end(prefix)
            self.holders[prefix] = self.holders.get(prefix, 0) | worker.bit
        self._evict(worker, len(worker.pages) - worker.capacity)

    def _evict(self, worker: Candidate, count: int) -> None:
        for _ in range(count):
            prefix, _ = worker.pages.popitem(last=False)
            if others := self.holders.pop(prefix) & ~worker.bit:
                self.holders[prefix] = others
