"""Graphs, the side stream and the folded commit change no bit, for any family or layout."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS
from splitflash.config.load import load_config
from splitflash.engine.plan import DraftLength
from splitflash.engine.request import Request
from splitflash.engine.runner.graphs import GraphShape, graph_shapes
from splitflash.engine.scheduler import Scheduler
from splitflash.engine.spec import FastPaths
from splitflash.kernels.select import select_kernels
from splitflash.messages import Constraints, Job, SamplingOptions
from splitflash.models.tensor_parallel import TensorParallelGroup
from tests.support.checkpoints import sliding_copy
from tests.support.fake_accelerator import FakeAccelerator, forbid_host_waits
from tests.support.families import ALL_FAMILIES
from tests.support.rig import Rig, random_prompt

SAMPLINGS = [
    SamplingOptions(),
    SamplingOptions(temperature=0.5, seed=1),
    SamplingOptions(temperature=0.4, top_k=9, top_p=0.9, min_p=0.01, seed=2, coupled=True),
]
LAYOUTS = {
    "paired": {},
    "unpaired": {"speculative.kv_layout": "unpaired", "speculative.window": 9},
    "dense": {"speculative.kv_layout": "dense", "speculative.window": 9},
}
FOUR_SLOTS = {"scheduler.max_running": 4}
OVERLAP = {"scheduler.overlap": True}


class Answer(NamedTuple):
    token_ids: list[int]
    tokens_per_step: list[int]
    logprobs: list


def serve(rig, **job_fields):
    """Serve five requests that join and leave at different times, so a graph sees many batches."""
    results = []
    for index in range(5):
        result = rig.submit(
            random_prompt(12 + index),
            max_tokens=16 + 2 * index,
            sampling=SAMPLINGS[index % len(SAMPLINGS)],
            local=index == 3,
            **job_fields,
        )
        results.append(result)
        for _ in range(index):
            rig.tick()
    rig.finish(*results)
    rig.assert_clean()
    return [
        Answer(result.tokens, result.trace, [output.logprobs for output in result.outputs])
        for result in results
    ]


def rig_that_never_waits(settings):
    """Return a rig with every fast path, which raises if the host waits inside a step."""
    rig = Rig(settings, fast=ALL_FAST_PATHS)
    for worker in rig.workers.values():
        runner = worker.engine.runner
        runner.run = forbid_host_waits()(runner.run)
    return rig


def assert_serves_like_a_plain_rig(rig, plain_settings):
    expected = serve(Rig(plain_settings))
    assert serve(rig) == expected
    assert {1, 2, 3} <= {count for answer in expected for count in answer.tokens_per_step}
    assert rig.decode.status().eager_steps <= 1  # the one with the local prompt


@pytest.mark.parametrize(
    ("family", "layout"),
    [*((family, "paired") for family in ALL_FAMILIES), ("dflash", "unpaired"), ("eagle3", "dense")],
)
def test_all_fast_paths_and_overlap_change_no_bit_and_never_wait(settings_for, family, layout):
    settings = settings_for(family) | LAYOUTS[layout] | FOUR_SLOTS
    assert_serves_like_a_plain_rig(rig_that_never_waits(settings | OVERLAP), settings)


@pytest.mark.parametrize("sliding_layer_ids", [[0, 2], [0, 1, 2]], ids=["some", "all"])
def test_they_change_no_bit_while_a_window_pool_reuses_pages(tiny, tmp_path, sliding_layer_ids):
    target = sliding_copy(tiny.target, tmp_path, window=10, layer_ids=sliding_layer_ids)
    settings = tiny.settings | {"model": target.model} | FOUR_SLOTS
    rig = rig_that_never_waits(settings | OVERLAP)
    assert_serves_like_a_plain_rig(rig, settings)
    assert 10 in [pool.window for pool in rig.decode.engine.runner.spec.cache.pools]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fast_path", ["graphs", "side_store", "folded_commit"])
def test_each_fast_path_alone_leaves_the_same_kv_and_slots(tiny, fast_path, layout):
    settings = tiny.settings | LAYOUTS[layout] | FOUR_SLOTS | {"scheduler.pad_batches": True}
    fast_rig = Rig(settings, fast=FastPaths(**{fast_path: True}))
    plain_rig = Rig(settings, fast=FastPaths())
    assert serve(fast_rig) == serve(plain_rig)

    fast = fast_rig.decode.engine.runner
    plain = plain_rig.decode.engine.runner
    for group, cache in fast.caches.items():
        # Page 0 is the scratch page. Unwritten pages hold NaN, so bits are compared.
        assert torch.equal(cache[1:].view(torch.int32), plain.caches[group][1:].view(torch.int32))
    assert torch.equal(fast.slots.num_computed_tokens, plain.slots.num_computed_tokens)


def test_the_next_request_in_a_slot_gets_its_own_sampling_options(tiny):
    def answers_of(rig):
        return [rig.generate(random_prompt(12), 12, sampling=own).tokens for own in SAMPLINGS]

    settings = tiny.settings | {"scheduler.max_running": 1}
    expected = answers_of(Rig(settings))
    assert answers_of(Rig(settings, fast=ALL_FAST_PATHS)) == expected
    assert expected[0] != expected[1] != expected[2]


@pytest.mark.parametrize(
    "job_fields",
    [{"logprobs": 2}, {"constraints": Constraints(frequency_penalty=0.5)}],
    ids=["logprobs", "penalty"],
)
def test_constraints_and_logprobs_change_no_bit_and_never_wait(tiny, job_fields):
    settings = tiny.settings | FOUR_SLOTS | OVERLAP
    rig = rig_that_never_waits(settings)
    assert serve(rig, **job_fields) == serve(Rig(settings), **job_fields)
    assert rig.decode.status().eager_steps <= 1  # the one with the local prompt


def test_an_adaptive_engine_has_a_graph_for_every_draft_length_and_batch_size(tiny, settings_for):
    overrides = {
        "speculative.adaptive": True,
        "speculative.lookup": False,
        "scheduler.max_running": 13,
        "scheduler.max_batch_tokens": 20,
    }
    rig = rig_that_never_waits(settings_for("eagle3") | overrides)
    shapes = graph_shapes(rig.decode.engine.runner.spec)

    def batch_sizes_for(num_draft_tokens):
        return [shape.batch_size for shape in shapes if shape.num_draft_tokens == num_draft_tokens]

    assert batch_sizes_for(0) == [13, 12, 8, 4, 2, 1]
    assert batch_sizes_for(3) == [8, 4, 2, 1]  # 20 tokens are 5 decodes, which are padded to 8

    results = [rig.submit(random_prompt(3, seed), max_tokens=12 + seed) for seed in range(14)]
    rig.finish(*results)
    for result in results:
        assert result.tokens == tiny.ref(result.job.prompt_token_ids, len(result.tokens))
    draft_lengths = {output.num_draft_tokens for result in results for output in result.outputs}
    assert len(draft_lengths) > 2
    assert rig.decode.status().eager_steps == 0


class MirroredProcessGroup:
    """Poses as two ranks that hold the same values. Its results are wrong, but need no host."""

    def allreduce(self, tensors):
        tensors[0].mul_(2)
        return self

    def allgather(self, outputs, tensors):
        for part in outputs[0]:
            part.copy_(tensors[0])
        return self

    def wait(self):
        pass


@pytest.mark.parametrize("family", ["dflash", "eagle3", "mtp"])
def test_the_step_of_a_tensor_parallel_rank_can_be_captured(settings_for, family):
    overrides = {"decode.tensor_parallel": 2, "speculative.adaptive": False}
    config = load_config(flags=settings_for(family) | overrides)
    deployment = resolve(config, find_models(config))
    spec = replace(deployment.engines["decode"], fast_paths=ALL_FAST_PATHS)
    builder = RunnerBuilder(
        spec,
        select_kernels("auto", "cpu", torch.float32, threads=1),
        tp_group=TensorParallelGroup(1, 2, MirroredProcessGroup()),
        device=FakeAccelerator(),
    )
    runner = builder.build(spec, warm=False)
    runner.capture_graphs([GraphShape(batch_size=1, num_draft_tokens=3)])

    scheduler = Scheduler(spec.limits, spec.cache)
    request = Request(Job("only", random_prompt(9), max_tokens=8))
    scheduler.add_request(request)
    while step := scheduler.plan(lambda _: DraftLength(3)):
        with forbid_host_waits():
            get_output = runner.run(step.plan)
        scheduler.commit(step, get_output())
    assert request.num_output_tokens == 8
    assert runner.num_eager_steps == 0
