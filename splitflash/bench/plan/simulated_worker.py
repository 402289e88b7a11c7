"""Models one worker in simulated time: what it admits, and the steps that it runs.

A step takes its measured time, and yields each request the measured mean number of tokens. The
scheduler's own policy divides a step's tokens among prompts.
"""

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from splitflash.bench.plan.profile import DecodeCost, DecodeStep, PrefillCost
from splitflash.bench.plan.topology import WorkerShape
from splitflash.engine.prefill_policy import choose_chunk_sizes
from splitflash.engine.request import Request
from splitflash.messages import Job

_NO_JOB = Job("", [], 1)
_NO_DECODES = DecodeStep(batch_size=0, seconds=0, tokens_per_request=0, drafts_per_request=0)
_ROUNDING = 1e-9


@dataclass(eq=False)
class SimulatedRequest:
    """Holds a request's sizes, and the times that a client would see."""

    prompt_len: int
    answer_len: int
    arrived_at: float = 0.0
    first_token_at: float = 0.0
    finished_at: float = 0.0
    longest_gap_s: float = 0.0
    num_chunks: float = 1


class Clock:
    """Calls functions in order of their simulated times, as an event loop would."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._counter = itertools.count()  # events of one time keep their order
        self._is_stopped = False

    def call_at(self, time: float, function: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._counter), function, arguments))

    def run(self) -> None:
        while self._events and not self._is_stopped:
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)

    def stop(self) -> None:
        self._is_stopped = True


class _Run(NamedTuple):
    """Stands for equal steps in a row, so that a long answer costs the simulation few events."""

    started_at: float
    num_steps: int
    step_s: float
    tokens_per_step: float  # for each decoding request, on average
    steps_per_turn: float  # above 1 if a step's tokens are too few for all that decode

    @property
    def longest_gap_s(self) -> float:
        return math.ceil(self.steps_per_turn) * self.step_s


@dataclass(order=True)
class _Decoding:
    """A request decodes until its worker's progress reaches `ends_at_progress`."""

    ends_at_progress: float
    num_earlier_runs: int = field(compare=False)
    num_earlier_turns: float = field(compare=False)
    request: SimulatedRequest = field(compare=False)
    on_finished: Callable[[], None] = field(compare=False)


class SimulatedWorker:
    """Admits requests and runs steps. As in the engine, a role is only how it is used."""

    def __init__(
        self, clock: Clock, shape: WorkerShape, prefill: PrefillCost, decode: DecodeCost
    ) -> None:
        self.busy_s = 0.0
        self.reads_end_at = 0.0  # of the hand-offs so far, which share one link
        self._clock = clock
        self._shape = shape
        self._prefill_cost = prefill
        self._decode_step = functools.cache(decode.at)
        self._share_of_cache = functools.cache(shape.share_of_cache)

        self._waiting: deque[tuple[float, Callable[[], None]]] = deque()
        self._num_admitted = 0
        self._cache_in_use = 0.0  # as a share
        self._prefilling: dict[Request, Callable[[], None]] = {}  # with what to call at its end
        self._joining: list[tuple[SimulatedRequest, Callable[[], None]]] = []
        self._decoding: list[_Decoding] = []  # a heap

        self._is_idle = True
        self._run: _Run | None = None
        # All requests of a step gain as many tokens, so one count serves for them all.
        self._progress = 0.0
        self._num_turns = 0.0
        self._longest_gap_s_by_run: list[float] = []

    def reserve(self, num_tokens: int, on_admitted: Callable[[], None]) -> None:
        """Queue for a slot, and for the pages of so many tokens."""
        self._waiting.append((self._share_of_cache(num_tokens), on_admitted))
        self._admit()

    def release(self, num_tokens: int) -> None:
        self._num_admitted -= 1
        self._cache_in_use -= self._share_of_cache(num_tokens)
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
        """Have new work join the next step."""
        if self._is_idle:
            self._is_idle = False
            self._clock.call_at(self._clock.now, self._start_run)
        elif run := self._run:
            num_begun = 1 + int((self._clock.now - run.started_at) / run.step_s)
            if num_begun < run.num_steps:
                self._set_run(run._replace(num_steps=num_begun))

    def _set_run(self, run: _Run) -> None:
        self._run = run
        self._clock.call_at(run.started_at + run.num_steps * run.step_s, self._end_run, run)

    def _start_run(self) -> None:
        """Plan steps up to the next change: the end of an answer, or of a chunk."""
        num_decoding = len(self._decoding) + len(self._joining)
        if not num_decoding and not self._prefilling:
            self._is_idle = True
            return

        step = _NO_DECODES
        steps_per_turn = 1.0
        if num_decoding:
            step = self._decode_step(min(num_decoding, self._max_decodes(num_decoding)))
            steps_per_turn = num_decoding / step.batch_size
        step_s = step.seconds
        if self._prefilling:
            # A mixed step reads the weights once, so it has one fixed cost and not two.
            step_s = max(step_s, self._prefill_cost.step_s)
            num_decode_tokens = math.ceil(step.batch_size * (1 + step.drafts_per_request))
            step_s += self._schedule_chunks(num_decode_tokens)
        self._start_decoding(first_step_ends_at=self._clock.now + step_s)

        num_steps = 1
        tokens_per_step = step.tokens_per_request / steps_per_turn
        if not self._prefilling:
            num_tokens_left = self._decoding[0].ends_at_progress - self._progress
            num_steps = max(1, math.ceil(num_tokens_left / tokens_per_step - _ROUNDING))
        self._set_run(_Run(self._clock.now, num_steps, step_s, tokens_per_step, steps_per_turn))

    def _max_decodes(self, num_decoding: int) -> int:
        """As in the scheduler, decodes leave a quarter of a step to prompts, and may take turns."""
        limits = self._shape.limits
        backlog = sum(prompt.num_unscheduled_prefill_tokens for prompt in self._prefilling)
        num_drafts = round(self._decode_step(num_decoding).drafts_per_request)
        return limits.max_decodes(num_drafts, min(backlog, limits.max_batch_tokens // 4))

    def _start_decoding(self, first_step_ends_at: float) -> None:
        for request, on_finished in self._joining:
            request.longest_gap_s = first_step_ends_at - request.first_token_at
            item = _Decoding(
                ends_at_progress=self._progress + request.answer_len - 1,
                num_earlier_runs=len(self._longest_gap_s_by_run),
                num_earlier_turns=self._num_turns,
                request=request,
                on_finished=on_finished,
            )
            heapq.heappush(self._decoding, item)
        self._joining.clear()

    def _schedule_chunks(self, num_decode_tokens: int) -> float:
        """Give prompts the tokens that decodes have left, and return what they add to the step."""
        limits = self._shape.limits
        budget = max(limits.max_batch_tokens - num_decode_tokens, 1)
        sizes = choose_chunk_sizes(list(self._prefilling), budget, limits.prefill_chunk)
        seconds = 0.0
        for prompt, size in sizes.items():
            seconds += self._prefill_cost.chunk_s(prompt.num_scheduled_tokens, size)
            prompt.num_scheduled_tokens += size
        return seconds

    def _end_run(self, run: _Run) -> None:
        if run is not self._run:
            return  # it was cut short
        self._run = None
        self.busy_s += run.num_steps * run.step_s
        self._progress += run.num_steps * run.tokens_per_step
        self._num_turns += run.num_steps / run.steps_per_turn
        self._longest_gap_s_by_run.append(run.longest_gap_s)

        while self._decoding and self._decoding[0].ends_at_progress <= self._progress + _ROUNDING:
            item = heapq.heappop(self._decoding)
            request = item.request
            longest_gap_s = max(self._longest_gap_s_by_run[item.num_earlier_runs :])
            request.longest_gap_s = max(request.longest_gap_s, longest_gap_s)
            request.num_chunks += self._num_turns - item.num_earlier_turns
            item.on_finished()
        for prompt in list(self._prefilling):
            if not prompt.num_unscheduled_prefill_tokens:
                self._prefilling.pop(prompt)()
        self._start_run()
