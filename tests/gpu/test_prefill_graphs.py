"""A short step with prefill chunks replays a graph of the target's pass, and changes no bit."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS
from splitflash.engine.plan import PassShape
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.spec import FastPaths, SchedulerLimits
from tests.gpu.test_fast_paths import FOUR_SLOTS, LAYOUTS, OVERLAP, rig_that_never_waits
from tests.support.checkpoints import sliding_copy
from tests.support.fake_accelerator import FakeGraph
from tests.support.families import ALL_FAMILIES
from tests.support.rig import Rig, random_prompt
from tests.support.spies import on_each_plan

# Prompts take two chunks, so that a graph also sees sequences that have a context.
SHORT_STEPS = FOUR_SLOTS | {
    "kernels.max_graph_tokens": 32,
    "scheduler.prefill_chunk": 9,
    "scheduler.pad_batches": True,
}


@pytest.fixture
def replayed(monkeypatch):
    """Give a list to which each replay adds its graph."""
    graphs = []
    replay = FakeGraph.__call__
    monkeypatch.setattr(FakeGraph, "__call__", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


def serve(rig):
    """Hand two prompts off. The decode worker computes a third, beside their decodes."""
    results = [rig.submit(random_prompt(length), max_tokens=16) for length in (12, 17)]
    rig.until(lambda: len(results[0].tokens) > 1)
    results.append(rig.submit(random_prompt(14), max_tokens=4, local=True))
    rig.finish(*results)
    rig.assert_clean()
    return [(result.tokens, result.trace) for result in results]


def assert_graphs_change_no_bit(settings, replayed):
    """Compare with a rig that pads no prompt, and captures nothing."""
    settings = settings | SHORT_STEPS
    rig = rig_that_never_waits(settings)
    plain_rig = Rig(settings, fast=FastPaths())  # at the same pace, it gets the same pages
    plans = []
    for worker in rig.workers.values():
        on_each_plan(worker, plans.append)
    replayed.clear()
    assert serve(rig) == serve(plain_rig)

    assert len(replayed) == len(plans)
    assert any(plan.chunks and plan.decodes for plan in plans)
    for role, worker in rig.workers.items():
        plain_caches = plain_rig.workers[role].engine.runner.caches
        for group, cache in worker.engine.runner.caches.items():
            # Page 0 is the scratch page. Unwritten pages hold NaN, so bits are compared.
            expected = plain_caches[group][1:].view(torch.int32)
            assert torch.equal(cache[1:].view(torch.int32), expected), (role, group)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("dflash", "paired"),
        ("eagle3", "dense"),
        slow("dflash", "unpaired"),
        *(slow(family, "paired") for family in ALL_FAMILIES if family != "dflash"),
    ],
)
def test_they_leave_the_same_tokens_kv_and_draft_kv(settings_for, replayed, family, layout):
    assert_graphs_change_no_bit(settings_for(family) | LAYOUTS[layout], replayed)


def test_they_leave_the_same_recurrent_state(hybrid, replayed):
    assert_graphs_change_no_bit(hybrid.settings, replayed)


@pytest.mark.slow
def test_they_leave_the_same_kv_in_a_window_pool(tiny, tmp_path, replayed):
    target = sliding_copy(tiny.target, tmp_path, window=10, layer_ids=[0, 2])
    assert_graphs_change_no_bit(tiny.settings | {"model": target.model}, replayed)


@pytest.mark.slow
def test_they_serve_overlapped_steps_and_the_logprobs_of_prompts(tiny):
    def answers_of(rig):
        results = [rig.submit(random_prompt(11 + i), 3, prompt_logprobs=2) for i in range(3)]
        rig.finish(*results)
        return [(result.tokens, result.outputs[0].prompt_logprobs) for result in results]

    settings = tiny.settings | SHORT_STEPS
    expected = answers_of(Rig(settings))
    assert answers_of(Rig(settings | OVERLAP, fast=ALL_FAST_PATHS)) == expected
    assert all(logprobs for _, logprobs in expected)


def test_a_step_that_is_too_long_for_every_graph_runs_eagerly(tiny, replayed):
    settings = tiny.settings | {"scheduler.max_running": 1, "kernels.max_graph_tokens": 16}
    rig = Rig(settings, fast=FastPaths(graphs=True))
    for length, num_replays in ((15, 1), (16, 0)):
        replayed.clear()
        prompt = random_prompt(length)
        assert rig.generate(prompt, 1).tokens == tiny.ref(prompt, 1)
        assert len(replayed) == num_replays


def test_every_graph_is_replayed_once_before_serving_and_disturbs_no_request(hybrid, replayed):
    settings = hybrid.settings | {"scheduler.max_running": 2, "kernels.max_graph_tokens": 16}
    rig = Rig(settings, fast=ALL_FAST_PATHS)
    runner = rig.decode.engine.runner
    prompt = random_prompt(20)
    result = rig.submit(prompt, 24)
    rig.until(lambda: len(result.tokens) > 4)

    def state_of_requests():
        slots = runner.slots
        by_slot = (slots.num_computed_tokens, slots.anchors, *slots.block_tables.values())
        pages = (cache[1:].view(torch.int32) for cache in runner.caches.values())
        return [tensor.clone() for tensor in (*pages, *(rows[:-1] for rows in by_slot))]

    before = state_of_requests()
    replayed.clear()
    runner.capture_graphs(graph_shapes(runner.spec), runner.spec.limits.pass_shapes)
    graphs = [*runner.graphs._replays.values(), *runner.prefill_graphs._replays.values()]
    assert replayed == graphs
    assert all(map(torch.equal, state_of_requests(), before))
    assert runner.slots.num_computed_tokens[runner.slots.padding_slot] == 0
    assert rig.finish(result)[0].tokens == hybrid.ref(prompt, 24)


LIMITS = SchedulerLimits(
    max_batch_tokens=8192,
    prefill_chunk=8192,
    max_running=256,
    max_model_len=4096,
    max_padded_tokens=512,
)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=63))
def test_padding_fills_a_shape_exactly_and_has_no_empty_sequence(query_lens):
    shape = LIMITS.pass_shape(sum(query_lens), len(query_lens))
    lens = query_lens + shape.padding_lens(query_lens)
    assert PassShape(sum(lens), len(lens)) == shape
    assert min(lens) >= 1


@pytest.mark.parametrize("limit", ["max_padded_tokens", "max_batch_tokens", "max_model_len"])
def test_no_shape_exceeds_a_limit(limit):
    assert replace(LIMITS, **{limit: 200}).pass_shapes[-1].num_tokens == 192
    assert replace(LIMITS, **{limit: 15}).pass_shapes == []
