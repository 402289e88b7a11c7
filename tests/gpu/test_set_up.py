"""What a GPU worker decides before it serves: fast paths, pool sizes, and how pages travel."""

import logging
import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS
from splitflash.config.load import load_config
from splitflash.engine.cache.memory import cache_bytes
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.runner.warmup import warm_up
from splitflash.engine.spec import FastPaths
from splitflash.errors import SetupError
from splitflash.kernels.reference import ReferenceKernels
from splitflash.messages import MAX_TOP_LOGPROBS
from splitflash.transfer import nixl_agent
from splitflash.transfer.staging import StagedTransport
from tests.support.rig import Rig, random_prompt


def deployment_for(tiny, overrides, device="cuda", available_bytes=None):
    config = load_config(flags=tiny.settings | overrides)
    return resolve(config, find_models(config), device, available_bytes=available_bytes)


def cpu_decode_spec(tiny, overrides):
    return deployment_for(tiny, overrides, device="cpu").engines["decode"]


def test_a_gpu_gets_every_fast_path_and_overlap(tiny):
    deployment = deployment_for(tiny, {"kernels.require": True})
    assert deployment.engines["prefill"].fast_paths == FastPaths(graphs=True, side_store=True)
    assert all(len(spec.limits.pass_shapes) > 10 for spec in deployment.engines.values())
    decode = deployment.engines["decode"]
    assert decode.fast_paths == ALL_FAST_PATHS
    assert decode.limits.steps_in_flight == 2
    assert decode.limits.pad_batches
    assert deployment.fast_paths[1] == "Fast paths of decode: graphs, side_store, folded_commit on."


def test_prefill_graphs_have_a_switch_of_their_own(tiny):
    overrides = {"kernels.require": True, "kernels.max_graph_tokens": 0}
    engines = deployment_for(tiny, overrides).engines
    assert engines["prefill"].fast_paths == FastPaths(side_store=True)
    assert engines["decode"].fast_paths == ALL_FAST_PATHS
    assert not any(spec.limits.pass_shapes for spec in engines.values())

    overrides = {"kernels.require": True, "prefill.scheduler.pad_batches": False}
    assert deployment_for(tiny, overrides).engines["prefill"].fast_paths.graphs


@pytest.mark.parametrize(
    ("overrides", "device", "reason"),
    [
        ({}, "cpu", "the device is cpu"),
        ({"kernels.backend": "reference"}, "cuda", "kernels.backend is reference"),
        ({"kernels.graphs": False}, "cuda", "kernels.graphs is false"),
        ({"decode.scheduler.pad_batches": False}, "cuda", "scheduler.pad_batches is false"),
    ],
)
def test_a_fast_path_that_is_off_is_explained_or_refused(tiny, overrides, device, reason):
    deployment = deployment_for(tiny, overrides, device)
    assert not deployment.engines["decode"].fast_paths.graphs
    assert not deployment.engines["decode"].limits.pass_shapes
    assert f"off, since {reason}" in deployment.fast_paths[1]
    with pytest.raises(SetupError, match=f"kernels.require is true.*since {reason}"):
        deployment_for(tiny, overrides | {"kernels.require": True}, device)


@pytest.mark.parametrize("layout", ["paired", "unpaired", "dense"])
def test_the_pools_fill_the_available_memory(tiny, layout):
    unsized = {"kv_cache.max_tokens": None, "speculative.kv_layout": layout}
    available = {"prefill": 70 << 30, "decode": 30 << 20}
    deployment = deployment_for(tiny, unsized, available_bytes=available)
    for role, spec in deployment.engines.items():
        unused_bytes = available[role] - cache_bytes(spec)
        assert 0 <= unused_bytes < 16 * 1024  # less than a page of both groups

    with pytest.raises(SetupError, match=r"decode no GPU memory.*Lower scheduler"):
        deployment_for(tiny, unsized, available_bytes=available | {"decode": 1000})


def test_states_and_kv_share_the_available_memory(hybrid):
    unsized = {"kv_cache.max_tokens": None}
    available = {"prefill": 70 << 30, "decode": 3 << 20}
    engines = deployment_for(hybrid, unsized, available_bytes=available).engines
    for role, spec in engines.items():
        assert 0.95 * available[role] < cache_bytes(spec) <= available[role]
    prefill = engines["prefill"]
    assert prefill.cache.state_pool.num_pages == 4 * prefill.limits.max_running

    too_many = unsized | {"kv_cache.max_states": 10**6}
    with pytest.raises(SetupError, match=r"1000000 recurrent states.*Lower kv_cache\.max_states"):
        deployment_for(hybrid, too_many, available_bytes=available)


def test_max_tokens_overrules_the_available_memory(tiny):
    available = {"prefill": 70 << 30, "decode": 30 << 20}
    deployment = deployment_for(tiny, {"kv_cache.max_tokens": 2048}, available_bytes=available)
    assert deployment.engines["decode"].cache.num_target_tokens == 2048


def test_the_memory_profile_runs_the_largest_step_and_offers_what_is_left(tiny, monkeypatch):
    spec = cpu_decode_spec(tiny, {"scheduler.max_batch_tokens": 700, "scheduler.max_running": 5})
    kernels = ReferenceKernels()
    embed = kernels.embed
    batch_lengths = []

    def recording_embed(token_ids, matrix):
        batch_lengths.append(len(token_ids))
        return embed(token_ids, matrix)

    kernels.embed = recording_embed
    profile = RunnerBuilder(spec, kernels).profile_memory()
    limits = spec.limits
    num_decode_tokens = limits.max_running * (limits.max_draft_tokens + 1)
    assert max(batch_lengths) == limits.max_batch_tokens + num_decode_tokens

    # Of 8000 bytes, 6000 may be used, and 3000 already are.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (5000, 8000))
    assert profile.available_bytes(0.75) == 3000


def test_a_prefill_workers_profile_has_the_logits_of_as_many_prompts_as_can_end(tiny):
    overrides = {"scheduler.max_batch_tokens": 40, "scheduler.max_running": 20}
    spec = deployment_for(tiny, overrides, device="cpu").engines["prefill"]
    kernels = ReferenceKernels()
    logits = kernels.logits = Mock(wraps=kernels.logits)
    RunnerBuilder(spec, kernels).profile_memory()
    assert max(len(call.args[0]) for call in logits.call_args_list) == 20


def test_the_memory_profile_holds_every_prefill_graph(tiny, monkeypatch):
    overrides = {"scheduler.max_batch_tokens": 64, "scheduler.max_running": 2}
    spec = replace(deployment_for(tiny, overrides).engines["prefill"], device="cpu")
    spec = replace(spec, fast_paths=FastPaths(graphs=True))
    capture_graphs = Mock()
    monkeypatch.setattr(ModelRunner, "capture_graphs", capture_graphs)
    RunnerBuilder(spec, ReferenceKernels()).profile_memory()
    _, pass_shapes = capture_graphs.call_args.args
    assert [shape.num_tokens for shape in pass_shapes] == [16, 32, 64]


def test_the_memory_profile_holds_the_constraints_of_every_slot_and_runs_their_ops(tiny):
    spec = cpu_decode_spec(tiny, {"scheduler.max_batch_tokens": 40, "scheduler.max_running": 5})
    kernels = ReferenceKernels()
    states = []
    gather_logprobs = kernels.gather_logprobs = Mock(wraps=kernels.gather_logprobs)
    kernels.apply_constraints = lambda logits, state, *_: states.append(weakref.ref(state.biases))
    builder = RunnerBuilder(spec, kernels)
    profile = builder.profile_memory()
    assert gather_logprobs.call_args.kwargs["max_top"] == MAX_TOP_LOGPROBS

    vocab_size = tiny.target.config.vocab_size
    assert states[0]().shape == (6, vocab_size)
    profile.release()
    assert states[0]() is None


def test_a_hybrid_model_is_profiled_and_warmed_up_on_the_scratch_state(hybrid):
    limits = {"scheduler.max_batch_tokens": 40, "scheduler.max_running": 2}
    spec = cpu_decode_spec(hybrid, limits | {"max_model_len": 32})
    builder = RunnerBuilder(spec, ReferenceKernels())
    builder.profile_memory()
    runner = builder.build(spec)
    warm_up(runner)
    for cache in runner.caches.values():
        assert cache[0].any() and not cache[1:].any()


def test_states_that_do_not_fit_are_refused_by_their_setting(hybrid):
    spec = cpu_decode_spec(hybrid, {})
    pools = (spec.cache.pools[0], replace(spec.cache.state_pool, num_pages=1 << 50))
    spec = replace(spec, cache=replace(spec.cache, pools=pools))
    with pytest.raises(SetupError, match=r"recurrent states.*Lower kv_cache\.max_states"):
        RunnerBuilder(spec, ReferenceKernels()).build(spec)


def run_out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError


def test_running_out_of_memory_for_the_weights_says_what_to_change(tiny):
    kernels = ReferenceKernels()
    kernels.pack = run_out_of_memory
    with pytest.raises(SetupError, match=r"no room for the weights\. Raise tensor_parallel"):
        RunnerBuilder(cpu_decode_spec(tiny, {}), kernels)


def test_running_out_of_memory_for_a_step_says_what_to_lower(tiny):
    spec = cpu_decode_spec(tiny, {})
    kernels = ReferenceKernels()
    builder = RunnerBuilder(spec, kernels)
    kernels.attention = run_out_of_memory
    with pytest.raises(SetupError, match=r"Lower scheduler\.max_batch_tokens"):
        builder.profile_memory()
    with pytest.raises(SetupError, match=r"Lower .*gpu_memory_fraction"):
        warm_up(builder.build(spec))


def test_running_out_of_memory_for_the_pools_says_what_to_lower(tiny, monkeypatch):
    spec = cpu_decode_spec(tiny, {})
    builder = RunnerBuilder(spec, ReferenceKernels())
    monkeypatch.setattr(torch, "zeros", run_out_of_memory)
    with pytest.raises(SetupError, match=r"Lower kv_cache\.max_tokens"):
        builder.build(replace(spec, device="meta"))  # a CPU's pools do not come from torch


def test_every_group_is_staged_where_ucx_lacks_cuda(tiny, monkeypatch, caplog):
    """NIXL is told that the pools are on a GPU, and really finds that it cannot register them."""
    pool_tensors = []
    describe_region = nixl_agent._describe_region

    def describe_pools_as_on_a_gpu(tensor, *args):
        is_pool = any(tensor is pool_tensor for pool_tensor in pool_tensors)
        return replace(describe_region(tensor, *args), gpu=0 if is_pool else None)

    def open_transport(name, caches):
        pool_tensors.extend(caches.tensors.values())
        return nixl_agent.open_transport(name, caches)

    monkeypatch.setattr(nixl_agent, "_describe_region", describe_pools_as_on_a_gpu)
    monkeypatch.setattr(logging.getLogger("splitflash"), "propagate", True)
    rig = Rig(tiny.settings, transport=open_transport)
    assert all(isinstance(worker.transport, StagedTransport) for worker in rig.workers.values())
    assert "staged through" in caplog.text

    aggregated = Rig(tiny.settings | {"prefill.replicas": 0})
    first_prompt = random_prompt(70)
    with_shared_prefix = first_prompt[:40] + random_prompt(9)
    for prompt in (first_prompt, with_shared_prefix):
        result = rig.generate(prompt, 30)
        expected = aggregated.generate(prompt, 30)
        assert result.tokens == expected.tokens
        assert result.trace == expected.trace
        assert result.prefill_stats.draft_bytes
    rig.assert_clean()
