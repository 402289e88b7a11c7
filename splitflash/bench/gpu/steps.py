"""The whole engine: its fast paths and overlap must change no bit."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain

import torch

from splitflash.bench.gpu.replayer import never_waiting
from splitflash.bench.gpu.stand import CheckError, Stand
from splitflash.engine.core import Engine
from splitflash.engine.outputs import EngineOutput, StepOutput
from splitflash.engine.plan import StepPlan
from splitflash.engine.request import Request
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import EngineSpec, FastPaths
from splitflash.messages import Constraints, Job, SamplingOptions

_SAMPLINGS = [
    SamplingOptions(1.0, seed=1, coupled=True),
    SamplingOptions(0.9, top_k=60, top_p=0.95, min_p=0.01, seed=2),
    SamplingOptions(),
]


def drive(runner: ModelRunner, jobs: list[Job]) -> Iterator[list[EngineOutput]]:
    """What each step yields, on the engine's real threads. Closing it waits for those in flight."""
    engine = Engine(runner)
    for job in jobs:
        engine.scheduler.add_request(Request(job))
    with closing(engine.run_until_idle()) as steps:
        yield from filter(None, steps)


class Steps:
    """cuBLAS may sum in another order for another number of rows, so every run has the same plans.

    For that, the requests join one by one, in mixed and padded steps, and none ever finishes.
    """

    def __init__(self, stand: Stand) -> None:
        if not stand.rehearsing:
            stand = replace(stand, shape=replace(stand.shape, num_layers=5, num_draft_layers=2))
        self._stand, self._steps = stand, 5 if stand.rehearsing else 40
        prompt = 4 if stand.rehearsing else 300
        self._spec = stand.spec(tokens=8192, length=2048, running=4, batch_tokens=2 * prompt + 4)
        self._builder = stand.load(self._spec)
        self._jobs = [
            Job(str(i), [(7 * i + j) % 64 for j in range(prompt + i)], 1024, sampling)
            for i, sampling in enumerate(_SAMPLINGS)
        ]

    def graphs_against_eager(self) -> str:
        return self._compare(self._variant(FastPaths(graphs=True), steps_in_flight=1))

    def fast_paths_against_plain(self) -> str:
        fast = FastPaths(side_store=True, folded_commit=True)
        return self._compare(self._variant(fast, steps_in_flight=1))

    def overlap_on_against_off(self) -> str:
        """With every fast path, as it serves."""
        return self._compare(self._spec)

    def as_served(self) -> str:
        """Adaptive, with its many graphs, and beside requests that need the host."""
        stand = self._stand
        running, prompts, tokens = (2, 2, 4) if stand.rehearsing else (64, 70, 200)
        spec = stand.spec(tokens=32768, length=2048, running=running, batch_tokens=64 * running)
        spec, started = replace(spec, adaptive=True), time.perf_counter()
        runner = self._builder.build(spec)
        seconds, steered = time.perf_counter() - started, Constraints(1.0, logit_bias={5: 100})
        jobs = [
            Job(str(i), [i % 64] * (1 + i), 2 + (i * 37 + 2) % tokens, _SAMPLINGS[i % 3])
            for i in range(prompts)
        ]
        jobs.append(Job("steered", [1], 3, constraints=steered, logprobs=1))
        answers = defaultdict[str, list[int]](list)
        for emission in chain.from_iterable(drive(runner, jobs)):
            answers[emission.request.job.id] += emission.sampled.token_ids
        if answers["steered"] != [5] * 3 or any(len(answers[j.id]) != j.max_tokens for j in jobs):
            raise CheckError("an answer is cut short, or ignores its bias")
        return f"{len(graph_shapes(spec))} graphs, ready in {seconds:.0f} s"

    def _variant(self, fast: FastPaths, steps_in_flight: int) -> EngineSpec:
        limits = replace(self._spec.limits, steps_in_flight=steps_in_flight)
        return replace(self._spec, limits=limits, fast_paths=fast)

    @cached_property
    def _plain(self) -> tuple[dict[str, list[list[int]]], ModelRunner]:
        return self._run(self._variant(FastPaths(), steps_in_flight=1))

    def _compare(self, spec: EngineSpec) -> str:
        (expected, plain), (answers, runner) = self._plain, self._run(spec)
        counts = [len(tokens) for answer in expected.values() for tokens in answer[1:]]
        if max(counts) == 1:
            raise CheckError("no draft was accepted, so this shows nothing")
        for id, answer in expected.items():
            if answers[id] != answer:
                raise CheckError(f"request {id} got {answers[id]}, and not {answer}")
        for group, cache in runner.caches.items() if spec.limits.steps_in_flight == 1 else ():
            if not torch.equal(cache[1:], plain.caches[group][1:]):
                raise CheckError(f"the {group} KV differs")
        return f"{len(counts)} blocks of {min(counts)} to {max(counts)} tokens, with no wait"

    def _run(self, spec: EngineSpec) -> tuple[dict[str, list[list[int]]], ModelRunner]:
        stand = self._stand
        runner = self._builder.build(spec, warm=not stand.rehearsing)
        # The interpreter is slow, so a rehearsal captures only the graph that these jobs reach.
        if stand.rehearsing and spec.fast_paths.graphs:
            runner.capture_graphs(graph_shapes(spec)[:1])
        run = runner.run

        def watched(plan: StepPlan) -> Callable[[], StepOutput]:
            with never_waiting() if stand.rehearsing else _never_synchronizing():
                return run(plan)

        runner.run = watched  # type: ignore[method-assign]
        answers = defaultdict(list)
        for emissions in drive(runner, self._jobs):
            for emission in emissions:
                answers[emission.request.job.id].append(emission.sampled.token_ids)
            if len(answers[self._jobs[-1].id]) >= self._steps:
                break
        return {id: answer[: self._steps] for id, answer in answers.items()}, runner


@contextmanager
def _never_synchronizing() -> Iterator[None]:
    """Torch's check covers copies and waits for a stream, and not another thread's for an event."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
