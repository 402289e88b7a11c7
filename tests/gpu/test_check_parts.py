"""Each part of `make gpu-check` finds a planted fault. `test_checks` has `kernels` and `steps`."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from splitflash.bench.gpu import failover, speed, timing
from splitflash.bench.gpu.check_setup import CheckError
from splitflash.bench.gpu.checks import checks_by_name
from splitflash.bench.gpu.random_drafters import DRAFTERS
from splitflash.bench.gpu.results import Figure
from splitflash.bench.gpu.sizes import StepSizes
from splitflash.engine.runner.graphs import PrefillGraphs
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.kernels.quantized import Quantized
from splitflash.kernels.reference import ReferenceKernels
from tests.gpu import faults
from tests.gpu.faults import GraphsKeepStaleInputs, failing_checks, native_setup, with_wrapped_op
from tests.gpu.rehearse import TINY_FAMILIES, TINY_MODEL
from tests.support.families import ALL_FAMILIES


@pytest.fixture
def setup():
    return native_setup()


def run_check(part, name, setup):
    return checks_by_name(part, setup)[name]()


def a_fifth_too_large(op, *args, **kwargs):
    return op(*args, **kwargs) * 1.2


def columns_shifted(logits, x, matrix):
    return logits(x, matrix).roll(1, dims=1)


@pytest.mark.parametrize(
    ("op_name", "fault", "message"),
    [("attention", a_fifth_too_large, "KV is off"), ("logits", columns_shifted, "below the best")],
)
def test_smoke_finds_a_fault_that_every_engine_of_ours_would_share(setup, op_name, fault, message):
    run_check("smoke", "serves at all", setup)
    with pytest.raises(CheckError, match=message):
        run_check("smoke", "serves at all", with_wrapped_op(setup, op_name, fault))


# The `targets` and `drafters` parts.


@pytest.mark.parametrize("family", TINY_FAMILIES)
def test_the_check_of_a_target_passes_and_finds_stale_inputs(setup, family):
    run_check("targets", f"{family} against plain", setup)
    with pytest.raises(CheckError):
        stale = replace(setup, open_device=GraphsKeepStaleInputs)
        run_check("targets", f"{family} against plain", stale)


def test_every_family_of_drafters_is_checked():
    assert list(DRAFTERS) == ALL_FAMILIES


@pytest.mark.parametrize("name", [*DRAFTERS, "no drafter"])
def test_the_check_of_a_drafter_passes_and_finds_stale_inputs(setup, name):
    run_check("drafters", name, setup)
    with pytest.raises(CheckError):
        run_check("drafters", name, replace(setup, open_device=GraphsKeepStaleInputs))


# The `loads` and `quantized` parts.


def long_contexts_lose_their_start(attention, queries, cache, layer, metadata, options):
    first_visible = metadata.first_visible + 32 * (metadata.seq_lens > 128)
    return attention(queries, cache, layer, replace(metadata, first_visible=first_visible), options)


def test_a_lost_split_fails_only_the_uneven_batches(setup):
    setup = with_wrapped_op(setup, "attention", long_contexts_lose_their_start)
    assert failing_checks("loads", setup) == {"uneven attention", "uneven lengths"}


def test_prompts_that_get_each_others_logits_fail(setup):
    def rows_reversed(logits, x, matrix):
        return logits(x, matrix).flip(0)

    with pytest.raises(CheckError, match="a logprob of request"):
        faulty = with_wrapped_op(setup, "logits", rows_reversed)
        run_check("loads", "prompts that end together", faulty)


def test_a_prefill_graph_that_keeps_its_tokens_fails(setup, monkeypatch):
    replay = PrefillGraphs.replay

    def with_the_tokens_of_its_capture(graphs, token_ids, *args):
        return replay(graphs, torch.zeros_like(token_ids), *args)

    monkeypatch.setattr(PrefillGraphs, "replay", with_the_tokens_of_its_capture)
    with pytest.raises(CheckError, match=r"request \d got|KV of the requests differs"):
        run_check("loads", "short prompts", setup)


def test_lost_constraints_fail_only_the_batches_that_have_some(setup):
    setup = with_wrapped_op(setup, "apply_constraints", lambda *_: None)
    assert failing_checks("loads", setup) == {"penalized batch", "grammar"}


def test_constraints_that_take_their_batch_off_graphs_fail(setup, monkeypatch):
    launch = ModelRunner._launch

    def launch_eagerly(runner, plan):
        graphs, runner.graphs = runner.graphs, None
        runner.num_eager_steps += bool(plan.decodes)
        output = launch(runner, plan)
        runner.graphs = graphs
        return output

    monkeypatch.setattr(ModelRunner, "_launch", launch_eagerly)
    with pytest.raises(CheckError, match="ran eagerly"):
        run_check("loads", "penalized batch", setup)


def test_wrong_block_scales_fail_only_the_dense_models_that_have_some(setup):
    def with_larger_scales(pack, weight, *args, **kwargs):
        if isinstance(weight, Quantized) and weight.scales is not None:
            weight = replace(weight, scales=weight.scales * 1.2)
        return pack(weight, *args, **kwargs)

    setup = with_wrapped_op(setup, "pack", with_larger_scales)
    # The model with experts has such weights in its attention.
    expected = {"products by batch size", "FP8 by block", "weight-only FP8", "experts in FP8"}
    expected |= {"INT4 with zero points", "experts in INT4"}
    assert failing_checks("quantized", setup) == expected


def test_inputs_that_are_not_rounded_to_fp8_fail(setup):
    kernels = ReferenceKernels(fp8_activations=True)
    setup = replace(setup, kernels=kernels)
    run_check("quantized", "products by batch size", setup)
    weight_only = ReferenceKernels().linear
    faulty = with_wrapped_op(setup, "linear", lambda _, *args: weight_only(*args))
    with pytest.raises(CheckError, match="result 0 is off"):
        run_check("quantized", "products by batch size", faulty)


def test_wrong_experts_fail_only_the_models_that_have_some(setup):
    setup = with_wrapped_op(setup, "experts", a_fifth_too_large)
    expected = {"experts in FP8", "experts in INT4", "experts with a float32 router"}
    assert failing_checks("quantized", setup) == expected


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_comparisons_pass_in_bfloat16_with_the_lengths_and_batches_that_a_gpu_gets():
    """A rehearsal is too short and too exact to show that these sizes and tolerances suit."""
    setup = native_setup(torch.bfloat16)
    shape = replace(TINY_MODEL, draft_block_size=16, hidden_size=256, head_dim=64)
    sizes = StepSizes(
        warms_up=False, served_max_running=2, served_num_requests=2, long_prompt_len=2000
    )
    hybrid_shape = replace(setup.hybrid_shape, draft_block_size=16)
    setup = replace(setup, shape=shape, hybrid_shape=hybrid_shape, step_sizes=sizes)
    for part in ("smoke", "steps", "loads", "quantized", "drafters", "targets"):
        for check in checks_by_name(part, setup).values():
            check()

    # These tolerances are wide, but a branch that adds nothing must not pass for rounding.
    for op_name, part, name in (
        ("attention", "smoke", "serves at all"),
        ("experts", "quantized", "experts in FP8"),
    ):
        faulty = with_wrapped_op(setup, op_name, lambda op, *args: op(*args) * 0)
        with pytest.raises(CheckError, match="KV is off"):
            run_check(part, name, faulty)


# The `speed` part. Its clock advances by a tick for each reading, and by what ops are charged.


@pytest.mark.parametrize(
    ("name", "slow_op_name"),
    [
        ("step times", "logits"),
        ("attention times", "attention"),
        ("penalized step times", "apply_constraints"),
        ("prefill times", "linear"),
    ],
)
def test_a_slow_op_is_marked_as_a_miss(setup, name, slow_op_name, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def read_clock():
        clock.now += 1e-6
        return clock.now

    def charge_a_second(op, *args, **kwargs):
        clock.now += 1
        return op(*args, **kwargs)

    def charge_unless_fp8(linear, x, matrix, *args, **kwargs):
        clock.now += 0 if matrix.quantized else 1e-3
        return linear(x, matrix, *args, **kwargs)

    def misses(setup):
        figures = [each for each in run_check("speed", name, setup) if isinstance(each, Figure)]
        return {figure.misses_target for figure in figures if figure.has_target}

    for module in (speed, timing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=read_clock))
    sizes = replace(setup.speed_sizes, num_bandwidth_values=16, num_steps=4)
    setup = replace(setup, speed_sizes=sizes)
    if name == "prefill times":
        setup = replace(setup, kernels=ReferenceKernels(fp8_activations=True))
        setup = with_wrapped_op(setup, "linear", charge_unless_fp8)
    assert misses(setup) == {False}
    assert misses(with_wrapped_op(setup, slow_op_name, charge_a_second)) == {True}


# These parts start processes.


@pytest.mark.slow
def test_the_transport_finds_wrong_pages(setup):
    with pytest.raises(CheckError, match="the wrong bytes"):
        faulty = replace(setup, open_setups=faults.setups_that_read_the_wrong_pages)
        run_check("transport", "hand-off rate", faulty)


@pytest.mark.slow
@pytest.mark.parametrize("transports", ["tcp", "all"])
def test_the_transport_says_whether_it_took_tcp(setup, transports, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transports)
    setup = replace(setup, open_setups=faults.sound_setups)
    figure = run_check("transport", "hand-off rate", setup)
    assert ("over TCP" in figure.detail) == (transports == "tcp")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("open_setups", "expected"),
    [
        (faults.setups_that_gather_in_reverse, {"collectives", "sharded steps"}),
        (faults.setups_that_lose_the_sums_of_layers, {"sharded steps"}),
    ],
)
def test_the_ranks_find_a_wrong_collective(setup, open_setups, expected):
    assert failing_checks("ranks", replace(setup, open_setups=open_setups)) == expected


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_failover_finds_a_replacement_that_cannot_start(setup, monkeypatch):
    folders = []
    save_models = failover.save_models

    def note_the_folder(setup, folder):
        folders.append(folder)
        return save_models(setup, folder)

    def kill_and_lose_the_weights(pid, signal_number):
        shutil.rmtree(folders[0] / "target")
        os.kill(pid, signal_number)

    monkeypatch.setattr(failover, "save_models", note_the_folder)
    monkeypatch.setattr(failover, "os", SimpleNamespace(kill=kill_and_lose_the_weights))
    setup = replace(setup, speed_sizes=replace(setup.speed_sizes, replacement_timeout_s=30))
    with pytest.raises(CheckError, match="the prefill worker was not replaced"):
        list(run_check("failover", "killed prefill worker", setup))
