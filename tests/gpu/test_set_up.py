"""What a GPU worker decides before it serves: fast paths, pool sizes, and how pages travel."""

import logging
from dataclasses import replace

import pytest
import torch

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.runner import RunnerBuilder
from splitflash.config.load import load_config
from splitflash.engine.cache.memory import cache_bytes
from splitflash.engine.runner import warmup
from splitflash.engine.runner.loader import load_models
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import FastPaths
from splitflash.errors import SetupError
from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.weights import Weights
from splitflash.transfer import nixl_agent
from splitflash.transfer.staging import StagedTransport
from tests.support.rig import Rig, random_prompt


def plan(tiny, settings, device="cuda", **known):
    config = load_config(flags=tiny.settings | settings)
    return resolve(config, find_models(config), device, **known)


def test_a_gpu_gets_every_fast_path_and_overlap(tiny):
    deployment = plan(tiny, {"kernels.require": True})
    prefill, decode = deployment.engines.values()
    assert (prefill.fast_paths, decode.fast_paths) == (
        FastPaths(side_store=True),
        FastPaths(True, True, True),
    )
    assert (decode.limits.steps_in_flight, decode.limits.pad_batches) == (2, True)
    assert deployment.fast_paths[1] == "Fast paths of decode: graphs, side_store, folded_commit on."


@pytest.mark.parametrize(
    ("settings", "device", "reason"),
    [
        ({}, "cpu", "the device is cpu"),
        ({"kernels.backend": "reference"}, "cuda", "kernels.backend is reference"),
        ({"kernels.graphs": False}, "cuda", "kernels.graphs is false"),
        ({"decode.scheduler.pad_batches": False}, "cuda", "scheduler.pad_batches is false"),
    ],
)
def test_a_path_that_is_off_is_explained_or_refused(tiny, settings, device, reason):
    deployment = plan(tiny, settings, device)
    assert not deployment.engines["decode"].fast_paths.graphs
    assert f"off, since {reason}" in deployment.fast_paths[1]
    with pytest.raises(SetupError, match=f"kernels.require is true.*since {reason}"):
        plan(tiny, settings | {"kernels.require": True}, device)


@pytest.mark.parametrize("layout", ["paired", "unpaired", "dense"])
def test_pools_fill_their_room(tiny, layout):
    settings = {"kv_cache.max_tokens": None, "speculative.kv_layout": layout}
    room = {"prefill": 70 << 30, "decode": 30 << 20}
    for role, spec in plan(tiny, settings, available_bytes=room).engines.items():
        assert 0 <= room[role] - cache_bytes(spec) < 16 * 1024  # a page of both groups
    with pytest.raises(SetupError, match=r"decode no GPU memory.*Lower scheduler"):
        plan(tiny, settings, available_bytes=room | {"decode": 1000})
    assert plan(tiny, {}, available_bytes=room).engines["decode"].cache.num_target_tokens == 2048


def test_the_trial_runs_the_largest_step_and_leaves_the_rest(tiny, monkeypatch):
    settings = {"scheduler.max_batch_tokens": 700, "scheduler.max_running": 5}
    spec, kernels, rows = plan(tiny, settings, "cpu").engines["decode"], ReferenceKernels(), []
    kernels.embed = lambda tokens, matrix: rows.append(len(tokens)) or matrix.data[tokens]
    trial = RunnerBuilder(spec, kernels).profile_memory()
    assert max(rows) == 700 + 5 * 4
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (5000, 8000))
    assert trial.available_bytes(0.75) == 3000


def test_running_out_says_what_to_lower(tiny, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    spec, kernels = plan(tiny, {}, "cpu").engines["decode"], ReferenceKernels()
    runner, networks = RunnerBuilder(spec, kernels).build(spec), load_models(spec, kernels)
    for owner, name in ((ModelRunner, "run"), (Weights, "matrix"), (torch, "zeros")):
        monkeypatch.setattr(owner, name, exhausted)
    for start, advice in (
        (lambda: load_models(spec, kernels), "weights"),
        (
            lambda: warmup.MemoryProfile(spec, kernels, networks, runner.device),
            "Lower scheduler.max_batch_tokens",
        ),
        (
            lambda: ModelRunner(replace(spec, device="meta"), kernels, networks, runner.device),
            "Lower kv_cache.max_tokens",
        ),
        (lambda: warmup.warm_up(runner), "Lower .*gpu_memory_fraction"),
    ):
        with pytest.raises(SetupError, match=advice):
            start()


def test_every_group_is_staged_where_ucx_lacks_cuda(tiny, monkeypatch, caplog):
    """NIXL is told that the pools are on a GPU, and really finds that it cannot register them."""
    pools, region = [], nixl_agent._describe_region
    monkeypatch.setattr(
        nixl_agent,
        "_describe_region",
        lambda cache, head: replace(
            region(cache, head), gpu=0 if any(cache is c for c in pools) else None
        ),
    )
    monkeypatch.setattr(logging.getLogger("splitflash"), "propagate", True)

    def transport(name, own):
        pools.extend(own.tensors.values())
        return nixl_agent.open_transport(name, own)

    rig, alone = (
        Rig(tiny.settings, transport=transport),
        Rig(tiny.settings | {"prefill.replicas": 0}),
    )
    assert all(isinstance(own.transport, StagedTransport) for own in rig.workers.values())
    assert "staged through" in caplog.text
    for prompt in (random_prompt(70), random_prompt(70)[:40] + random_prompt(9)):
        result, expected = rig.generate(prompt, 30), alone.generate(prompt, 30)
        assert (result.tokens, result.trace) == (expected.tokens, expected.trace)
        assert result.prefill_stats.draft_bytes
    rig.assert_clean()
