"""The `steps` part: graphs, the other fast paths and overlap must change no bit."""

import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property

import torch

from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.check_setup import CheckError, CheckSetup, running_jobs
from splitflash.bench.gpu.comparison import (
    MAX_MODEL_LEN,
    MAX_VOCAB_SIZE,
    NUM_PROMPT_IDS,
    SAMPLINGS,
    Run,
    check_against_plain,
    compare_runs,
    comparison_jobs,
    comparison_spec,
    run_jobs,
    with_few_layers,
    without_overlap,
)
from splitflash.engine.cache.spec import PoolSpec, pages_for
from splitflash.engine.plan import StepPlan
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.spec import EngineSpec, FastPaths
from splitflash.messages import Constraints, Job

_BIASED_TOKEN_ID = 5
_WINDOW_POOL = "window"
_WINDOW_PAGE_SIZE = 16  # small pages are freed and reused sooner


class StepChecks:
    """Has a method for each check. They share the weights and the plain run, made on first use."""

    def __init__(self, setup: CheckSetup) -> None:
        self._setup = with_few_layers(setup)
        self._sizes = setup.step_sizes
        self._jobs = comparison_jobs(self._sizes.prompt_len)
        self._spec = comparison_spec(self._setup, self._jobs)

    def graphs_against_eager(self) -> str:
        spec = without_overlap(self._spec, FastPaths(graphs=True))
        return self._compare_with_plain(spec)

    def fast_paths_against_plain(self) -> str:
        spec = without_overlap(self._spec, FastPaths(side_store=True, folded_commit=True))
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
        jobs = comparison_jobs(sizes.sliding_prompt_len)
        spec = comparison_spec(setup, jobs, page_size=_WINDOW_PAGE_SIZE)
        builder = setup.load_weights(spec)
        plain = run_jobs(setup, builder, without_overlap(spec, FastPaths()), jobs)
        sliding = run_jobs(setup, builder, _with_window_pool(spec, jobs), jobs)

        summary = compare_runs(sliding, plain)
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
            vocab_size=min(hybrid_shape.vocab_size, MAX_VOCAB_SIZE),
            num_layers=max(2, sizes.num_layers),
            num_draft_layers=sizes.num_draft_layers,
        )
        return check_against_plain(replace(self._setup, shape=shape))

    def as_served(self) -> str:
        """Run an adaptive engine, with its many graphs, beside a request with constraints."""
        sizes = self._sizes
        spec = self._setup.engine_spec(
            num_cache_tokens=32768,
            max_model_len=MAX_MODEL_LEN,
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
                prompt_token_ids=[index % NUM_PROMPT_IDS] * (1 + index),
                max_tokens=2 + (37 * index + 2) % sizes.served_max_tokens,
                sampling=SAMPLINGS[index % len(SAMPLINGS)],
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
    def _plain_run(self) -> Run:
        return run_jobs(
            self._setup, self._builder, without_overlap(self._spec, FastPaths()), self._jobs
        )

    def _compare_with_plain(self, spec: EngineSpec) -> str:
        plain = self._plain_run
        run = run_jobs(self._setup, self._builder, spec, self._jobs)
        summary = compare_runs(run, plain)
        # Without overlap both engines have run the same steps, so even what lies outside the
        # requests' tokens must be equal.
        if spec.limits.steps_in_flight == 1:
            for group, cache in run.caches.items():
                # Page 0 is the scratch page, to which padding writes.
                if not torch.equal(cache[1:], plain.caches[group][1:]):
                    raise CheckError(f"the {group} KV differs outside the requests")
        return summary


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


def _count_reused_window_pages(plans: list[StepPlan]) -> int:
    num_uses = Counter[int]()
    for plan in plans:
        for update in plan.table_updates:
            if update.pool == _WINDOW_POOL:
                num_uses.update(update.page_ids)
    return sum(count > 1 for count in num_uses.values())
