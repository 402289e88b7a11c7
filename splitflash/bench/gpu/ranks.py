"""The `ranks` part: tensor parallelism on two cards, over NCCL. A rehearsal uses gloo."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS, CheckError, CheckSetup, SkippedError
from splitflash.bench.gpu.comparison import (
    compare_runs,
    comparison_jobs,
    comparison_spec,
    run_jobs,
    with_few_layers,
    without_overlap,
)
from splitflash.bench.gpu.oracle import compare_with_reference
from splitflash.bench.gpu.processes import run_in_processes
from splitflash.engine.spec import FastPaths
from splitflash.models.tensor_parallel import TensorParallelGroup
from splitflash.worker.collectives import join_ranks

_WORLD_SIZE = 2
_JOIN_TIMEOUT_S = 300

_RankWork = Callable[[CheckSetup, TensorParallelGroup], Any]


def collectives(setup: CheckSetup) -> str:
    _run_on_ranks(setup, _only_join)
    return f"{_WORLD_SIZE} ranks get the right sums, and gather in the order of their ranks"


def sharded_steps(setup: CheckSetup) -> str:
    """Check graphs that hold collectives against eager steps, and both against a single rank."""
    (summary, answers), (_, other_answers) = _run_on_ranks(setup, _run_steps)
    # No token is broadcast, so a server relies on this.
    if answers != other_answers:
        raise CheckError("the ranks have sampled different tokens")
    return str(summary)


def _run_on_ranks(setup: CheckSetup, work: _RankWork) -> list[Any]:
    if not setup.is_rehearsal and torch.cuda.device_count() < _WORLD_SIZE:
        raise SkippedError(f"it needs {_WORLD_SIZE} GPUs")
    with tempfile.TemporaryDirectory() as folder:
        works = [partial(_as_rank, work, rank, f"{folder}/store") for rank in range(_WORLD_SIZE)]
        return run_in_processes(setup, works)


def _as_rank(work: _RankWork, rank: int, store_path: str, setup: CheckSetup) -> Any:
    group = join_ranks(rank, _WORLD_SIZE, store_path, setup.device, _JOIN_TIMEOUT_S)
    _joined_groups.append(group)
    return work(setup, group)


# A group lasts as long as its process. Ending it could hang, or fail a rank that is still at work.
_joined_groups: list[TensorParallelGroup] = []


def _only_join(setup: CheckSetup, group: TensorParallelGroup) -> None:
    """Joining checks the collectives, as it does in a worker."""


def _run_steps(setup: CheckSetup, group: TensorParallelGroup) -> tuple[str, list[list[int]]]:
    """Each rank has a scheduler of its own here. Without overlap, they plan the same steps."""
    setup = with_few_layers(setup)
    jobs = comparison_jobs(setup.step_sizes.prompt_len)
    spec = replace(comparison_spec(setup, jobs), world_size=group.world_size)
    builder = setup.load_weights(spec, group)
    plain = run_jobs(setup, builder, without_overlap(spec, FastPaths()), jobs)
    fast = run_jobs(setup, builder, without_overlap(spec, ALL_FAST_PATHS), jobs)
    against_plain = compare_runs(fast, plain)
    against_reference = compare_with_reference(setup, fast, tp_group=group)
    return f"{against_plain}, and {against_reference}", [fast.answer(job) for job in jobs]
