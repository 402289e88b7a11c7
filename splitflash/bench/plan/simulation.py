"""Plays requests through a topology, as a seeded discrete-event simulation."""

import itertools
import random
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from splitflash.bench.plan.profile import DecodeCost, PrefillCost, Profile, Traffic
from splitflash.bench.plan.simulated_worker import Clock, SimulatedRequest, SimulatedWorker
from splitflash.bench.plan.topology import Topology, WorkerShape
from splitflash.config.schema import RoleName, Router
from splitflash.router.dispatch.balancer import LoadBalancer, WorkerLoad

# Of a full load of open requests, so many pass before the batches have their steady size.
_WARM_UP_LOADS = 3


@dataclass(frozen=True)
class Cluster:
    """Holds all that a simulation needs to know, but for the numbers of workers."""

    profile: Profile
    shapes: dict[RoleName, WorkerShape]
    router: Router

    def num_slots(self, topology: Topology) -> int:
        """Return how many requests of the mean length its decode workers can hold."""
        shape = self.shapes["decode"]
        return topology.num_decode * shape.max_requests(self.profile.traffic.mean_total_len)


@dataclass
class Outcome:
    """Holds what a simulation found. Every request has finished."""

    requests: list[SimulatedRequest]
    busy: dict[RoleName, float]  # the share of the time, as the mean of a role's workers


def simulate(
    cluster: Cluster, topology: Topology, rate: float, num_requests: int, num_open: int = 0
) -> Outcome:
    """Serve Poisson arrivals of `rate` a second, and return `num_requests` of them.

    The first requests meet empty workers, and the last ones emptying workers. If up to `num_open`
    are open at a time, enough others come before and after these to keep the load steady.
    """
    rng = random.Random(0)
    traffic = cluster.profile.traffic
    earlier, counted, later = (
        _draw_requests(traffic, count, rng)
        for count in (_WARM_UP_LOADS * num_open, num_requests, num_open)
    )
    now = 0.0
    for requests in (earlier, counted, later):
        pauses = [rng.expovariate(1) for _ in requests]
        total = sum(pauses)
        for request, pause in zip(requests, pauses, strict=True):
            now += pause / total * len(requests) / rate  # the mean rate is then exact
            request.arrived_at = now
    busy = _Simulation(cluster, topology).run_arrivals(earlier + counted + later)
    return Outcome(counted, busy)


def simulate_saturation(cluster: Cluster, topology: Topology, num_requests: int) -> float:
    """Return the requests a second that a topology completes while its queues are never empty."""
    rng = random.Random(0)
    num_slots = cluster.num_slots(topology)
    num_open = 2 * num_slots
    num_earlier = _WARM_UP_LOADS * num_slots
    # In this order, any stretch of requests has close to the mean lengths.
    traffic = cluster.profile.traffic
    endless = map(
        SimulatedRequest,
        _permutations(traffic.prompt_lens, rng),
        _permutations(traffic.answer_lens, rng),
    )
    requests = list(itertools.islice(endless, num_earlier + num_requests + num_open))
    # Answers of one length would otherwise begin and end in waves, which would skew the count.
    for request in requests[:num_slots]:
        request.answer_len = rng.randint(1, request.answer_len)
    ends = _Simulation(cluster, topology).run_concurrently(requests, num_open)
    return num_requests / (ends[-1] - ends[-1 - num_requests])


def _draw_requests(traffic: Traffic, count: int, rng: random.Random) -> list[SimulatedRequest]:
    """Each length comes equally often, which spares the result the noise of drawing them."""
    prompt_lens = _shuffled_cycle(traffic.prompt_lens, count, rng)
    answer_lens = _shuffled_cycle(traffic.answer_lens, count, rng)
    return list(map(SimulatedRequest, prompt_lens, answer_lens))


def _shuffled_cycle(values: list[int], count: int, rng: random.Random) -> list[int]:
    return rng.sample(list(itertools.islice(_permutations(values, rng), count)), count)


def _permutations(values: list[int], rng: random.Random) -> Iterator[int]:
    while True:
        yield from rng.sample(values, len(values))


class _Simulation:
    """Takes each request along its route, which the router's own balancer chooses."""

    def __init__(self, cluster: Cluster, topology: Topology) -> None:
        self._clock = Clock()
        self._cluster = cluster
        self._profile = profile = cluster.profile
        self._balancers: dict[RoleName, LoadBalancer] = {}
        self._workers: dict[RoleName, dict[WorkerLoad, SimulatedWorker]] = {}
        decode_cost = profile.decode
        if topology.num_prefill:
            assert profile.handoff
            decode_cost = profile.decode_after_handoff
            self._add_workers("prefill", topology.num_prefill, profile.handoff.prefill, decode_cost)
        self._add_workers("decode", topology.num_decode, profile.local.prefill, decode_cost)

    def run_arrivals(self, requests: list[SimulatedRequest]) -> dict[RoleName, float]:
        """Serve requests at their times. Return each role's busy share while they arrived."""
        busy: dict[RoleName, float] = {}

        def note_busy_shares() -> None:
            for role, workers in self._workers.items():
                busy_s = statistics.mean(worker.busy_s for worker in workers.values())
                busy[role] = busy_s / self._clock.now

        for request in requests:
            routed_at = request.arrived_at + self._profile.router.request_s
            self._clock.call_at(routed_at, self._route, request, lambda: None)
        self._clock.call_at(requests[-1].arrived_at, note_busy_shares)
        self._clock.run()
        return busy

    def run_concurrently(self, requests: list[SimulatedRequest], num_open: int) -> list[float]:
        """Keep so many requests open for as long as they last. Return the times that any ended."""
        unsent = deque(requests[num_open:])
        ends = []

        def send_next() -> None:
            if not unsent:
                self._clock.stop()
                return
            ends.append(self._clock.now)
            self._clock.call_at(self._clock.now, self._route, unsent.popleft(), send_next)

        for request in requests[:num_open]:
            self._route(request, send_next)
        self._clock.run()
        return ends

    def _add_workers(
        self, role: RoleName, count: int, prefill: PrefillCost, decode: DecodeCost
    ) -> None:
        # The balancer is given no tokens, so it goes by load alone.
        balancer = LoadBalancer(self._cluster.router.policy, page_size=1)
        shape = self._cluster.shapes[role]
        self._balancers[role] = balancer
        self._workers[role] = {
            balancer.add_worker(num_pages=0): SimulatedWorker(self._clock, shape, prefill, decode)
            for _ in range(count)
        }

    def _choose(self, role: RoleName) -> tuple[WorkerLoad, SimulatedWorker]:
        workers = self._workers[role]
        load = self._balancers[role].choose(list(workers), [], "", computes_prompt=True)
        return load, workers[load]

    def _route(self, request: SimulatedRequest, on_finished: Callable[[], None]) -> None:
        """Choose a request's workers. The functions here are its stages, last to first."""
        clock = self._clock
        profile = self._profile
        prompt_len = request.prompt_len
        num_cached = min(profile.traffic.num_cached_tokens, prompt_len - 1)
        # The engine takes an answer's pages as it grows, and preempts if they run short. Reserving
        # them all at once has a request wait at its start instead.
        total_len = prompt_len + request.answer_len
        is_short = prompt_len < self._cluster.router.local_prefill_below
        has_handoff = "prefill" in self._workers and not is_short

        owner_load, owner = self._choose("decode")
        prefill_load, prefiller = self._choose("prefill") if has_handoff else (owner_load, owner)
        owner_load.num_open_jobs += 1
        prefill_load.num_pending_prompt_tokens += prompt_len

        def finish() -> None:
            request.finished_at = clock.now
            owner_load.num_open_jobs -= 1
            owner.release(total_len)
            on_finished()

        def send_first_token() -> None:
            request.first_token_at = clock.now
            prefill_load.num_pending_prompt_tokens -= prompt_len
            if request.answer_len > 1:
                owner.decode(request, finish)
            else:
                finish()

        def end_handoff() -> None:
            prefiller.release(prompt_len)
            send_first_token()

        def read_pages() -> None:
            # Most of a read hides behind prefill, unless the link is busy with other prompts.
            assert profile.handoff
            transfer_s = (prompt_len - num_cached) * profile.handoff.transfer_s_per_token
            alone_at = clock.now + profile.handoff.delay_s(prompt_len)
            owner.reads_end_at = max(alone_at, owner.reads_end_at + transfer_s)
            clock.call_at(owner.reads_end_at, end_handoff)

        def compute_prompt() -> None:
            on_done = read_pages if has_handoff else send_first_token
            prefiller.prefill(num_cached, prompt_len, on_done)

        if has_handoff:
            # Prefill hears of a prompt only once decode holds its pages.
            owner.reserve(total_len, lambda: prefiller.reserve(prompt_len, compute_prompt))
        else:
            sent_at = clock.now + profile.local.delay_s(prompt_len)
            clock.call_at(sent_at, owner.reserve, total_len, compute_prompt)
