"""Holds a run against the `reference` back end, which catches what two of our engines share.

The reference takes each prompt with its answer as one prompt, on one rank. So a near-tie that
falls the other way changes nothing that follows it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup, running_jobs
from splitflash.bench.gpu.comparison import (
    Run,
    comparison_spec,
    gather_kv,
    record_plans,
    without_overlap,
)
from splitflash.engine.spec import FastPaths
from splitflash.messages import Job, Logprob
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup

_CHUNK_LEN = 512  # the reference holds a chunk's attention scores and logits whole
_LOGPROB_ERROR_PER_KV_ERROR = 4  # a logprob is held to a multiple of the KV's tolerance
_MIN_TOLERANCE = 1e-4
# Inputs that differ by a rounding may get neighbouring FP8 codes, which are up to an eighth apart.
_FP8_TOLERANCE = 1 / 16
# A near-tie between two experts may fall the other way, so only this share of the tokens counts.
_SHARE_WITH_EXPERTS = 0.8


def compare_with_reference(
    setup: CheckSetup, run: Run, *, tp_group: TensorParallelGroup = SINGLE_RANK
) -> str:
    """Fail unless each token's KV, each logprob and each greedy choice is near the reference's."""
    tolerance = max(_MIN_TOLERANCE, 5 * torch.finfo(setup.dtype).eps)
    if setup.has_fp8_arithmetic and setup.shape.storage.fp8_activations:
        tolerance = _FP8_TOLERANCE
    expected_kv, expected_logprobs = _run_reference(setup, run)

    worst_error = 0.0
    for group, kv in run.committed_kv.items():
        heads = tp_group.local_ids(expected_kv[group].shape[1])
        errors = _errors_by_token(kv, expected_kv[group][:, heads.start : heads.stop])
        error = _worst(setup, errors)
        if not error <= tolerance:  # a NaN fails too
            raise CheckError(f"the {group} KV is off the reference's by {error:.1e}")
        worst_error = max(worst_error, error)

    max_error = _LOGPROB_ERROR_PER_KV_ERROR * tolerance
    for job in run.jobs:
        _compare_logprobs(setup, job, run.logprobs(job), expected_logprobs[job.id], max_error)
    return f"the KV is within {worst_error:.0e} of the reference's"


def _run_reference(
    setup: CheckSetup, run: Run
) -> tuple[dict[str, Tensor], dict[str, list[Logprob]]]:
    """Return each group's KV, and by job id the logprobs of the tokens of the run's answer."""
    setup = replace(setup, kernels=setup.reference_kernels)
    jobs = [
        Job(job.id, job.prompt_token_ids + run.answer(job), max_tokens=1, prompt_logprobs=1)
        for job in run.jobs
    ]
    spec = without_overlap(comparison_spec(setup, jobs, max_batch_tokens=_CHUNK_LEN), FastPaths())
    runner = setup.load_weights(spec).build(spec, warm=False)

    plans = record_plans(runner)
    kv_by_job = []
    logprobs = {}
    for job in jobs:
        plans.clear()
        with running_jobs(runner, [job]) as steps:
            (output,) = (output for outputs in steps for output in outputs)
        # Its pages are free by now, and nothing has written them since.
        kv_by_job.append(gather_kv(runner, plans, {job.id: []}))
        assert output.request.prompt_logprobs
        num_answer_tokens = sum(len(step.token_ids) for step in run.outputs[job.id])
        logprobs[job.id] = output.request.prompt_logprobs[-num_answer_tokens:]
    kv = {group: torch.cat([each[group] for each in kv_by_job]) for group in kv_by_job[0]}
    return kv, logprobs


def _errors_by_token(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the length of each token's error, relative to the length of its values."""
    actual = actual.flatten(1).float()
    expected = expected.flatten(1).float()
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


def _worst(setup: CheckSetup, errors_by_token: Tensor) -> float:
    architecture = setup.shape.architecture
    share = _SHARE_WITH_EXPERTS if architecture and architecture.has_experts else 1.0
    return float(errors_by_token.quantile(share))


def _compare_logprobs(
    setup: CheckSetup, job: Job, reported: list[Logprob], expected: list[Logprob], max_error: float
) -> None:
    values = torch.tensor([logprob.value for logprob in expected])
    if job.logprobs is not None:
        errors = (torch.tensor([logprob.value for logprob in reported]) - values).abs()
        error = _worst(setup, errors)
        if not error <= max_error:
            raise CheckError(f"a logprob of request {job.id} is off the reference's by {error:.1e}")
    if job.sampling.temperature == 0 and job.constraints is None:
        best_values = torch.tensor([logprob.top_values[0] for logprob in expected])
        gap = _worst(setup, best_values - values)
        if not gap <= max_error:
            raise CheckError(
                f"greedy request {job.id} got a token whose logprob is {gap:.1e} below the best"
            )
