"""Decides what each step runs. It counts tokens and pages, and touches no tensor."""

import bisect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter

from splitflash.engine.cache.kv_cache_manager import KVCacheManager, PagesByPool
from splitflash.engine.cache.spec import CacheSpec
from splitflash.engine.lookup.policy import LookupPolicy, Lookups
from splitflash.engine.outputs import ChunkOutput, EngineOutput, SampledTokens, StepOutput
from splitflash.engine.plan import (
    BlockTableUpdate,
    DecodeItem,
    DraftLength,
    NewRequest,
    PageCopy,
    PrefillChunk,
    StepPlan,
)
from splitflash.engine.prefill_policy import choose_chunk_sizes
from splitflash.engine.request import Request, RequestStatus
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.sampling.grammar_threads import ChoiceGrammar, GrammarThreads
from splitflash.engine.spec import SchedulerLimits
from splitflash.engine.tiers.manager import TierManager
from splitflash.engine.tiers.store import PageStore
from splitflash.messages import LogprobTable

_SERVING_ORDER = attrgetter("serving_order")
_HEAD_START = 1 << 60  # puts a request ahead of those of its priority that arrived as usual
_MAX_OVERTAKING_CANDIDATES = 64  # a step looks no further down the queue than this


@dataclass(frozen=True, slots=True)
class ScheduledStep:
    """Holds a plan, and what the scheduler needs in order to commit its output."""

    plan: StepPlan
    decoding: tuple[Request, ...] = ()  # one for each of the plan's decode items
    prefilling: tuple[Request, ...] = ()  # one for each of its chunks
    pinned_pages: tuple[PagesByPool, ...] = ()  # that its page copies read and write
    grammars: dict[int, ChoiceGrammar] = field(default_factory=dict)  # by slot, if it samples
    planned_at: float = 0.0


class Scheduler:
    """Serves requests by priority, then by age. The first can always grow, so none deadlocks."""

    def __init__(
        self,
        limits: SchedulerLimits,
        cache: CacheSpec,
        clock: Callable[[], float] = time.monotonic,
        vocabulary: Vocabulary | None = None,
        store: PageStore | None = None,
    ) -> None:
        self.limits = limits
        self.grammars = GrammarThreads(vocabulary)
        self.kv_cache = KVCacheManager(cache, limits)
        self.tiers = TierManager(self.kv_cache, store, clock) if store else None
        # Both lists are in serving order. A running request has a slot and pages.
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.num_preemptions = 0
        self._clock = clock
        self._free_slots = list(reversed(range(limits.max_running)))
        # While a running request lacks pages, what is freed goes to it and not to a new one.
        self._is_short_of_pages = False
        self._pending_copies: list[PageCopy] = []
        self._pending_pins: list[PagesByPool] = []
        self._arrival_counter = itertools.count()
        self._step_counter = itertools.count(1)
        self._last_commit_at = 0.0

    # Requests come and go.

    def add_request(self, request: Request, *, at_front: bool = False) -> None:
        request.arrival_order = next(self._arrival_counter)
        if at_front:
            request.arrival_order -= _HEAD_START
        request.arrived_at = self._clock()
        self._enqueue(request)

    def finish_request(self, request: Request) -> None:
        """End a request in any state. Steps in flight keep its slot and pages until they commit."""
        if self.tiers and request.num_steps_in_flight == 0:
            self.tiers.on_request_end(request)
        if request.status is RequestStatus.WAITING:
            self.waiting.remove(request)
        elif request.status is not RequestStatus.FINISHED:
            self.running.remove(request)
        request.status = RequestStatus.FINISHED
        if request.num_steps_in_flight == 0:
            self.kv_cache.free(request)
            if request.slot is not None:
                self._free_slots.append(request.slot)
                request.slot = None
            if request.grammar:
                request.grammar.close()
                request.grammar = None

    def requeue(self, request: Request) -> None:
        """Take back a request's pages. It keeps its place in line, and recomputes its KV here."""
        assert request.num_steps_in_flight == 0
        self.finish_request(request)
        request.remote_prefill = False
        self._enqueue(request)

    def finish_remote_prefill(
        self, request: Request, first_tokens: list[SampledTokens]
    ) -> list[EngineOutput]:
        """Let a request decode, now that a prefill worker's pages and first tokens have come."""
        request.status = RequestStatus.RUNNING
        request.remote_prefill = False
        request.num_scheduled_tokens = request.num_prefill_tokens
        request.num_computed_tokens = request.num_prefill_tokens
        self.kv_cache.cache_and_free_pages(request)
        return self._commit_first_tokens(request, first_tokens)

    def finish_load(self, request: Request, is_whole: bool) -> None:
        """Let a request go on from the pages that a tier has loaded, or else admit it anew."""
        if not is_whole:
            self.requeue(request)
            return
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens = request.num_cached_tokens
        request.num_scheduled_tokens = request.num_cached_tokens
        self._queue_copies(self.kv_cache.copies_at_admission(request))

    def admit(self) -> None:
        """Give waiting requests a slot and their prompt's pages, so that no chunk lacks pages."""
        while self.waiting and self._free_slots and not self._is_short_of_pages:
            if self.tiers and self.tiers.is_searching(self.waiting[0]):
                return
            if not self._try_to_admit(self.waiting[0]):
                self._admit_overtakers()
                return

    @property
    def limited_by(self) -> str | None:
        """Name the setting that keeps the first waiting request out, if any does."""
        if not self.waiting:
            return None
        if not self._free_slots:
            return "scheduler.max_running"
        if self._is_short_of_pages:
            return self.kv_cache.limiting_setting(self.running)
        return self.kv_cache.limiting_setting(self.waiting[:1])

    def _admit_overtakers(self) -> None:
        """Let shorter prompts pass the first in line, for which there are too few pages.

        Together they are never longer than that one, so it does not starve.
        """
        first, *others = self.waiting[: 1 + _MAX_OVERTAKING_CANDIDATES]
        for request in others:
            if not self._free_slots or request.job.priority > first.job.priority:
                return
            num_overtaking_tokens = first.num_overtaking_tokens + len(request.token_ids)
            if num_overtaking_tokens < len(first.token_ids) and self._try_to_admit(request):
                first.num_overtaking_tokens = num_overtaking_tokens

    def _try_to_admit(self, request: Request) -> bool:
        request.num_prefill_tokens = len(request.token_ids)
        if request.num_output_tokens > 0:
            request.num_prefill_tokens -= 1  # it resumes, and its last token is its anchor
        end = request.num_prefill_tokens
        if request.will_decode:
            end += self.limits.num_lookahead_tokens
        if self.tiers and not self.tiers.choose_pages(request):
            return False
        if not self.kv_cache.reserve(request, self._free_slots[-1], end, len(self.running)):
            return False

        self.waiting.remove(request)
        request.admitted_at = self._clock()
        if self.tiers and self.tiers.start_load(request):
            # Its tokens do not yet count as computed, or a prefill worker would offer their pages.
            self._start_running(request, num_computed_tokens=0)
            request.status = RequestStatus.LOADING
        else:
            self._start_running(request, request.num_cached_tokens)
            self._queue_copies(self.kv_cache.copies_at_admission(request))
        return True

    def _enqueue(self, request: Request) -> None:
        request.status = RequestStatus.WAITING
        bisect.insort(self.waiting, request, key=_SERVING_ORDER)

    def _start_running(self, request: Request, num_computed_tokens: int) -> None:
        """Take the free slot that the KV cache manager has just given the request."""
        self._free_slots.pop()
        request.status = RequestStatus.RUNNING
        if request.remote_prefill:
            request.status = RequestStatus.WAITING_FOR_REMOTE_KV
        request.is_on_device = False
        request.num_computed_tokens = num_computed_tokens
        request.num_scheduled_tokens = num_computed_tokens
        if source := request.job.grammar:
            request.grammar = self.grammars.open_choice(source, request.output_token_ids)
        bisect.insort(self.running, request, key=_SERVING_ORDER)

    # Planning a step.

    def plan(
        self,
        choose_draft_length: Callable[[int], DraftLength],
        lookup_policy: LookupPolicy | None = None,
    ) -> ScheduledStep | None:
        """Return the next step, or None if nothing can run.

        `choose_draft_length` is told how many requests are ready to decode.
        """
        if self._pending_copies:
            return self._plan_page_copies()
        if any(request.holds_up_planning for request in self.running):
            return None
        if not self._make_room_to_decode():
            return None
        self.admit()
        if self._pending_copies:
            return self._plan_page_copies()
        decoding = [
            request
            for request in self.running
            if request.is_ready_to_decode
            and not request.waits_for_mask
            and not self._keeps_state_for_fork(request)
            and self._allocate_for_decode(request)
        ]
        prefilling = [request for request in self.running if self._can_prefill(request)]
        if not decoding and not prefilling:
            return None

        # Decodes go first, but leave a quarter of the token budget to prompts. If they do not all
        # fit, those that have waited longest go.
        draft_length = choose_draft_length(len(decoding)) if decoding else DraftLength(0)
        token_budget = self.limits.max_batch_tokens
        backlog = sum(request.num_unscheduled_prefill_tokens for request in prefilling)
        kept_for_prompts = min(backlog, token_budget // 4)
        max_decodes = self.limits.max_decodes(draft_length.max_tokens, kept_for_prompts)
        decoding = sorted(decoding, key=attrgetter("last_step_number"))[:max_decodes]

        token_budget -= len(decoding) * (draft_length.max_tokens + 1)

        lookups: Lookups = {}
        if lookup_policy and decoding:
            lookups = lookup_policy.choose(decoding, draft_length)
            if any(request.num_steps_in_flight for request in lookups):
                return None  # lookups follow the last token, which has yet to be committed
            lookups = self._fit_lookups(lookups, draft_length, token_budget - kept_for_prompts)
            token_budget -= sum(len(ids) - draft_length.max_tokens for ids in lookups.values())

        chunk_sizes = choose_chunk_sizes(
            prefilling, max(1, token_budget), self.limits.prefill_chunk
        )
        return self._build_step(decoding, chunk_sizes, draft_length, lookups)

    def _fit_lookups(
        self, lookups: Lookups, draft_length: DraftLength, num_spare_tokens: int
    ) -> Lookups:
        """Cut lookups down to their answer's room and the step's, and allocate pages for them."""
        num_spare_tokens = max(0, num_spare_tokens)
        fitted = {}
        for request, token_ids in lookups.items():
            room_in_answer = request.job.max_tokens - request.num_output_tokens - 1
            room_in_step = draft_length.max_tokens + num_spare_tokens
            kept = token_ids[: min(room_in_answer, room_in_step)]
            if kept and self.kv_cache.extend(request, len(request.token_ids) + len(kept)):
                fitted[request] = kept
                num_spare_tokens = room_in_step - len(kept)
        return fitted

    def _can_prefill(self, request: Request) -> bool:
        """A prompt is computed while its grammar compiles, but its last chunk needs the mask."""
        may_end_now = request.num_unscheduled_prefill_tokens <= self.limits.prefill_chunk
        return request.is_prefilling and not (may_end_now and request.waits_for_mask)

    def _keeps_state_for_fork(self, request: Request) -> bool:
        """With overlap, a decode step would move the state on before the other choices copy it."""
        return self.kv_cache.spec.state_pool is not None and request.has_yet_to_fork

    def _queue_copies(self, copies: list[PageCopy]) -> None:
        """Have these copies run next. Their pages stay pinned, whatever becomes of the requests."""
        self._pending_copies += copies
        for copy in copies:
            pages = {copy.pool: [copy.source, copy.destination]}
            self._pending_pins.append(self.kv_cache.pin(pages))

    def _plan_page_copies(self) -> ScheduledStep:
        """Copy pages in a step of their own, before any other overwrites a ring or a state."""
        plan = StepPlan(page_copies=tuple(self._pending_copies))
        step = ScheduledStep(plan, pinned_pages=tuple(self._pending_pins))
        self._pending_copies = []
        self._pending_pins = []
        return step

    def _make_room_to_decode(self) -> bool:
        """Preempt the requests that are last in serving order, for earlier ones that lack pages.

        Returns False if a victim has a step in flight, which has to commit first.
        """
        self._is_short_of_pages = True
        while starved := self._find_starved_request():
            later = self.running[self.running.index(starved) + 1 :]
            # A request whose pages are on their way is spared, or that work would be lost.
            victims = [request for request in later if request.status is RequestStatus.RUNNING]
            if not victims:
                return True
            if victims[-1].num_steps_in_flight:
                return False
            self.requeue(victims[-1])
            self.num_preemptions += 1
        self._is_short_of_pages = False
        return True

    def _find_starved_request(self) -> Request | None:
        """Allocate for each decode in order, and return the first that finds no pages."""
        for request in self.running:
            if request.is_ready_to_decode and not self._allocate_for_decode(request):
                return request
        return None

    def _allocate_for_decode(self, request: Request) -> bool:
        end = self._max_decode_start(request) + self.limits.max_decode_tokens
        return self.kv_cache.extend(request, end)

    def _max_decode_start(self, request: Request) -> int:
        """Return the position of the next step's anchor, if every draft in flight is accepted."""
        if request.num_computed_tokens < request.num_prefill_tokens:
            return request.num_prefill_tokens
        max_tokens_in_flight = request.num_steps_in_flight * (self.limits.max_draft_tokens + 1)
        return request.num_computed_tokens + max_tokens_in_flight

    def _build_step(
        self,
        decoding: list[Request],
        chunk_sizes: dict[Request, int],
        draft_length: DraftLength,
        lookups: Lookups,
    ) -> ScheduledStep:
        for request in decoding:
            num_tokens = max(self.limits.max_decode_tokens, 1 + len(lookups.get(request, ())))
            self.kv_cache.prepare_step(request, self._max_decode_start(request) + num_tokens)
        for request, size in chunk_sizes.items():
            self.kv_cache.prepare_step(request, request.num_scheduled_tokens + size)

        requests = [*decoding, *chunk_sizes]
        new_requests = []
        table_updates: list[BlockTableUpdate] = []
        for request in requests:
            if not request.is_on_device:
                new_requests.append(_new_request(request))
                request.is_on_device = True
            table_updates.extend(self.kv_cache.take_table_updates(request))

        num_padding = 0
        if decoding and self.limits.pad_batches and not lookups:  # no graph serves lookups
            num_padding = self.limits.padded_batch_size(len(decoding)) - len(decoding)
        pass_shape = None
        if chunk_sizes and not lookups:
            batch_size = len(decoding) + num_padding
            num_tokens = batch_size * (1 + draft_length.max_tokens) + sum(chunk_sizes.values())
            pass_shape = self.limits.pass_shape(num_tokens, batch_size + len(chunk_sizes))
        plan = StepPlan(
            new_requests=tuple(new_requests),
            table_updates=tuple(table_updates),
            decodes=tuple(self._schedule_decode(each, lookups.get(each, ())) for each in decoding),
            chunks=tuple(_schedule_chunk(request, size) for request, size in chunk_sizes.items()),
            draft_length=draft_length,
            num_padding=num_padding,
            pass_shape=pass_shape,
        )

        step_number = next(self._step_counter)
        grammars = {}
        for request in requests:
            request.num_steps_in_flight += 1
            request.last_step_number = step_number
            if request.grammar and request.min_tokens_in_flight:
                assert request.slot is not None
                grammars[request.slot] = request.grammar
        return ScheduledStep(
            plan,
            decoding=tuple(decoding),
            prefilling=tuple(chunk_sizes),
            grammars=grammars,
            planned_at=self._clock(),
        )

    def _schedule_decode(self, request: Request, lookup_token_ids: tuple[int, ...]) -> DecodeItem:
        assert request.slot is not None
        request.min_tokens_in_flight += 1
        request.has_lookups_in_flight = bool(lookup_token_ids)
        return DecodeItem(request.slot, self._max_decode_start(request), lookup_token_ids)

    # Committing a step.

    def commit(self, step: ScheduledStep, output: StepOutput) -> list[EngineOutput]:
        """Apply a step's output to its requests, like vLLM's `update_from_output`."""
        for pages in step.pinned_pages:
            self.kv_cache.unpin(pages)
        self._share_out_step_time(step)
        outputs = []
        for request, sampled in zip(step.decoding, output.decodes, strict=True):
            outputs += self._commit_decode(request, sampled)
        chunks = zip(step.prefilling, step.plan.chunks, output.chunks, strict=True)
        for request, chunk, chunk_output in chunks:
            outputs += self._commit_chunk(request, chunk, chunk_output)
        return outputs

    def _share_out_step_time(self, step: ScheduledStep) -> None:
        """Count each prompt's share of the step as its prefill. All its other time is queueing."""
        # With overlap, a step's time begins only when the step before it has ended.
        started_at = max(step.planned_at, self._last_commit_at)
        self._last_commit_at = self._clock()
        step_s = self._last_commit_at - started_at
        num_prompt_tokens = sum(len(chunk.token_ids) for chunk in step.plan.chunks)
        for request, chunk in zip(step.prefilling, step.plan.chunks, strict=True):
            request.prefill_s += step_s * len(chunk.token_ids) / num_prompt_tokens

    def _commit_decode(self, request: Request, sampled: SampledTokens) -> list[EngineOutput]:
        request.num_steps_in_flight -= 1
        request.min_tokens_in_flight -= 1
        request.has_lookups_in_flight = False
        if request.status is RequestStatus.FINISHED:
            self.finish_request(request)  # it ended meanwhile, and this step kept its pages
            return []
        return [self._commit_tokens(request, _unless_grammar_failed(request, sampled))]

    def _commit_chunk(
        self, request: Request, chunk: PrefillChunk, output: ChunkOutput
    ) -> list[EngineOutput]:
        request.num_steps_in_flight -= 1
        if chunk.samples_first_token:
            request.min_tokens_in_flight -= 1
        if request.status is RequestStatus.FINISHED:
            self.finish_request(request)
            return []
        if output.prompt_logprobs:
            # After a preemption the prompt starts over, and replaces the logprobs that it had.
            if request.prompt_logprobs is None or chunk.start == 0:
                request.prompt_logprobs = LogprobTable()
            request.prompt_logprobs.extend(output.prompt_logprobs)
        request.num_computed_tokens = chunk.end
        self.kv_cache.cache_and_free_pages(request)
        if not chunk.samples_first_token:
            return []
        first_tokens = [_unless_grammar_failed(request, sampled) for sampled in output.first_tokens]
        return self._commit_first_tokens(request, first_tokens)

    def _commit_first_tokens(
        self, request: Request, first_tokens: list[SampledTokens]
    ) -> list[EngineOutput]:
        # The other choices fork first, since this request's first token may be its last.
        sibling_outputs = []
        for job, sampled in zip(request.job.choices()[1:], first_tokens[1:], strict=True):
            sibling = request.new_sibling(job)
            output = _append_tokens(sibling, sampled)
            sibling_outputs.append(output)
            if request.will_decode and not output.finish_reason:
                self._fork(request, sibling)
        return [self._commit_tokens(request, first_tokens[0]), *sibling_outputs]

    def _commit_tokens(self, request: Request, sampled: SampledTokens) -> EngineOutput:
        output = _append_tokens(request, sampled)
        request.num_computed_tokens = len(request.token_ids) - 1  # the anchor has no KV yet
        self.kv_cache.cache_and_free_pages(request)
        # A request that does not decode here is ended by its worker: a peer may need its pages.
        if output.finish_reason and request.will_decode:
            self.finish_request(request)
        elif request.grammar and request.will_decode:
            request.grammar.accept_tokens(output.sampled.token_ids)
        return output

    def _fork(self, parent: Request, child: Request) -> None:
        """Start a choice on its parent's pages. Without room, it waits as if it were preempted."""
        end = parent.num_prefill_tokens + self.limits.num_lookahead_tokens
        copies = None
        if self._free_slots:
            copies = self.kv_cache.fork(parent, child, self._free_slots[-1], end)
        if copies is None:
            self._enqueue(child)
            return

        child.num_prefill_tokens = parent.num_prefill_tokens
        self._start_running(child, parent.num_prefill_tokens)
        self._queue_copies(copies)


def _new_request(request: Request) -> NewRequest:
    assert request.slot is not None
    return NewRequest(
        slot=request.slot,
        job=request.job,
        num_computed_tokens=request.num_computed_tokens,
        draft_context_start=request.draft_context_start,
        output_token_ids=tuple(request.output_token_ids),
    )


def _schedule_chunk(request: Request, size: int) -> PrefillChunk:
    assert request.slot is not None
    start = request.num_scheduled_tokens
    end = start + size
    request.num_scheduled_tokens = end
    # A resumed request stops one token short, at its anchor, and so samples nothing.
    samples_first_token = end == len(request.token_ids)
    if samples_first_token:
        request.min_tokens_in_flight += 1
    return PrefillChunk(
        slot=request.slot,
        start=start,
        token_ids=tuple(request.token_ids[start:end]),
        samples_first_token=samples_first_token,
        reports_prompt_logprobs=request.num_output_tokens == 0,
    )


def _unless_grammar_failed(request: Request, sampled: SampledTokens) -> SampledTokens:
    """Turn tokens into an error if their grammar had failed, and so gave them no mask."""
    if request.grammar and request.grammar.error:
        return replace(sampled, error=request.grammar.error)
    return sampled


def _append_tokens(request: Request, sampled: SampledTokens) -> EngineOutput:
    """Add sampled tokens to an answer, and cut off those that come after a stop."""
    if sampled.error:
        return EngineOutput(request, replace(sampled, token_ids=[], logprobs=[]), "error")
    num_kept, finish_reason = request.append_tokens(sampled.token_ids)
    if num_kept < len(sampled.token_ids):
        sampled = replace(
            sampled, token_ids=sampled.token_ids[:num_kept], logprobs=sampled.logprobs[:num_kept]
        )
    return EngineOutput(request, sampled, finish_reason)
