"""Every kernel variant that an engine can launch compiles, and is launched before it serves."""

import os
import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from splitflash.bench.gpu.stand import QWEN3_8B, Shape, Stand
from splitflash.engine.networks import load_networks
from splitflash.engine.plan import Width
from splitflash.engine.request import Request
from splitflash.engine.runner import Runner
from splitflash.engine.scheduler import Scheduler
from splitflash.engine.spec import FastPaths
from splitflash.engine.warmup import warm_up
from splitflash.kernels.triton import TritonKernels
from splitflash.messages import Job, Sampling
from tests.gpu.compiler import GPUS, Compiler, EmptyDevice, EmptyWeights

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="it does not compile"),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]

SHAPES = {
    "Qwen3-8B": replace(QWEN3_8B, layers=2, draft_layers=2),
    "SmolLM2": Shape(49_152, 576, 1536, 9, 3, 64, 2, 2, 8),
    "wide heads": Shape(50_257, 2560, 7000, 4, 4, 256, 2, 1, 5),
    "odd heads": Shape(1000, 480, 1000, 6, 1, 80, 2, 1, 3),
}
QUICK = [(architecture, "bfloat16", "Qwen3-8B") for architecture in (80, 90, 100)]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in (
        (architecture, dtype, shape)
        for architecture in GPUS
        for dtype, shapes in (("bfloat16", SHAPES), ("float16", ["Qwen3-8B"]), ("float32", SHAPES))
        for shape in shapes
    )
]


def traffic(runner, steps):
    rng, scheduler = random.Random(0), Scheduler(runner.spec.limits)
    for number in range(steps):
        for _ in range(rng.choice([0, 0, 1, 9])):
            prompt = [1] * rng.choice([1, 3, 16, 17, 100, 900])
            sampling = Sampling(rng.choice([0, 0.7]), top_k=rng.choice([0, 20]))
            scheduler.add(Request(Job(str(number), prompt, rng.randint(1, 30), sampling)))
        if step := scheduler.plan(lambda _: Width(rng.randint(0, runner.spec.limits.max_drafts))):
            scheduler.commit(step, runner.run(step.plan)())


@pytest.mark.parametrize(("architecture", "dtype", "shape"), CASES)
def test_every_variant_compiles(architecture, dtype, shape, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    gpu = GPUS[architecture]
    stand = Stand(TritonKernels(gpu), EmptyDevice, "meta", getattr(torch, dtype), SHAPES[shape])
    spec = stand.spec(tokens=1 << 17, length=4096, running=24, batch_tokens=2048)
    networks = load_networks(spec, stand.kernels, EmptyWeights)
    with Compiler(architecture) as compiler:
        for fast in (spec.fast, FastPaths()):
            own = replace(spec, fast=fast, adaptive=True)
            runner = Runner(own, stand.kernels, None, networks, EmptyDevice())
            warm_up(runner)
            warmed = set(compiler.variants)
            traffic(runner, 25)
            assert not [kernel.name for kernel in compiler.variants - warmed]

    print(sorted((kernel.name, kernel.metadata.shared) for kernel in compiler.variants))
    assert len({kernel.name for kernel in compiler.variants}) == 12
    for kernel in compiler.variants:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= gpu.shared_bytes
        if kernel.name == "paged_attention":
            assert ("mma" in kernel.asm["ptx"]) == (dtype != "float32")
