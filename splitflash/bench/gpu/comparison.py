"""Runs the same requests on two engines, one with every fast path and a plain one.

cuBLAS may sum in another order for another number of rows, so two runs have the same bits only if
they have the same batches. For that, the requests of a comparison start in a fixed order, in
mixed and padded steps, and none of them ever finishes.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckError, CheckSetup, running_jobs
from splitflash.engine.outputs import SampledTokens, StepOutput
from splitflash.engine.plan import StepPlan
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.spec import EngineSpec, FastPaths
from splitflash.messages import Job, Logprob, SamplingOptions

# A comparison has one request for each: coupled sampling, rejection sampling and greedy.
SAMPLINGS = [
    SamplingOptions(temperature=1.0, seed=1, coupled=True),
    SamplingOptions(temperature=0.9, top_k=60, top_p=0.95, min_p=0.01, seed=2),
    SamplingOptions(),
]
MAX_MODEL_LEN = 2048
MAX_TOKENS = 1024  # no request of a comparison gets this far
NUM_PROMPT_IDS = 64  # prompts use only ids below this, which even a tiny vocabulary has
MAX_VOCAB_SIZE = 32_768  # of the models that are loaded for a single check


@dataclass(frozen=True)
class Run:
    """Holds what one engine did with the requests of a comparison."""

    jobs: list[Job]
    outputs: dict[str, list[SampledTokens]]  # by job id, and then by step
    plans: list[StepPlan]
    caches: dict[str, Tensor]  # by cache group
    # This is the KV of the prompts and of `outputs`, in each group that keeps all its pages.
    committed_kv: dict[str, Tensor]
    num_eager_steps: int  # that had decodes, and that no graph could serve
    has_drafter: bool

    def answer(self, job: Job) -> list[int]:
        return [token_id for step in self.outputs[job.id] for token_id in step.token_ids]

    def logprobs(self, job: Job) -> list[Logprob]:
        return [logprob for step in self.outputs[job.id] for logprob in step.logprobs]


def check_against_plain(setup: CheckSetup) -> str:
    """Load the setup's model, and compare the two engines on the usual requests."""
    jobs = comparison_jobs(setup.step_sizes.prompt_len)
    return compare_runs(*run_fast_and_plain(setup, comparison_spec(setup, jobs), jobs))


def run_fast_and_plain(
    setup: CheckSetup, spec: EngineSpec, jobs: list[Job], vocabulary: Vocabulary | None = None
) -> tuple[Run, Run]:
    builder = setup.load_weights(spec)
    plain = run_jobs(setup, builder, without_overlap(spec, FastPaths()), jobs, vocabulary)
    return run_jobs(setup, builder, spec, jobs, vocabulary), plain


def run_jobs(
    setup: CheckSetup,
    builder: RunnerBuilder,
    spec: EngineSpec,
    jobs: list[Job],
    vocabulary: Vocabulary | None = None,
) -> Run:
    """Run the jobs until each has enough outputs. It fails if the host waits inside a step."""
    sizes = setup.step_sizes
    runner = builder.build(spec, warm=sizes.warms_up)
    if spec.fast_paths.graphs and not sizes.warms_up:
        runner.capture_graphs(graph_shapes(spec)[:1])

    # A grammar has to see each step's drafts, so the host may wait for those.
    plans = record_plans(runner, nullcontext if vocabulary else setup.forbid_host_waits)
    num_eager_steps_before = runner.num_eager_steps
    outputs = defaultdict[str, list[SampledTokens]](list)
    with running_jobs(runner, jobs, vocabulary) as steps:
        for step_outputs in steps:
            for output in step_outputs:
                job_id = output.request.job.id
                outputs[job_id].append(output.sampled)
                if output.finish_reason:
                    raise CheckError(f"request {job_id} has ended early, by {output.finish_reason}")
            if all(len(outputs[job.id]) >= sizes.num_outputs for job in jobs):
                break
    compared = {job.id: outputs[job.id][: sizes.num_outputs] for job in jobs}
    return Run(
        jobs=jobs,
        outputs=compared,
        plans=plans,
        caches=runner.caches,
        committed_kv=gather_kv(runner, plans, compared),
        num_eager_steps=runner.num_eager_steps - num_eager_steps_before,
        has_drafter=spec.drafter is not None,
    )


def record_plans(
    runner: ModelRunner, around_step: Callable[[], AbstractContextManager[None]] = nullcontext
) -> list[StepPlan]:
    """Return a list that gets each plan that the runner launches from now on."""
    plans = []
    run_step = runner.run

    def run_and_record(plan: StepPlan, *args: Any) -> Callable[[], StepOutput]:
        plans.append(plan)
        with around_step():
            return run_step(plan, *args)

    runner.run = run_and_record  # type: ignore[method-assign, assignment]
    return plans


def with_few_layers(setup: CheckSetup) -> CheckSetup:
    sizes = setup.step_sizes
    shape = replace(
        setup.shape, num_layers=sizes.num_layers, num_draft_layers=sizes.num_draft_layers
    )
    return replace(setup, shape=shape)


def comparison_jobs(prompt_len: int) -> list[Job]:
    return [
        Job(str(index), make_prompt(index, prompt_len + index), MAX_TOKENS, sampling)
        for index, sampling in enumerate(SAMPLINGS)
    ]


def make_prompt(index: int, length: int) -> list[int]:
    """Return a prompt whose first token differs from those of the next 63 indices."""
    return [(7 * index + position) % NUM_PROMPT_IDS for position in range(length)]


def comparison_spec(
    setup: CheckSetup,
    jobs: list[Job],
    *,
    max_batch_tokens: int | None = None,
    page_size: int = PAGE_SIZE,
) -> EngineSpec:
    """Describe an engine in which all the jobs run at once, beside some padding.

    By default two prompts fit into the first step. The third ends beside their decodes.
    """
    prompt_lens = [len(job.prompt_token_ids) for job in jobs]
    return setup.engine_spec(
        num_cache_tokens=sum(prompt_lens) + len(jobs) * MAX_MODEL_LEN,
        max_model_len=max(prompt_lens) + MAX_MODEL_LEN,
        max_running=max(4, len(jobs)),
        max_batch_tokens=max_batch_tokens or 2 * prompt_lens[0] + 4,
        page_size=page_size,
    )


def without_overlap(spec: EngineSpec, fast_paths: FastPaths) -> EngineSpec:
    limits = replace(spec.limits, steps_in_flight=1)
    return replace(spec, limits=limits, fast_paths=fast_paths)


def gather_kv(
    runner: ModelRunner, plans: list[StepPlan], outputs: dict[str, list[SampledTokens]]
) -> dict[str, Tensor]:
    """Return each group's KV for the prompts and these outputs, request after request."""
    pool = runner.spec.cache.pools[0]  # the one that keeps all its pages
    block_tables = defaultdict[int, list[int]](list)  # by request slot
    for plan in plans:
        for update in plan.table_updates:
            if update.pool == pool.name:
                block_tables[update.slot] += update.page_ids

    parts = defaultdict[str, list[Tensor]](list)
    requests = {request.job.id: request for plan in plans for request in plan.new_requests}
    for job_id, steps in outputs.items():  # the scheduler may have started them in another order
        request = requests[job_id]
        num_output_tokens = sum(len(step.token_ids) for step in steps)
        # The last token is the anchor, which has no KV yet.
        num_tokens = len(request.job.prompt_token_ids) + num_output_tokens - 1
        for group in pool.groups:
            pages = runner.caches[group.name][block_tables[request.slot]]
            # [page, head, ..., token, dim] -> [token, head, ..., dim]
            by_token = pages.movedim(-2, 1).flatten(0, 1)
            parts[group.name].append(by_token[:num_tokens])
    return {group: torch.cat(tensors) for group, tensors in parts.items()}


def compare_runs(run: Run, plain: Run) -> str:
    """Fail unless each request got the same tokens in each step, and the same KV."""
    for index, (plan, plain_plan) in enumerate(zip(run.plans, plain.plans, strict=False)):
        if (len(plan.decodes), plan.chunks) != (len(plain_plan.decodes), plain_plan.chunks):
            raise CheckError(f"step {index} has another batch, so the runs cannot be compared")

    # A request's first output is from its prompt, and verified no drafts.
    counts = [len(step.token_ids) for steps in plain.outputs.values() for step in steps[1:]]
    if plain.has_drafter and max(counts) == 1:
        raise CheckError("no draft was accepted, so this shows nothing")
    for job in plain.jobs:
        actual, expected = (
            [step.token_ids for step in each.outputs[job.id]] for each in (run, plain)
        )
        if actual != expected:
            raise CheckError(f"request {job.id} got {actual}, and not {expected}")
        if run.logprobs(job) != plain.logprobs(job):
            raise CheckError(f"the logprobs of request {job.id} differ")
    # Tokens are coarse, and a small error may change none of them.
    for group, kv in run.committed_kv.items():
        if not torch.equal(kv, plain.committed_kv[group]):
            raise CheckError(f"the {group} KV of the requests differs")
    return f"{len(counts)} decodes of {min(counts)} to {max(counts)} tokens"
