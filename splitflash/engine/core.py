"""The step loop: plan, launch, commit. Overlap is the same loop with two steps in flight."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from splitflash.engine.draft_length import make_draft_length_policy
from splitflash.engine.lookup.policy import LookupPolicy
from splitflash.engine.outputs import EngineOutput, StepOutput
from splitflash.engine.plan import StepPlan
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.sampling.grammar_threads import wait_for_quick_masks
from splitflash.engine.scheduler import ScheduledStep, Scheduler
from splitflash.engine.tiers.store import PageStore


class _TimedOutput(NamedTuple):
    output: StepOutput
    seconds: float


class _StepInFlight(NamedTuple):
    step: ScheduledStep
    future: Future[_TimedOutput]


class Engine:
    """Joins the scheduler to the model runner, like vLLM's `EngineCore`.

    Steps run in order on a thread of their own, so a long one keeps no message waiting. On a GPU
    that thread only launches them, and another waits for each to end. All else, the scheduler
    included, belongs to the caller's thread.
    """

    def __init__(
        self,
        runner: ModelRunner,
        clock: Callable[[], float] = time.monotonic,
        executor: Executor | None = None,
        vocabulary: Vocabulary | None = None,
        store: PageStore | None = None,
    ) -> None:
        """Without a `vocabulary` the engine can serve no grammar, and without a `store` no tier."""
        self.runner = runner
        self.spec = runner.spec
        self.clock = clock
        self.scheduler = Scheduler(self.spec.limits, self.spec.cache, clock, vocabulary, store)
        self.tiers = self.scheduler.tiers
        self.draft_length_policy = make_draft_length_policy(self.spec)
        self.lookup_policy = LookupPolicy(self.spec) if self.spec.limits.max_lookup_tokens else None
        # This is called on another thread when a step, a grammar's mask or a tier's task is done.
        # It tells the caller that it is time to `commit` and `launch`.
        self.on_work_done: Callable[[], object] = lambda: None
        self.scheduler.grammars.on_mask_done = lambda: self.on_work_done()
        if self.tiers:
            self.tiers.on_work_done = lambda: self.on_work_done()
        # With tensor parallelism, this sends each plan to the other ranks.
        self.on_plan: Callable[[StepPlan], object] = lambda plan: None

        self._step_thread = executor or ThreadPoolExecutor(1, thread_name_prefix="steps")
        self._result_thread = executor or ThreadPoolExecutor(1, thread_name_prefix="results")
        self._in_flight: deque[_StepInFlight] = deque()
        self._last_progress_at = 0.0  # by `clock`
        self._last_step_ended_at = 0.0  # by `time.perf_counter`

    def launch(self) -> None:
        """Plan and start as many steps as may be in flight. It waits only for quick masks."""
        if self.tiers:
            for request, is_whole in self.tiers.poll(self.scheduler.waiting):
                self.scheduler.finish_load(request, is_whole)
        self._launch_steps()
        if self.tiers:
            # The plan has had first pick of the pages that the last save has unpinned.
            self.tiers.start_saving()

    def commit(self) -> list[EngineOutput]:
        """Commit every step that has ended, and return the new tokens. It never waits."""
        outputs = []
        while self._in_flight and self._in_flight[0].future.done():
            step, future = self._in_flight.popleft()
            output, seconds = future.result()
            self._last_progress_at = self.clock()
            outputs += self.scheduler.commit(step, output)
            if step.plan.decodes:
                # The time of a step with prefill chunks says nothing about the cost of drafts.
                self._learn_from_step(step.plan, output, None if step.plan.chunks else seconds)
            if self.tiers and step.plan.chunks:
                self.tiers.costs.record_step(step.plan, seconds)
        if self.tiers:
            self.tiers.start_saving()  # before the next plan can evict what has just been freed
        return outputs

    def run_until_idle(self) -> Generator[list[EngineOutput], None, None]:
        """Run the loop on the caller's thread, and yield the outputs after each step.

        This is for callers that have no sockets to watch. They may add requests between steps.
        Closing the iterator waits for the steps in flight.
        """
        work_done = threading.Semaphore(0)
        self.on_work_done = work_done.release
        try:
            while self.scheduler.waiting or self.scheduler.running:
                self.launch()
                work_done.acquire()
                yield self.commit()
        finally:
            while self._in_flight:
                self._in_flight[0].future.result()
                self.commit()

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def busy_s(self) -> float:
        """The engine has waited this long for the oldest step in flight."""
        if not self._in_flight:
            return 0.0
        return self.clock() - self._last_progress_at

    def _launch_steps(self) -> None:
        if self.scheduler.grammars:
            self._prepare_grammars()
        while len(self._in_flight) < self.spec.limits.steps_in_flight:
            step = self.scheduler.plan(self.draft_length_policy.choose, self.lookup_policy)
            if step is None:
                return
            if not self._in_flight:
                self._last_progress_at = self.clock()
            self.on_plan(step.plan)
            future = self._submit(step)
            future.add_done_callback(lambda _: self.on_work_done())
            self._in_flight.append(_StepInFlight(step, future))
        # No more steps can start, but a prefill worker can already begin on an admitted prompt.
        self.scheduler.admit()

    def _learn_from_step(self, plan: StepPlan, output: StepOutput, seconds: float | None) -> None:
        if self.runner.device.is_asynchronous:
            # The host has timed only the drafter's launch, or the capture of this step's graph.
            untimed = replace(output.draft_stats, seconds=0.0, later_passes_s=0.0)
            output = replace(output, draft_stats=untimed)
        if self.lookup_policy:
            self.lookup_policy.record(output, seconds)
            output, seconds = self.lookup_policy.without_lookups(plan, output, seconds)
        if output.decodes:
            self.draft_length_policy.record(plan.draft_length, output, seconds)

    def _prepare_grammars(self) -> None:
        scheduler = self.scheduler
        scheduler.grammars.close_unused(request.job.grammar for request in scheduler.waiting)
        if len(self._in_flight) < self.spec.limits.steps_in_flight:
            # The last commit has only just asked for these. Without a wait, all would be late.
            choices = [request.grammar for request in scheduler.running if request.grammar]
            wait_for_quick_masks({choice: choice.next_mask for choice in choices})

    def _submit(self, step: ScheduledStep) -> Future[_TimedOutput]:
        planned_at = time.perf_counter()
        run = partial(self.runner.run, step.plan, step.grammars)
        if self.runner.device.is_asynchronous:
            launched = self._step_thread.submit(run)
            return self._result_thread.submit(self._time, lambda: launched.result()(), planned_at)
        return self._step_thread.submit(self._time, lambda: run()(), planned_at)

    def _time(self, get_output: Callable[[], StepOutput], planned_at: float) -> _TimedOutput:
        # With overlap, a step's time begins only when the step before it has ended.
        started_at = max(planned_at, self._last_step_ended_at)
        output = get_output()
        self._last_step_ended_at = time.perf_counter()
        return _TimedOutput(output, self._last_step_ended_at - started_at)
