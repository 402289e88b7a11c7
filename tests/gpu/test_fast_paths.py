"""Graphs, the side stream and the folded commit change no bit, for any family or layout."""

from dataclasses import replace

import pytest
import torch

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.bench.gpu.replayer import Replayer, never_waiting
from splitflash.bench.gpu.stand import ALL_FAST
from splitflash.config.load import load_config
from splitflash.engine.plan import DraftLength
from splitflash.engine.request import Request
from splitflash.engine.runner.graphs import GraphShape, graph_shapes
from splitflash.engine.runner.loader import load_models
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.scheduler import Scheduler
from splitflash.engine.spec import FastPaths
from splitflash.kernels.select import select_kernels
from splitflash.messages import Constraints, Job, SamplingOptions
from splitflash.models.tensor_parallel import TensorParallelGroup
from tests.support.families import ALL_FAMILIES
from tests.support.rig import Rig, random_prompt

SAMPLINGS = [
    SamplingOptions(),
    SamplingOptions(0.5, seed=1),
    SamplingOptions(0.4, top_k=9, top_p=0.9, min_p=0.01, seed=2, coupled=True),
]
LAYOUTS = {
    "paired": {},
    "unpaired": {"speculative.kv_layout": "unpaired", "speculative.window": 9},
    "dense": {"speculative.kv_layout": "dense", "speculative.window": 9},
}


def serve(rig, **fields):
    """Requests join and leave, so that one graph serves many batches."""
    results = []
    for index in range(5):
        options = {"sampling": SAMPLINGS[index % 3], "local": index == 3} | fields
        results.append(rig.submit(random_prompt(12 + index), 16 + 2 * index, **options))
        for _ in range(index):
            rig.tick()
    rig.finish(*results)
    rig.assert_clean()
    return [(r.tokens, r.trace, [output.logprobs for output in r.outputs]) for r in results]


def forbid_waits(rig):
    for runner in (worker.engine.runner for worker in rig.workers.values()):
        runner.run = never_waiting()(runner.run)


@pytest.mark.parametrize(
    ("family", "layout"),
    [*((family, "paired") for family in ALL_FAMILIES), ("dflash", "unpaired"), ("eagle3", "dense")],
)
def test_all_at_once_with_overlap_and_no_wait(settings_for, family, layout):
    settings = settings_for(family) | LAYOUTS[layout] | {"scheduler.max_running": 4}
    rig = Rig(settings | {"scheduler.overlap": True}, fast=ALL_FAST)
    forbid_waits(rig)
    expected = serve(Rig(settings))
    assert serve(rig) == expected
    assert {1, 2, 3} <= {count for _, trace, _ in expected for count in trace}
    assert rig.decode.status().eager_steps <= 1  # the one with the local prompt


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", ["graphs", "side_store", "folded_commit"])
def test_each_alone_leaves_the_same_kv_and_slots(tiny, path, layout):
    settings = tiny.settings | LAYOUTS[layout] | {"scheduler.pad_batches": True}
    settings |= {"scheduler.max_running": 4}
    rigs = [Rig(settings, fast=fast) for fast in (FastPaths(**{path: True}), FastPaths())]
    assert serve(rigs[0]) == serve(rigs[1])
    ours, plain = (rig.decode.engine.runner for rig in rigs)
    for group, cache in ours.caches.items():
        assert torch.equal(cache[1:].view(torch.int32), plain.caches[group][1:].view(torch.int32))
    assert torch.equal(ours.slots.num_computed_tokens, plain.slots.num_computed_tokens)


def test_a_slots_next_request_samples_in_its_own_way(tiny):
    settings = tiny.settings | {"scheduler.max_running": 1}
    ours, plain = (
        [rig.generate(random_prompt(12), 12, sampling=sampling).tokens for sampling in SAMPLINGS]
        for rig in (Rig(settings, fast=ALL_FAST), Rig(settings))
    )
    assert ours == plain
    assert plain[0] != plain[1] != plain[2]


@pytest.mark.parametrize(
    "fields", [{"logprobs": 2}, {"constraints": Constraints(frequency_penalty=0.5)}]
)
def test_steps_that_need_the_host_run_eagerly_and_are_counted(tiny, fields):
    settings = tiny.settings | {"scheduler.overlap": True, "scheduler.max_running": 4}
    rig = Rig(settings, fast=ALL_FAST)
    assert serve(rig, **fields) == serve(Rig(settings), **fields)
    assert rig.decode.status().eager_steps > 10


def test_an_adaptive_engine_has_a_graph_for_every_width_and_bucket(tiny, settings_for):
    small_steps = {"scheduler.max_running": 13, "scheduler.max_batch_tokens": 20}
    rig = Rig(settings_for("eagle3") | {"speculative.adaptive": True} | small_steps, fast=ALL_FAST)
    forbid_waits(rig)
    shapes = graph_shapes(rig.decode.engine.runner.spec)
    assert [blocks for blocks, width in shapes if width == 0] == [13, 12, 8, 4, 2, 1]
    assert [blocks for blocks, width in shapes if width == 3] == [8, 4, 2, 1]
    results = rig.finish(*(rig.submit(random_prompt(3, seed), 12 + seed) for seed in range(14)))
    assert [r.tokens for r in results] == [
        tiny.ref(r.job.prompt_token_ids, len(r.tokens)) for r in results
    ]
    assert len({output.num_draft_tokens for r in results for output in r.outputs}) > 2
    assert rig.decode.status().eager_steps == 0


class Echo:
    """A group whose other ranks are all like this one. Its answers are wrong, and on the device."""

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
def test_a_rank_of_several_can_be_captured(settings_for, family):
    own = {"decode.tensor_parallel": 2, "speculative.adaptive": False}
    config = load_config(flags=settings_for(family) | own)
    spec = replace(resolve(config, find_models(config)).engines["decode"], fast_paths=ALL_FAST)
    kernels = select_kernels("auto", "cpu", torch.float32, 1)
    networks = load_models(spec, kernels, tp_group=TensorParallelGroup(1, 2, Echo()))
    runner = ModelRunner(spec, kernels, networks, Replayer())
    runner.capture_graphs([GraphShape(1, 3)])
    scheduler = Scheduler(spec.limits, spec.cache)
    scheduler.add_request(request := Request(Job("", random_prompt(9), 8)))
    while step := scheduler.plan(lambda _: DraftLength(3)):
        scheduler.commit(step, never_waiting()(runner.run)(step.plan)())
    assert request.num_output_tokens == 8
    assert runner.num_eager_steps == 0
