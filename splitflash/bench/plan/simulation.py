"""Plays requests through a topology, as a seeded discrete-event simulation.

The choice of workers and of chunks is made by the router's and the scheduler's own code. A step
takes its measured time, and yields each request the measured mean number of tokens.
"""

import functools
import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from splitflash.bench.plan.profile import DecodeCost, PrefillCost, Profile
from splitflash.bench.plan.topology import Topology, WorkerShape
from splitflash.config.schema import RoleName, Router
from splitflash.engine.prefill_policy import choose_chunk_sizes
from splitflash.engine.request import Request
from splitflash.messages import Job
from splitflash.router.dispatch.balancer import LoadBalancer, WorkerLoad

_NO_JOB = Job("", [], 1)
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Cluster:
    """Holds all that a simulation needs to know, but for the numbers of workers."""

    profile: Profile
    shapes: dict[RoleName, WorkerShape]
    router: Router


@dataclass(eq=False)
class SimulatedRequest:
    """Holds a request's sizes, and the times that a client would see."""

    arrived_at: float
    prompt_len: int
    answer_len: int
    first_token_at: float = 0.0
    finished_at: float = 0.0
    longest_gap_s: float = 0.0
    num_chunks: int = 1


@dataclass
class Outcome:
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


class _Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._counter = itertools.count()  # events of one time keep their order

    def call_at(self, time: float, function: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._counter), function, arguments))

    def run(self) -> None:
        while self._events:
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)


@dataclass(order=True)
class _Decoding:
    """A request decodes until its worker's `progress` reaches `ends_at_progress`."""

    ends_at_progress: float
    first_step: int = field(compare=False)
    request: SimulatedRequest = field(compare=False)
    on_finished: Callable[[], None] = field(compare=False)


class _Worker:
    """Admits requests and runs steps. As in the engine, a role is only how it is used."""

    def __init__(
        self, clock: _Clock, shape: WorkerShape, prefill: PrefillCost, decode: DecodeCost
    ) -> None:
        self.busy_s = 0.0
        self.reads_end_at = 0.0  # of the hand-offs so far, which share one link
        self._clock = clock
        self._shape = shape
        self._prefill_cost = prefill
        self._decode_step = functools.cache(decode.at)

        self._waiting: deque[tuple[float, Callable[[], None]]] = deque()
        self._num_admitted = 0
        self._cache_in_use = 0.0
        self._prefilling: dict[Request, Callable[[], None]] = {}  # with what to call at its end
        self._joining: list[tuple[SimulatedRequest, Callable[[], None]]] = []
        self._decoding: list[_Decoding] = []  # a heap
        self._is_stepping = False
        # All requests of a step gain as many tokens, so one count serves for them all.
        self._progress = 0.0
        self._step_ends_at: list[float] = []
        self._step_gaps_s: list[float] = []  # from the end of the step before

    def reserve(self, num_tokens: int, on_admitted: Callable[[], None]) -> None:
        """Queue for a slot, and for the pages of so many tokens."""
        self._waiting.append((self._shape.share_of_cache(num_tokens), on_admitted))
        self._admit()

    def release(self, num_tokens: int) -> None:
        self._num_admitted -= 1
        self._cache_in_use -= self._shape.share_of_cache(num_tokens)
        self._admit()

    def prefill(self, start: int, end: int, on_done: Callable[[], None]) -> None:
        prompt = Request(_NO_JOB, num_scheduled_tokens=start, num_prefill_tokens=end)
        self._prefilling[prompt] = on_done
        self._wake_up()

    def decode(self, request: SimulatedRequest, on_finished: Callable[[], None]) -> None:
        self._joining.append((request, on_finished))
        self._wake_up()

    def _admit(self) -> None:
        while self._waiting and self._num_admitted < self._shape.limits.max_running:
            share, on_admitted = self._waiting[0]
            if self._cache_in_use + share > 1 + _ROUNDING:
                return
            self._waiting.popleft()
            self._num_admitted += 1
            self._cache_in_use += share
            on_admitted()

    def _wake_up(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.call_at(self._clock.now, self._start_step)

    def _start_step(self) -> None:
        for request, on_finished in self._joining:
            end = self._progress + request.answer_len - 1
            item = _Decoding(end, len(self._step_ends_at), request, on_finished)
            heapq.heappush(self._decoding, item)
        self._joining.clear()
        if not self._decoding and not self._prefilling:
            self._is_stepping = False
            return

        seconds = 0.0
        num_decode_tokens = 0
        if self._decoding:
            step = self._decode_step(len(self._decoding))
            seconds = step.seconds
            num_decode_tokens = math.ceil(step.batch_size * (1 + step.drafts_per_request))
            self._progress += step.tokens_per_request
        if self._prefilling:
            # A mixed step reads the weights once, so it has one fixed cost and not two.
            seconds = max(seconds, self._prefill_cost.step_s)
            seconds += self._schedule_chunks(num_decode_tokens)
        self.busy_s += seconds
        self._clock.call_at(self._clock.now + seconds, self._end_step)

    def _schedule_chunks(self, num_decode_tokens: int) -> float:
        """Give prompts the tokens that decodes have left, and return what they add to the step."""
        limits = self._shape.limits
        budget = max(limits.max_batch_tokens - num_decode_tokens, limits.max_batch_tokens // 4, 1)
        sizes = choose_chunk_sizes(list(self._prefilling), budget, limits.prefill_chunk)
        seconds = 0.0
        for prompt, size in sizes.items():
            seconds += self._prefill_cost.chunk_s(prompt.num_scheduled_tokens, size)
            prompt.num_scheduled_tokens += size
        return seconds

    def _end_step(self) -> None:
        now = self._clock.now
        self._step_gaps_s.append(now - self._step_ends_at[-1] if self._step_ends_at else 0.0)
        self._step_ends_at.append(now)
        while self._decoding and self._decoding[0].ends_at_progress <= self._progress + _ROUNDING:
            item = heapq.heappop(self._decoding)
            request = item.request
            first_gap_s = self._step_ends_at[item.first_step] - request.first_token_at
            later_gaps_s = self._step_gaps_s[item.first_step + 1 :]
            request.longest_gap_s = max([first_gap_s, *later_gaps_s])
            request.num_chunks += 1 + len(later_gaps_s)
            item.on_finished()
        for prompt in [
            each for each in self._prefilling if not each.num_unscheduled_prefill_tokens
        ]:
            self._prefilling.pop(prompt)()
        self._start_step()


class _Simulation:
    """Plays the router, and takes each request along its route."""

    def __init__(self, cluster: Cluster, topology: Topology) -> None:
        self._clock = _Clock()
        self._cluster = cluster
        self._profile = profile = cluster.profile
        self._balancers: dict[RoleName, LoadBalancer] = {}
        self._workers: dict[RoleName, dict[WorkerLoad, _Worker]] = {}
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
            balancer.add_worker(num_pages=0): _Worker(self._clock, shape, prefill, decode)
            for _ in range(count)
        }

    def _choose(self, role: RoleName) -> tuple[WorkerLoad, _Worker]:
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
