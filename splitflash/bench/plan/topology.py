"""Describes the clusters that can be planned: their workers, and what each worker has."""

from dataclasses import dataclass
from typing import NamedTuple

from splitflash.assembly.pool_sizes import pages_while_decoding
from splitflash.engine.cache.spec import PoolSpec
from splitflash.engine.spec import SchedulerLimits


class Topology(NamedTuple):
    num_prefill: int  # 0 if it is aggregated
    num_decode: int

    @property
    def num_workers(self) -> int:
        return self.num_prefill + self.num_decode

    @property
    def is_extrapolated(self) -> bool:
        """Whether it has more workers of a role than the one that was measured."""
        return max(self) > 1

    @property
    def flag(self) -> str:
        """This is its value for `serve --topology`."""
        return "aggregated" if self == (0, 1) else f"{self.num_prefill}P{self.num_decode}D"

    def __str__(self) -> str:
        return self.flag if self.num_prefill else f"aggregated x {self.num_decode}"


@dataclass(frozen=True)
class WorkerShape:
    """Says what every worker of one role has."""

    limits: SchedulerLimits
    pools: tuple[PoolSpec, ...]
    device: str
    num_ranks: int
    num_threads: int | None  # of each rank. With None, a host of the cluster has chosen them.

    @property
    def size(self) -> int:
        """This is what a worker costs, in GPUs, or else in cores."""
        if self.device == "cuda":
            return self.num_ranks
        return self.num_ranks * (self.num_threads or 1)

    def describe(self) -> str:
        if self.device == "cuda":
            return "1 GPU" if self.size == 1 else f"{self.size} GPUs"
        if self.num_threads is None:
            return "the default threads of a host like the measured one"
        return "1 core" if self.size == 1 else f"{self.size} cores"

    def max_requests(self, num_tokens: int) -> int:
        """Return how many requests of so many tokens a worker can hold at once."""
        return min(self.limits.max_running, int(1 / self.share_of_cache(num_tokens)))

    def share_of_cache(self, num_tokens: int) -> float:
        """Return the largest share of any pool that a request of so many tokens holds."""
        shares = []
        for pool in self.pools:
            num_pages = pool.num_table_entries(num_tokens + self.limits.num_lookahead_tokens)
            if pool.window:
                in_window = pages_while_decoding(pool.window, pool.page_size, self.limits)
                num_pages = min(num_pages, in_window)
            shares.append(num_pages / pool.num_pages)
        return min(max(shares), 1.0)
