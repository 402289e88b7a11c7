"""Decides what each step runs. It counts tokens and pages, and touches no tensor."""

import bisect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from splitflash.engine.cache.manager import PageManager, Pin
from splitflash.engine.plan import (
    Block,
    Chunk,
    DraftLength,
    Join,
    PageCopy,
    Plan,
    Sampled,
    StepResult,
)
from splitflash.engine.request import Request, Stage
from splitflash.engine.spec import Limits
from splitflash.messages import FinishReason

_SENIORITY = attrgetter("arrival")
_HEAD_START = 1 << 60


@dataclass(frozen=True, slots=True)
class Step:
    plan: Plan
    requests: tuple[Request, ...] = ()  # of its blocks, then of its chunks
    pins: tuple[Pin, ...] = ()  # of its copies


@dataclass(frozen=True, slots=True)
class Emission:
    request: Request
    tokens: list[int]  # those of `sampled` that a stop did not cut off
    finish_reason: FinishReason | None
    sampled: Sampled


class Scheduler:
    """First come, first served. The oldest request can always grow, so none deadlocks."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits, self.pages, self._clock = limits, PageManager(limits), clock
        self.waiting: list[Request] = []  # both lists are oldest first
        self.admitted: list[Request] = []
        self.preemptions = 0
        self._free_slots = list(reversed(range(limits.max_running)))
        self._short_of_pages = False  # then what is freed goes to running requests, not new ones
        self._copies: list[PageCopy] = []
        self._pins: list[Pin] = []
        self._arrivals, self._steps = itertools.count(), itertools.count(1)

    def add(self, request: Request, *, senior: bool = False) -> None:
        request.arrival = next(self._arrivals) - (_HEAD_START if senior else 0)
        request.arrived_at = self._clock()
        bisect.insort(self.waiting, request, key=_SENIORITY)

    def finish(self, request: Request) -> None:
        """End a request at any stage. Steps in flight keep its slot and pages until they commit."""
        if request.stage is not Stage.FINISHED:
            (self.waiting if request.stage is Stage.WAITING else self.admitted).remove(request)
            request.stage = Stage.FINISHED
        if request.steps_in_flight == 0:
            self._vacate(request)

    def filled(self, request: Request, first: Sampled) -> list[Emission]:
        """A peer's pages have arrived, with the token that it sampled."""
        request.stage, request.remote_prompt, request.whole_draft = Stage.RUNNING, False, False
        request.scheduled, request.prompt_logprobs = request.prefill_end, first.prompt_logprobs
        return self._end_prompt(request, first)

    def requeue(self, request: Request) -> None:
        """Take back a request's pages. It keeps its seniority, and rebuilds its KV to resume."""
        assert request.steps_in_flight == 0
        self.finish(request)
        request.stage, request.remote_prompt, request.whole_draft = Stage.WAITING, False, False
        bisect.insort(self.waiting, request, key=_SENIORITY)

    def admit(self) -> None:
        """Reserve a slot, the whole prompt and a first look-ahead, so that no chunk lacks pages."""
        while self.waiting and self._free_slots and not self._short_of_pages:
            request = self.waiting[0]
            request.prefill_end = len(request.tokens) - bool(request.generated)
            end = request.prefill_end + (self.limits.lookahead if request.decodes else 0)
            # A pool filled to the brim would at once preempt what prefill has just computed.
            spare = min(2 * len(self.admitted), self.limits.target.pages // 32)
            if not self.pages.reserve(request, self._free_slots[-1], end, spare * request.decodes):
                return
            self._free_slots.pop()
            request.stage = Stage.FILLING if request.remote_prompt else Stage.RUNNING
            request.computed = request.scheduled = request.cached
            request.joined, request.admitted_at = False, self._clock()
            bisect.insort(self.admitted, self.waiting.pop(0), key=_SENIORITY)

    def plan(self, choose_width: Callable[[int], DraftLength]) -> Step | None:
        """The next step, or None if nothing can run. `choose_width` is told how many blocks."""
        if self._copies:  # at once, before a ring can overwrite their sources
            step = Step(Plan(copies=tuple(self._copies)), pins=tuple(self._pins))
            self._copies, self._pins = [], []
            return step
        if not self._grow():
            return None
        self.admit()
        running = [request for request in self.admitted if request.stage is Stage.RUNNING]
        decoding = [request for request in running if request.wants_block and self._cover(request)]
        prefilling = [request for request in running if request.scheduled < request.prefill_end]
        if not decoding and not prefilling:
            return None

        # Blocks go first, taking turns if they must, but leave a quarter of the step to prompts.
        budget = self.limits.max_batch_tokens
        width = choose_width(len(decoding)) if decoding else DraftLength(0)
        backlog = sum(request.prefill_end - request.scheduled for request in prefilling)
        room = self.limits.most_blocks(width.most, min(backlog, budget // 4))
        decoding = sorted(decoding, key=attrgetter("last_step"))[:room]
        sizes = self._chunk_sizes(prefilling, max(1, budget - len(decoding) * (width.most + 1)))
        return self._step(decoding, sizes, width)

    def commit(self, step: Step, result: StepResult) -> list[Emission]:
        for pin in step.pins:
            self.pages.unpin(pin)
        emissions = []
        work: tuple[Block | Chunk, ...] = (*step.plan.blocks, *step.plan.chunks)
        for request, item, sampled in zip(step.requests, work, result, strict=True):
            request.steps_in_flight -= 1
            request.tokens_in_flight -= bool(sampled.tokens)
            if request.stage is Stage.FINISHED:
                self.finish(request)
            elif isinstance(item, Block):
                emissions.append(self._emit(request, sampled))
            else:
                if item.scores:  # a preemption may have it scored again, from the start
                    request.prompt_logprobs[item.start :] = sampled.prompt_logprobs
                request.computed += len(item.tokens)
                self.pages.settle(request)
                emissions += self._end_prompt(request, sampled) if item.samples else []
        return emissions

    def _end_prompt(self, request: Request, first: Sampled) -> list[Emission]:
        """Siblings branch off first, since this request's own token may be its last."""
        request.computed = request.prefill_end
        self.pages.settle(request)
        siblings = []
        for job, sampled in zip(request.job.choices()[1:], first.siblings, strict=True):
            child = request.sibling(job)
            siblings.append(emission := _accept(child, sampled))
            if request.decodes and not emission.finish_reason:
                self._fork(request, child)
        return [self._emit(request, first), *siblings]

    def _fork(self, parent: Request, child: Request) -> None:
        """Without room, a sibling waits as if preempted. Nothing is held for it meanwhile."""
        end, slots = parent.prefill_end + self.limits.lookahead, self._free_slots
        copies = self.pages.fork(parent, child, slots[-1], end) if slots else None
        if copies is None:
            child.stage = Stage.WAITING
            bisect.insort(self.waiting, child, key=_SENIORITY)
            return
        slots.pop()
        child.stage = Stage.RUNNING
        child.computed = child.scheduled = child.prefill_end = parent.prefill_end
        bisect.insort(self.admitted, child, key=_SENIORITY)
        self._copies += copies
        self._pins += [self.pages.pin(parent.held), self.pages.pin(child.held)] if copies else []

    def _emit(self, request: Request, sampled: Sampled) -> Emission:
        emission = _accept(request, sampled)
        request.computed = len(request.tokens) - 1
        self.pages.settle(request)
        if emission.finish_reason and request.decodes:  # otherwise a peer may need its pages
            self.finish(request)
        return emission

    def _max_start(self, request: Request) -> int:
        """Where a request's next block starts, if every draft in flight is accepted."""
        if request.computed < request.prefill_end:
            return request.prefill_end
        return request.computed + request.steps_in_flight * (self.limits.max_draft_tokens + 1)

    def _cover(self, request: Request) -> bool:
        return self.pages.extend(request, self._max_start(request) + self.limits.max_decode_tokens)

    def _starved(self) -> Request | None:
        """Grow requests, oldest first. Returns the first whose next block finds no pages."""
        for request in self.admitted:
            if request.stage is Stage.RUNNING and request.wants_block and not self._cover(request):
                return request
        return None

    def _grow(self) -> bool:
        """Preempt the youngest for the oldest. False if a victim's step must commit first."""
        self._short_of_pages = True
        while starved := self._starved():
            # Pages that a peer is filling are not taken: that would waste its work.
            juniors = self.admitted[self.admitted.index(starved) + 1 :]
            victims = [request for request in juniors if request.stage is Stage.RUNNING]
            if not victims:
                return True
            if victims[-1].steps_in_flight:
                return False
            self.requeue(victims[-1])
            self.preemptions += 1
        self._short_of_pages = False
        return True

    def _chunk_sizes(self, prefilling: list[Request], budget: int) -> dict[Request, int]:
        sizes = {}
        for request in prefilling:
            # The drafter's context starts with a chunk, so that none of its rows reads across.
            blind = request.scheduled < request.context_start
            end = request.context_start if blind else request.prefill_end
            size = min(end - request.scheduled, self.limits.prefill_chunk, budget)
            if size == 0:
                break
            sizes[request] = size
            budget -= size
        return sizes

    def _step(self, decoding: list[Request], sizes: dict[Request, int], width: DraftLength) -> Step:
        requests = (*decoding, *sizes)
        bucket = self.limits.bucket(len(decoding))
        plan = Plan(
            joins=tuple(self._join(request) for request in requests if not request.joined),
            updates=tuple(update for r in requests for update in self.pages.updates(r)),
            blocks=tuple(self._block(request) for request in decoding),
            chunks=tuple(self._chunk(request, size) for request, size in sizes.items()),
            width=width,
            padding=bucket - len(decoding) if decoding and self.limits.pad_batches else 0,
        )
        number = next(self._steps)
        for request in requests:
            request.steps_in_flight += 1
            request.last_step = number
        return Step(plan, requests)

    def _join(self, request: Request) -> Join:
        assert request.slot is not None
        request.joined = True
        answer = tuple(request.tokens[len(request.job.prompt_token_ids) :])
        return Join(request.slot, request.job, request.computed, request.context_start, answer)

    def _block(self, request: Request) -> Block:
        assert request.slot is not None
        request.tokens_in_flight += 1
        return Block(request.slot, self._max_start(request))

    def _chunk(self, request: Request, size: int) -> Chunk:
        assert request.slot is not None
        start, end = request.scheduled, request.scheduled + size
        samples = end == len(request.tokens)  # a resumed request stops one short, at its anchor
        request.scheduled = end
        request.tokens_in_flight += samples
        tokens = tuple(request.tokens[start:end])
        return Chunk(request.slot, start, tokens, samples, scores=not request.generated)

    def _vacate(self, request: Request) -> None:
        self.pages.release(request)
        if request.slot is not None:
            self._free_slots.append(request.slot)
            request.slot = None


def _accept(request: Request, sampled: Sampled) -> Emission:
    if sampled.error:
        return Emission(request, [], "error", sampled)
    return Emission(request, *request.accept(sampled.tokens), sampled)
