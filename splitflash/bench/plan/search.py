"""Judges topologies by simulating them, and finds the smallest that meets the goal."""

import bisect
import functools
import math
from dataclasses import dataclass

import numpy as np

from splitflash.bench.plan.simulation import Cluster, simulate, simulate_saturation
from splitflash.bench.plan.topology import Topology

_MIN_REQUESTS = 2000
# A worker's queue takes some hundred requests to reach its steady state.
_REQUESTS_PER_WORKER = 300
# Closer to saturation, the queue of a real server grows for longer than a simulation lasts.
_MAX_LOAD = 0.95
_NUM_BISECTIONS = 6
# No request then meets another. At a far lower rate, a step would be lost in the clock's rounding.
_IDLE_RATE = 1e-6


@dataclass(frozen=True)
class Goal:
    """Holds the flags that say what the cluster must do."""

    rate: float  # requests a second
    first_token_limit_ms: float
    gap_limit_ms: float  # on a request's longest gap between chunks, as in `bench serve`
    attainment: float  # the share of requests that must keep to both limits
    max_workers: int


@dataclass(frozen=True)
class Prediction:
    """Says how a topology serves one rate. The field names are also keys of the JSON file."""

    first_token_p50_ms: float
    first_token_p90_ms: float
    longest_gap_p90_ms: float
    token_p50_ms: float
    within_first_token_limit: float  # these three are shares of the requests
    within_gap_limit: float
    within_limits: float
    prefill_busy: float | None  # these three are shares of the time
    decode_busy: float
    router_busy: float


class Planner:
    """Answers questions about one cluster and one goal. No simulation is run twice."""

    def __init__(self, cluster: Cluster, goal: Goal) -> None:
        self.cluster = cluster
        self.goal = goal
        self.predict = functools.cache(self._predict)
        self.saturated_rate = functools.cache(self._saturated_rate)
        self.max_rate = functools.cache(self._max_rate)

    def size(self, topology: Topology) -> int:
        """Return the GPUs, or else the cores, that a topology's workers take."""
        shapes = self.cluster.shapes
        size = topology.num_decode * shapes["decode"].size
        if topology.num_prefill:
            size += topology.num_prefill * shapes["prefill"].size
        return size

    def keeps_up(self, topology: Topology, rate: float) -> bool:
        return rate <= _MAX_LOAD * self.saturated_rate(topology)

    def meets_goal(self, topology: Topology, rate: float | None = None) -> bool:
        rate = rate or self.goal.rate
        if not self.keeps_up(topology, rate):
            return False
        return self.predict(topology, rate).within_limits >= self.goal.attainment

    def when_idle(self, topology: Topology) -> Prediction:
        """Return the best that any number of such workers can do."""
        return self.predict(topology, _IDLE_RATE)

    def smallest_aggregated(self) -> Topology | None:
        if not self.meets_goal(Topology(0, 1), _IDLE_RATE):
            return None
        return self._first_passing([Topology(0, n + 1) for n in range(self.goal.max_workers)])

    def smallest_disaggregated(self) -> Topology | None:
        """Find the least that each role needs beside plenty of the other, and go up from there."""
        if not self.cluster.profile.handoff or not self.meets_goal(Topology(1, 1), _IDLE_RATE):
            return None
        max_workers = self.goal.max_workers
        even = self._first_passing([Topology(n, n) for n in range(1, max_workers)])
        if even is None:
            return None
        # The roles share one budget for misses, so one more of either may spare many of the other.
        # No topology that is smaller than the even one has more than this plenty.
        least_size = min(shape.size for shape in self.cluster.shapes.values())
        plenty = min(self.size(even) // least_size, max_workers - 1)
        counts = range(1, even.num_decode + 1)
        few_prefill = self._first_passing([Topology(n, plenty) for n in counts]) or even
        few_decode = self._first_passing([Topology(plenty, n) for n in counts]) or even

        passing: list[Topology] = []
        for num_prefill in range(few_prefill.num_prefill, max_workers):
            counts = range(few_decode.num_decode, max_workers - num_prefill + 1)
            row = [Topology(num_prefill, n) for n in counts]
            if passing:
                row = [each for each in row if self.size(each) <= self.size(passing[-1])]
            if found := self._first_passing(row):
                passing.append(found)
        return self.best(passing) if passing else None

    def best(self, topologies: list[Topology]) -> Topology:
        """Return the smallest, and of equals the one with the most room for more traffic."""
        least = min(map(self.size, topologies))
        return max((each for each in topologies if self.size(each) == least), key=self.max_rate)

    def _first_passing(self, growing: list[Topology]) -> Topology | None:
        """Bisect a list in which more workers never do worse.

        The bound doubles first, since small topologies are quicker to simulate.
        """
        start = 0
        while start < len(growing):
            last = min(2 * start, len(growing) - 1)
            if self.meets_goal(growing[last]):
                return growing[bisect.bisect_left(growing, True, start, last, key=self.meets_goal)]
            start = last + 1
        return None

    def _saturated_rate(self, topology: Topology) -> float:
        """Return the requests a second that a topology completes if its queue is never empty."""
        if not topology.num_prefill and topology.num_decode > 1:
            return topology.num_decode * self.saturated_rate(Topology(0, 1))
        return simulate_saturation(self.cluster, topology, _num_requests(topology))

    def _max_rate(self, topology: Topology) -> float:
        """Return the highest rate within the limits, or 0 if no rate that was tried is."""
        low = 0.0
        high = _MAX_LOAD * self.saturated_rate(topology)
        if self.meets_goal(topology, high):
            return high
        # Starting at the goal's rate keeps this figure on the same side of it as the verdict.
        if self.meets_goal(topology):
            low = self.goal.rate
        else:
            high = min(high, self.goal.rate)
        for _ in range(_NUM_BISECTIONS):
            middle = (low + high) / 2
            if self.meets_goal(topology, middle):
                low = middle
            else:
                high = middle
        return low

    def _predict(self, topology: Topology, rate: float) -> Prediction:
        rate = max(rate, _IDLE_RATE)
        # By Little's law, the open requests fall at least in proportion to the rate.
        load = min(rate / self.saturated_rate(topology), 1)
        num_open = math.ceil(load * self.cluster.num_slots(topology))
        outcome = simulate(self.cluster, topology, rate, _num_requests(topology), num_open)
        requests = outcome.requests
        first_token_ms = 1e3 * np.array(
            [each.first_token_at - each.arrived_at for each in requests]
        )
        longest_gap_ms = 1e3 * np.array([each.longest_gap_s for each in requests])
        token_ms = [
            1e3 * (each.finished_at - each.first_token_at) / max(each.answer_len - 1, 1)
            for each in requests
        ]
        has_timely_first_token = first_token_ms <= self.goal.first_token_limit_ms
        has_short_gaps = longest_gap_ms <= self.goal.gap_limit_ms

        router = self.cluster.profile.router
        mean_num_chunks = float(np.mean([each.num_chunks for each in requests]))
        return Prediction(
            first_token_p50_ms=float(np.median(first_token_ms)),
            first_token_p90_ms=float(np.percentile(first_token_ms, 90)),
            longest_gap_p90_ms=float(np.percentile(longest_gap_ms, 90)),
            token_p50_ms=float(np.median(token_ms)),
            within_first_token_limit=float(has_timely_first_token.mean()),
            within_gap_limit=float(has_short_gaps.mean()),
            within_limits=float((has_timely_first_token & has_short_gaps).mean()),
            prefill_busy=outcome.busy.get("prefill"),
            decode_busy=outcome.busy["decode"],
            router_busy=rate * (router.request_s + mean_num_chunks * router.chunk_s),
        )


def _num_requests(topology: Topology) -> int:
    return max(_MIN_REQUESTS, _REQUESTS_PER_WORKER * max(topology))
