"""The `steps` part: in a whole engine, the fast paths and overlap must change no bit.

cuBLAS may sum in another order for another number of rows, so two runs can be compared only if
they have the same batches. For that, the requests of a comparison start in a fixed order, in
mixed and padded steps, and none of them ever finishes.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckError, CheckSetup, running_jobs
from splitflash.bench.gpu.families import FamilyShape
from splitflash.bench.gpu.random_model import ModelShape
from splitflash.engine.cache.spec import PoolSpec, pages_for
from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import StepPlan
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import EngineSpec, FastPaths
from splitflash.messages import Constraints, Job, SamplingOptions

# A comparison has one request for each: coupled sampling, rejection sampling and greedy.
_SAMPLINGS = [
    SamplingOptions(temperature=1.0, seed=1, coupled=True),
    SamplingOptions(temperature=0.9, top_k=60, top_p=0.95, min_p=0.01, seed=2),
    SamplingOptions(),
]
_MAX_MODEL_LEN = 2048
_NUM_PROMPT_IDS = 64  # prompts use only ids below this, which even a tiny vocabulary has
_BIASED_TOKEN_ID = 5
# A check's own model has to fit beside the one that the other checks share.
_MAX_VOCAB_SIZE = 32_768
_MAX_EXPERTS = 16
_WINDOW_POOL = "window"
_WINDOW_PAGE_SIZE = 16  # small pages are freed and reused sooner


@dataclass(frozen=True)
class _Run:
    """Holds what one engine did with the requests of a comparison."""

    token_ids: dict[str, list[list[int]]]  # by job id, and then by step
    plans: list[StepPlan]
    caches: dict[str, Tensor]  # by cache group
    # This is the KV of the prompts and of `token_ids`, in each group that keeps all its pages.
    committed_kv: dict[str, Tensor]


class StepChecks:
    """Has a method for each check. They share the weights and the plain run, made on first use."""

    def __init__(self, setup: CheckSetup) -> None:
        sizes = setup.step_sizes
        shape = replace(
            setup.shape, num_layers=sizes.num_layers, num_draft_layers=sizes.num_draft_layers
        )
        self._setup = replace(setup, shape=shape)
        self._sizes = sizes
        self._spec = _comparison_spec(self._setup, sizes.prompt_len)
        self._jobs = _comparison_jobs(sizes.prompt_len)

    def graphs_against_eager(self) -> str:
        spec = _without_overlap(self._spec, FastPaths(graphs=True))
        return self._compare_with_plain(spec)

    def fast_paths_against_plain(self) -> str:
        spec = _without_overlap(self._spec, FastPaths(side_store=True, folded_commit=True))
        return self._compare_with_plain(spec)

    def overlap_on_against_off(self) -> str:
        """Compare an engine with overlap and every fast path, as a server has them."""
        return self._compare_with_plain(self._spec)

    def window_pool_against_full(self) -> str:
        """Check a target with sliding-window layers, whose old pages are freed and reused.

        That engine has overlap and every fast path. The plain one keeps all its pages.
        """
        sizes = self._sizes
        shape = replace(
            self._setup.shape,
            num_layers=max(2, sizes.num_layers),  # every other layer slides
            sliding_window=sizes.sliding_window,
        )
        setup = replace(self._setup, shape=shape)
        spec = _comparison_spec(setup, sizes.sliding_prompt_len, _WINDOW_PAGE_SIZE)
        jobs = _comparison_jobs(sizes.sliding_prompt_len)
        builder = setup.load_weights(spec)
        plain = self._run(builder, _without_overlap(spec, FastPaths()), jobs)
        sliding = self._run(builder, _with_window_pool(spec, jobs), jobs)

        summary = _compare_runs(sliding, plain)
        num_reused_pages = _count_reused_window_pages(sliding.plans)
        if num_reused_pages == 0:
            raise CheckError("no page of the window pool was reused, so this shows nothing")
        return f"{summary}, and {num_reused_pages} pages reused"

    def hybrid_against_plain(self) -> str:
        """Check a target with gated delta nets, in an engine with overlap and every fast path.

        Its last layer attends, so a wrong recurrent state shows in that layer's KV.
        """
        sizes = self._sizes
        hybrid_shape = self._setup.hybrid_shape
        shape = replace(
            hybrid_shape,
            vocab_size=min(hybrid_shape.vocab_size, _MAX_VOCAB_SIZE),
            num_layers=max(2, sizes.num_layers),
            num_draft_layers=sizes.num_draft_layers,
        )
        return self._check_own_model(shape)

    def family_against_plain(self, shape: FamilyShape) -> str:
        """Check two layers of another family, in an engine with overlap and every fast path.

        The first layer's window is short enough to slide. Its output shows in the second's KV.
        """
        shape = replace(
            shape,
            vocab_size=min(shape.vocab_size, _MAX_VOCAB_SIZE),
            num_experts=min(shape.num_experts, _MAX_EXPERTS),
            sliding_window=self._sizes.sliding_window,
        )
        return self._check_own_model(shape.with_drafter(self._setup.shape.draft_block_size))

    def as_served(self) -> str:
        """Run an adaptive engine, with its many graphs, beside a request that needs the host."""
        sizes = self._sizes
        spec = self._setup.engine_spec(
            num_cache_tokens=32768,
            max_model_len=_MAX_MODEL_LEN,
            max_running=sizes.served_max_running,
            max_batch_tokens=64 * sizes.served_max_running,
        )
        spec = replace(spec, adaptive=True)
        builder = self._builder
        started_at = time.perf_counter()
        runner = builder.build(spec)
        start_up_s = time.perf_counter() - started_at

        jobs = [
            Job(
                id=str(index),
                prompt_token_ids=[index % _NUM_PROMPT_IDS] * (1 + index),
                max_tokens=2 + (37 * index + 2) % sizes.served_max_tokens,
                sampling=_SAMPLINGS[index % len(_SAMPLINGS)],
            )
            for index in range(sizes.served_num_requests)
        ]
        bias = Constraints(presence_penalty=1.0, logit_bias={_BIASED_TOKEN_ID: 100})
        biased = Job("biased", prompt_token_ids=[1], max_tokens=3, constraints=bias, logprobs=1)
        jobs.append(biased)
        answers = defaultdict[str, list[int]](list)
        with running_jobs(runner, jobs) as steps:
            for outputs in steps:
                for output in outputs:
                    answers[output.request.job.id] += output.sampled.token_ids

        if any(len(answers[job.id]) != job.max_tokens for job in jobs):
            raise CheckError("an answer does not have the length that was asked for")
        if set(answers[biased.id]) != {_BIASED_TOKEN_ID}:
            raise CheckError("an answer ignores its bias")
        return f"{len(graph_shapes(spec))} graphs, ready in {start_up_s:.0f} s"

    @cached_property
    def _builder(self) -> RunnerBuilder:
        return self._setup.load_weights(self._spec)

    @cached_property
    def _plain_run(self) -> _Run:
        return self._run(self._builder, _without_overlap(self._spec, FastPaths()), self._jobs)

    def _check_own_model(self, shape: ModelShape) -> str:
        """Load a model, and compare an engine with overlap and every fast path with a plain one."""
        setup = replace(self._setup, shape=shape)
        spec = _comparison_spec(setup, self._sizes.prompt_len)
        builder = setup.load_weights(spec)
        plain = self._run(builder, _without_overlap(spec, FastPaths()), self._jobs)
        return _compare_runs(self._run(builder, spec, self._jobs), plain)

    def _compare_with_plain(self, spec: EngineSpec) -> str:
        plain = self._plain_run
        run = self._run(self._builder, spec, self._jobs)
        summary = _compare_runs(run, plain)
        # Without overlap both engines have run the same steps, so even what lies outside the
        # requests' tokens must be equal.
        if spec.limits.steps_in_flight == 1:
            for group, cache in run.caches.items():
                # Page 0 is the scratch page, to which padding writes.
                if not torch.equal(cache[1:], plain.caches[group][1:]):
                    raise CheckError(f"the {group} KV differs outside the requests")
        return summary

    def _run(self, builder: RunnerBuilder, spec: EngineSpec, jobs: list[Job]) -> _Run:
        """Run the jobs until each has enough outputs. It fails if the host waits inside a step."""
        runner = builder.build(spec, warm=self._sizes.warms_up)
        if spec.fast_paths.graphs and not self._sizes.warms_up:
            runner.capture_graphs(graph_shapes(spec)[:1])

        plans = []
        run_step = runner.run

        def run_without_waits(plan: StepPlan, grammars: Any = None) -> Callable[[], StepOutput]:
            plans.append(plan)
            with self._setup.forbid_host_waits():
                return run_step(plan, grammars)

        runner.run = run_without_waits  # type: ignore[method-assign]

        num_outputs = self._sizes.num_outputs
        token_ids = defaultdict[str, list[list[int]]](list)
        with running_jobs(runner, jobs) as steps:
            for outputs in steps:
                for output in outputs:
                    token_ids[output.request.job.id].append(output.sampled.token_ids)
                if len(token_ids[jobs[-1].id]) >= num_outputs:  # that job started last
                    break
        compared = {job.id: token_ids[job.id][:num_outputs] for job in jobs}
        return _Run(compared, plans, runner.caches, _gather_kv(runner, plans, compared))


def _comparison_spec(setup: CheckSetup, prompt_len: int, page_size: int = PAGE_SIZE) -> EngineSpec:
    # Two prompts fit into the first step. The third ends beside their decodes, in a mixed step.
    return setup.engine_spec(
        num_cache_tokens=8192,
        max_model_len=_MAX_MODEL_LEN,
        max_running=4,
        max_batch_tokens=2 * prompt_len + 4,
        page_size=page_size,
    )


def _comparison_jobs(prompt_len: int) -> list[Job]:
    jobs = []
    for index, sampling in enumerate(_SAMPLINGS):
        positions = range(prompt_len + index)
        prompt = [(7 * index + position) % _NUM_PROMPT_IDS for position in positions]
        jobs.append(Job(str(index), prompt, max_tokens=1024, sampling=sampling))
    return jobs


def _without_overlap(spec: EngineSpec, fast_paths: FastPaths) -> EngineSpec:
    limits = replace(spec.limits, steps_in_flight=1)
    return replace(spec, limits=limits, fast_paths=fast_paths)


def _with_window_pool(spec: EngineSpec, jobs: list[Job]) -> EngineSpec:
    """Move the sliding-window layers into a pool of their own.

    It has just enough room for all the jobs to start, so they go on in pages that were freed.
    """
    (pool,) = spec.cache.pools
    (sliding_group,) = (group for group in pool.groups if group.window)
    other_groups = tuple(group for group in pool.groups if group is not sliding_group)
    lookahead = spec.limits.num_lookahead_tokens
    lengths = [len(job.prompt_token_ids) + lookahead for job in jobs]
    num_pages = sum(pages_for(length, pool.page_size) for length in lengths)
    num_spare_pages = num_pages // 16  # the scheduler admits no request into a pool's last pages
    window_pool = PoolSpec(
        name=_WINDOW_POOL,
        groups=(sliding_group,),
        page_size=pool.page_size,
        num_pages=num_pages + num_spare_pages,
        window=sliding_group.window,
    )
    pools = (replace(pool, groups=other_groups), window_pool)
    return replace(spec, cache=replace(spec.cache, pools=pools))


def _gather_kv(
    runner: ModelRunner, plans: list[StepPlan], token_ids: dict[str, list[list[int]]]
) -> dict[str, Tensor]:
    """Return each group's KV for the prompts and these outputs, request after request."""
    pool = runner.spec.cache.pools[0]  # the one that keeps all its pages
    block_tables = defaultdict[int, list[int]](list)  # by request slot
    for plan in plans:
        for update in plan.table_updates:
            if update.pool == pool.name:
                block_tables[update.slot] += update.page_ids

    parts = defaultdict[str, list[Tensor]](list)
    requests = [request for plan in plans for request in plan.new_requests]
    for request in requests:
        num_output_tokens = sum(len(step) for step in token_ids[request.job.id])
        # The last token is the anchor, which has no KV yet.
        num_tokens = len(request.job.prompt_token_ids) + num_output_tokens - 1
        for group in pool.groups:
            pages = runner.caches[group.name][block_tables[request.slot]]
            # [page, head, layer, k/v, token, dim] -> [token, head, layer, k/v, dim]
            by_token = pages.movedim(4, 1).flatten(0, 1)
            parts[group.name].append(by_token[:num_tokens])
    return {group: torch.cat(tensors) for group, tensors in parts.items()}


def _count_reused_window_pages(plans: list[StepPlan]) -> int:
    num_uses = Counter[int]()
    for plan in plans:
        for update in plan.table_updates:
            if update.pool == _WINDOW_POOL:
                num_uses.update(update.page_ids)
    return sum(count > 1 for count in num_uses.values())


def _compare_runs(run: _Run, plain: _Run) -> str:
    """Fail unless each request got the same tokens in each step, and the same KV."""
    for index, (plan, plain_plan) in enumerate(zip(run.plans, plain.plans, strict=False)):
        if (len(plan.decodes), plan.chunks) != (len(plain_plan.decodes), plain_plan.chunks):
            raise CheckError(f"step {index} has another batch, so the runs cannot be compared")

    # A request's first output is from its prompt, and verified no drafts.
    counts = [len(step) for steps in plain.token_ids.values() for step in steps[1:]]
    if max(counts) == 1:
        raise CheckError("no draft was accepted, so this shows nothing")
    for job_id, expected in plain.token_ids.items():
        if run.token_ids[job_id] != expected:
            raise CheckError(f"request {job_id} got {run.token_ids[job_id]}, and not {expected}")
    # Tokens are coarse, and a small error may change none of them.
    for group, kv in run.committed_kv.items():
        if not torch.equal(kv, plain.committed_kv[group]):
            raise CheckError(f"the {group} KV of the requests differs")
    return f"{len(counts)} decodes of {min(counts)} to {max(counts)} tokens, with no wait"
