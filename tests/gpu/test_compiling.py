"""Every kernel variant that an engine can launch compiles, and is launched before it serves."""

import importlib
import itertools
import os
import pkgutil
import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from triton import JITFunction

from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS, CheckSetup
from splitflash.bench.gpu.delta_net_ops import Query, RandomDeltaNet
from splitflash.bench.gpu.ops import KINDS, random_weight
from splitflash.bench.gpu.random_model import ModelShape
from splitflash.bench.gpu.sizes import QWEN3_5_27B, QWEN3_8B
from splitflash.engine.plan import DraftLength
from splitflash.engine.request import Request
from splitflash.engine.scheduler import Scheduler
from splitflash.engine.spec import FastPaths
from splitflash.kernels import triton as triton_package
from splitflash.kernels.interface import Activation, MoEGate
from splitflash.kernels.triton import TritonKernels
from splitflash.messages import Job, SamplingOptions
from tests.gpu.compiler import GPUS, CompileOnLaunch, MetaDevice

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="it does not compile"),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]

SHAPES = {
    "Qwen3-8B": replace(QWEN3_8B, num_layers=2, num_draft_layers=2),
    "SmolLM2": ModelShape(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_heads=9,
        num_kv_heads=3,
        head_dim=64,
        num_layers=2,
        num_draft_layers=2,
        draft_block_size=8,
    ),
    "wide heads": ModelShape(
        vocab_size=50_257,
        hidden_size=2560,
        intermediate_size=7000,
        num_heads=4,
        num_kv_heads=4,
        head_dim=256,
        num_layers=2,
        num_draft_layers=1,
        draft_block_size=5,
    ),
    "odd heads": ModelShape(
        vocab_size=1000,
        hidden_size=480,
        intermediate_size=1000,
        num_heads=6,
        num_kv_heads=1,
        head_dim=80,
        num_layers=2,
        num_draft_layers=1,
        draft_block_size=3,
    ),
}
SHAPES_BY_DTYPE = {"bfloat16": list(SHAPES), "float16": ["Qwen3-8B"], "float32": list(SHAPES)}
# Each of these has one gated delta net, and one layer of gated attention.
HYBRID_SHAPES = {
    name: replace(
        QWEN3_5_27B,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        num_layers=2,
        num_draft_layers=1,
        delta_net=replace(QWEN3_5_27B.delta_net, num_value_heads=num_value_heads),
    )
    for name, num_heads, num_kv_heads, num_value_heads in (
        ("Qwen3.5-27B", 24, 4, 48),
        ("Qwen3.5-35B-A3B", 16, 2, 32),
        ("Qwen3.5-397B-A17B", 32, 2, 64),
    )
}
HYBRID_SHAPES_BY_DTYPE = {
    "bfloat16": list(HYBRID_SHAPES),
    "float16": ["Qwen3.5-27B"],
    "float32": ["Qwen3.5-27B"],
}
# A dense model without quantization launches no kernel of these modules.
EXPERT_MODULES = {"experts", "products"}
DELTA_NET_KERNELS = {"causal_convolution", "delta_rule_recurrence", "gated_rms_norm"}
HYBRID_KERNELS = {*DELTA_NET_KERNELS, "multiply_by_sigmoid"}


def cases(shapes_by_dtype):
    """Combine these with every GPU. All but one case are slow tests."""
    for capability, (dtype, shapes) in itertools.product(GPUS, shapes_by_dtype.items()):
        for shape in shapes:
            is_quick = (capability, dtype, shape) == (90, "bfloat16", "Qwen3-8B")
            yield pytest.param(capability, dtype, shape, marks=() if is_quick else pytest.mark.slow)


@pytest.fixture(autouse=True)
def empty_compiler_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def meta_setup(capability, dtype, shape):
    return CheckSetup(
        kernels=TritonKernels(GPUS[capability]),
        open_device=MetaDevice,
        device="meta",
        dtype=getattr(torch, dtype),
        shape=(SHAPES | HYBRID_SHAPES)[shape],
    )


def kernel_names(*, for_experts):
    """Return the back end's kernels for experts and quantized weights, or else all the others."""
    names = set()
    for _, module_name, _ in pkgutil.iter_modules(triton_package.__path__):
        if (module_name in EXPERT_MODULES) != for_experts:
            continue
        module = importlib.import_module(f"{triton_package.__name__}.{module_name}")
        for name, value in vars(module).items():
            # Only a kernel has arguments that are never specialized. Its helpers have none.
            is_kernel = isinstance(value, JITFunction) and value.do_not_specialize
            if is_kernel and value.fn.__module__ == module.__name__:
                names.add(name)
    assert names
    return names


def assert_fit_the_gpu(variants, capability):
    for variant in variants:
        assert variant.asm["cubin"]
        assert variant.metadata.shared <= GPUS[capability].shared_bytes, variant.name


def assert_tensor_cores_unless_float32(variants, dtype):
    assert variants
    for variant in variants:
        assert ("mma" in variant.asm["ptx"]) == (dtype != "float32")


def named(name, variants):
    return {variant for variant in variants if variant.name == name}


def run_random_requests(runner, num_steps):
    rng = random.Random(0)
    limits = runner.spec.limits
    scheduler = Scheduler(limits, runner.spec.cache)
    for step_index in range(num_steps):
        for _ in range(rng.choice([0, 0, 1, 9])):
            prompt = [1] * rng.choice([1, 3, 16, 17, 100, 900])
            sampling = SamplingOptions(temperature=rng.choice([0, 0.7]), top_k=rng.choice([0, 20]))
            job = Job(str(step_index), prompt, max_tokens=rng.randint(1, 30), sampling=sampling)
            scheduler.add_request(Request(job))
        step = scheduler.plan(lambda _: DraftLength(rng.randint(0, limits.max_draft_tokens)))
        if step:
            get_output = runner.run(step.plan)
            scheduler.commit(step, get_output())


@pytest.mark.parametrize(
    ("capability", "dtype", "shape"), [*cases(SHAPES_BY_DTYPE), *cases(HYBRID_SHAPES_BY_DTYPE)]
)
def test_the_warm_up_compiles_all_that_a_dense_engine_launches(capability, dtype, shape):
    setup = meta_setup(capability, dtype, shape)
    spec = setup.engine_spec(
        num_cache_tokens=1 << 17, max_model_len=4096, max_running=24, max_batch_tokens=2048
    )
    builder = setup.load_weights(spec)
    compiled = set()
    with CompileOnLaunch(capability) as compiler:
        for fast_paths in (ALL_FAST_PATHS, FastPaths()):
            runner = builder.build(replace(spec, fast_paths=fast_paths, adaptive=True))
            compiled |= compiler.take_variants()
            run_random_requests(runner, num_steps=25)
            compiled_while_serving = compiler.take_variants() - compiled
            assert [variant.name for variant in compiled_while_serving] == []

    unused = set() if shape in HYBRID_SHAPES else HYBRID_KERNELS
    assert {variant.name for variant in compiled} == kernel_names(for_experts=False) - unused
    assert_fit_the_gpu(compiled, capability)
    assert_tensor_cores_unless_float32(named("paged_attention", compiled), dtype)


def test_a_commit_of_recurrent_state_launches_the_variants_of_the_forward_pass():
    """Other variants might round otherwise, and a state would then depend on the drafts."""
    setup = meta_setup(90, "bfloat16", "Qwen3.5-27B")
    layer = RandomDeltaNet(setup, setup.shape.delta_net)
    queries = [Query(0, page=1, first_position=5, num_tokens=3, has_drafts=True)]
    with CompileOnLaunch(90) as compiler:
        layer.forward(setup.kernels, queries, *layer.random_inputs(3))
        of_forward = compiler.take_variants()
        layer.commit(setup.kernels, queries, [2])
        of_commit = compiler.take_variants()

    assert {variant.name for variant in of_forward} == DELTA_NET_KERNELS
    assert of_commit == of_forward - named("gated_rms_norm", of_forward)
    assert_fit_the_gpu(of_forward, 90)


@pytest.mark.parametrize(
    ("capability", "dtype", "shape"),
    list(cases({dtype: ["Qwen3-8B"] for dtype in SHAPES_BY_DTYPE})),
)
def test_experts_and_quantized_products_compile(capability, dtype, shape):
    """The sizes are those of GLM-4.5 on four ranks, in every format and for both sizes of tile."""
    hidden_size = 5120
    expert_size = 1536
    num_experts = 160
    num_local_experts = 40
    setup = meta_setup(capability, dtype, shape)
    kernels = setup.kernels
    gate_bias = torch.empty(num_experts, device="meta")
    compiled = set()
    with CompileOnLaunch(capability) as compiler:
        for kind, num_tokens in itertools.product(KINDS, (1, 2048)):
            gate_up = random_weight(setup, 2 * expert_size, hidden_size, kind)
            down = random_weight(setup, hidden_size, expert_size, kind)
            hidden_states = setup.random(num_tokens, hidden_size)
            logits = torch.empty(num_tokens, num_experts, device="meta")

            kernels.route(logits, MoEGate(8, normalized=False))
            choices = kernels.route(logits, MoEGate(8, normalized=True, scale=2.5, bias=gate_bias))
            kernels.experts(
                hidden_states,
                choices,
                kernels.pack_experts([gate_up] * num_local_experts, activation=Activation.SILU),
                kernels.pack_experts([down] * num_local_experts),
                num_local_experts,  # the first expert of the second rank
            )
            of_experts = compiler.take_variants()
            kernels.linear(hidden_states, kernels.pack(gate_up))
            of_linear = compiler.take_variants()

            # Each format and size of tile has variants of its own. Plain `linear` is cuBLAS's.
            assert named("product", of_experts) - compiled
            assert bool(named("product", of_linear) - compiled) == (kind is not None)
            compiled |= of_experts | of_linear

    assert {variant.name for variant in compiled} >= kernel_names(for_experts=True)
    assert_fit_the_gpu(compiled, capability)
    assert_tensor_cores_unless_float32(named("product", compiled), dtype)
