"""The step loop: plan, launch, commit. Overlap is the same loop with two steps in flight."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from splitflash.engine.draft_length import ClimbingWidth, ConfidentWidth, WidthOrNone
from splitflash.engine.plan import DraftLength, Plan, StepResult
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.scheduler import Emission, Scheduler, Step


class Engine:
    """Steps run in order on a thread of their own, so a long one keeps no message waiting.

    On a GPU that thread only launches them, and another waits for each to end. All else, the
    scheduler included, belongs to the caller's thread.
    """

    def __init__(
        self,
        runner: ModelRunner,
        clock: Callable[[], float] = time.monotonic,
        stream: Executor | None = None,
    ) -> None:
        self.runner, self.clock, self.limits = runner, clock, runner.spec.limits
        self.scheduler = Scheduler(self.limits, clock)
        self.on_step_done: Callable[[], object] = lambda: None  # called on another thread
        self.on_plan: Callable[[Plan], object] = lambda plan: None  # for other ranks to run it
        self._stream = stream or ThreadPoolExecutor(1, thread_name_prefix="steps")
        self._waiter = stream or ThreadPoolExecutor(1, thread_name_prefix="results")
        self._in_flight: deque[tuple[Step, Future[tuple[StepResult, float]]]] = deque()
        self._advanced_at = self._ended_at = 0.0
        self._widths: WidthOrNone | None = None
        if (
            (drafter := runner.spec.drafter)
            and runner.spec.adaptive
            and self.limits.max_draft_tokens
        ):
            confident = drafter.gives_confidence and runner.spec.shortcuts
            policy = ConfidentWidth if confident else ClimbingWidth
            self._widths = WidthOrNone(policy(self.limits.max_draft_tokens))

    def launch(self) -> None:
        """Admit what fits, and start as many steps as may be in flight."""
        while len(self._in_flight) < self.limits.steps_in_flight:
            if (step := self.scheduler.plan(self._choose_width)) is None:
                return
            if not self._in_flight:
                self._advanced_at = self.clock()
            self.on_plan(step.plan)
            future = self._submit(step.plan)
            future.add_done_callback(lambda _: self.on_step_done())
            self._in_flight.append((step, future))
        self.scheduler.admit()  # so that a peer can start on a prompt while this step runs

    def commit(self) -> list[Emission]:
        """The tokens of every step that has ended. Never waits."""
        emissions = []
        while self._in_flight and self._in_flight[0][1].done():
            step, future = self._in_flight.popleft()
            result, seconds = future.result()
            self._advanced_at = self.clock()
            emissions += self.scheduler.commit(step, result)
            self._learn(step.plan, result, seconds)
        return emissions

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def busy_s(self) -> float:
        """How long the engine has waited for the oldest step in flight."""
        return self.clock() - self._advanced_at if self._in_flight else 0.0

    def _submit(self, plan: Plan) -> Future[tuple[StepResult, float]]:
        planned_at = time.perf_counter()
        if not self.runner.device.asynchronous:
            return self._stream.submit(self._timed, lambda: self.runner.run(plan)(), planned_at)
        launch = self._stream.submit(self.runner.run, plan)
        return self._waiter.submit(self._timed, lambda: launch.result()(), planned_at)

    def _timed(self, step: Callable[[], StepResult], planned_at: float) -> tuple[StepResult, float]:
        """A step's time begins when the one before it has ended."""
        started, result = max(planned_at, self._ended_at), step()
        self._ended_at = time.perf_counter()
        return result, self._ended_at - started

    def _choose_width(self, blocks: int) -> DraftLength:
        return (
            self._widths.choose(blocks)
            if self._widths
            else DraftLength(self.limits.max_draft_tokens)
        )

    def _learn(self, plan: Plan, result: StepResult, seconds: float) -> None:
        if self._widths and plan.blocks:
            blocks = result[: len(plan.blocks)]
            self._widths.record(plan.width, blocks, None if plan.chunks else seconds)
