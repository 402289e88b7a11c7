"""Plays requests through a topology, as a seeded discrete-event simulation."""

import itertools
import random
from dataclasses import dataclass

from splitflash.bench.plan.profile import DecodeCost, PrefillCost, Profile
from splitflash.bench.plan.simulated_worker import Clock, SimulatedRequest, SimulatedWorker
from splitflash.bench.plan.topology import Topology, WorkerShape
from splitflash.config.schema import RoleName, Router
from splitflash.router.dispatch.balancer import LoadBalancer, WorkerLoad


@dataclass(frozen=True)
class Cluster:
    """Holds all that a simulation needs to know, but for the numbers of workers."""

    profile: Profile
    shapes: dict[RoleName, WorkerShape]
    router: Router


@dataclass
class Outcome:
    """Holds what a simulation found. Every request has finished."""

    requests: list[SimulatedRequest]
    busy_s: dict[RoleName, float]  # the mean of a role's workers

    @property
    def seconds(self) -> float:
        return max(request.finished_at for request in self.requests)


def simulate(cluster: Cluster, topology: Topology, rate: float, num_requests: int) -> Outcome:
    """Serve Poisson arrivals of `rate` a second. At an infinite rate, all come at once."""
    traffic = cluster.profile.traffic
    rng = random.Random(0)
    # Each length comes equally often, which spares the result the noise of drawing them.
    prompt_lens = _shuffled_cycle(traffic.prompt_lens, num_requests, rng)
    answer_lens = _shuffled_cycle(traffic.answer_lens, num_requests, rng)
    pauses = [rng.expovariate(1) for _ in range(num_requests)]
    scale = num_requests / sum(pauses) / rate  # the mean rate is then exact
    arrivals = itertools.accumulate(pause * scale for pause in pauses)
    requests = list(map(SimulatedRequest, arrivals, prompt_lens, answer_lens))
    return _Simulation(cluster, topology).run(requests)


def _shuffled_cycle(values: list[int], count: int, rng: random.Random) -> list[int]:
    cycle = list(itertools.islice(itertools.cycle(rng.sample(values, len(values))), count))
    return rng.sample(cycle, count)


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

    def run(self, requests: list[SimulatedRequest]) -> Outcome:
        for request in requests:
            routed_at = request.arrived_at + self._profile.router.request_s
            self._clock.call_at(routed_at, self._route, request)
        self._clock.run()
        busy_s = {
            role: sum(worker.busy_s for worker in workers.values()) / len(workers)
            for role, workers in self._workers.items()
        }
        return Outcome(requests, busy_s)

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

    def _route(self, request: SimulatedRequest) -> None:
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
