"""Every kernel variant that an engine can launch compiles, and is launched before it serves."""

import itertools
import os
import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from splitflash.bench.gpu.ops import KINDS, random_weight
from splitflash.bench.gpu.random_model import RandomWeights
from splitflash.bench.gpu.stand import QWEN3_8B, Stand, shape_of
from splitflash.engine.plan import DraftLength
from splitflash.engine.request import Request
from splitflash.engine.runner.loader import load_models
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.runner.warmup import warm_up
from splitflash.engine.scheduler import Scheduler
from splitflash.engine.spec import FastPaths
from splitflash.kernels.base import MoEGate
from splitflash.kernels.triton import TritonKernels
from splitflash.messages import Job, SamplingOptions
from tests.gpu.compiler import GPUS, Compiler, EmptyDevice

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="it does not compile"),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]

SHAPES = {
    "Qwen3-8B": replace(QWEN3_8B, num_layers=2, num_draft_layers=2),
    "SmolLM2": shape_of(49_152, 576, 1536, 9, 3, 64, 2, 2, 8),
    "wide heads": shape_of(50_257, 2560, 7000, 4, 4, 256, 2, 1, 5),
    "odd heads": shape_of(1000, 480, 1000, 6, 1, 80, 2, 1, 3),
}
QUICK = [(90, "bfloat16", "Qwen3-8B")]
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
    rng, scheduler = random.Random(0), Scheduler(runner.spec.limits, runner.spec.cache)
    for number in range(steps):
        for _ in range(rng.choice([0, 0, 1, 9])):
            prompt = [1] * rng.choice([1, 3, 16, 17, 100, 900])
            sampling = SamplingOptions(rng.choice([0, 0.7]), top_k=rng.choice([0, 20]))
            scheduler.add_request(Request(Job(str(number), prompt, rng.randint(1, 30), sampling)))
        if step := scheduler.plan(
            lambda _: DraftLength(rng.randint(0, runner.spec.limits.max_draft_tokens))
        ):
            scheduler.commit(step, runner.run(step.plan)())


@pytest.mark.parametrize(("architecture", "dtype", "shape"), CASES)
def test_every_variant_compiles(architecture, dtype, shape, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    gpu = GPUS[architecture]
    stand = Stand(TritonKernels(gpu), EmptyDevice, "meta", getattr(torch, dtype), SHAPES[shape])
    spec = stand.spec(tokens=1 << 17, length=4096, running=24, batch_tokens=2048)
    networks = load_models(spec, stand.kernels, RandomWeights)
    with Compiler(architecture) as compiler:
        for fast in (spec.fast_paths, FastPaths()):
            own = replace(spec, fast_paths=fast, adaptive=True)
            runner = ModelRunner(own, stand.kernels, networks, EmptyDevice())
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


def expert_cases():
    for architecture, dtype in itertools.product(GPUS, ("bfloat16", "float16", "float32")):
        quick = (architecture, dtype, "Qwen3-8B") in QUICK
        yield pytest.param(architecture, dtype, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("architecture", "dtype"), list(expert_cases()))
def test_experts_and_quantized_products_compile(architecture, dtype, tmp_path, monkeypatch):
    """At the shapes of GLM-4.5 on four ranks, in every format, and for both sizes of tile."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    gpu, hidden, inner = GPUS[architecture], 5120, 1536
    ops = TritonKernels(gpu)
    stand = Stand(ops, EmptyDevice, "meta", getattr(torch, dtype), QWEN3_8B)
    bias = torch.empty(160, device="meta")
    with Compiler(architecture) as compiler:
        for kind, tokens in itertools.product(KINDS, (1, 2048)):
            shapes = (2 * inner, hidden), (hidden, inner)
            gate_up, down = ([random_weight(stand, *shape, kind)] * 40 for shape in shapes)
            x, logits = stand.random(tokens, hidden), torch.empty(tokens, 160, device="meta")
            ops.route(logits, MoEGate(8, False))
            routing = ops.route(logits, MoEGate(8, True, 2.5, bias))
            ops.experts(
                x, routing, ops.pack_experts(gate_up, gated=True), ops.pack_experts(down), 40
            )
            ops.linear(x, ops.pack(gate_up[0]))
    assert sum(kernel.name == "product" for kernel in compiler.variants) == 2 * (4 + 4 + 3)
    for kernel in compiler.variants:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= gpu.shared_bytes
        if kernel.name == "product":
            assert ("mma" in kernel.asm["ptx"]) == (dtype != "float32")
