"""Every kernel variant that an engine can launch compiles, and is launched before it serves."""

import importlib
import itertools
import os
import pkgutil
import random
import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton import JITFunction

from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS, PAGE_SIZE, CheckSetup
from splitflash.bench.gpu.delta_net_ops import Query, RandomDeltaNet
from splitflash.bench.gpu.ops import (
    FP8,
    FP8_BLOCKS,
    INT4,
    INT4_ASYMMETRIC,
    INT8,
    INTEGER_KINDS,
    KINDS,
    MXFP4,
    NVFP4,
    random_norm,
    random_rotary,
    random_weight,
    scattered_batch,
)
from splitflash.bench.gpu.random_model import (
    FP8_BY_BLOCK,
    FP8_BY_CHANNEL,
    INT4_SYMMETRIC,
    INT4_WITH_ZERO_POINTS,
    ModelShape,
    RandomWeights,
    target_spec,
)
from splitflash.bench.gpu.sizes import FAMILY_SHAPES, QWEN3_5_27B, QWEN3_8B
from splitflash.engine.plan import DraftLength
from splitflash.engine.request import Request
from splitflash.engine.scheduler import Scheduler
from splitflash.engine.spec import FastPaths
from splitflash.kernels import triton as triton_package
from splitflash.kernels.interface import (
    Activation,
    AttentionOptions,
    CacheView,
    MoEGate,
    ResidualWeights,
)
from splitflash.kernels.quantized import Fp8Activations
from splitflash.kernels.triton import TritonKernels
from splitflash.messages import Constraints, Job, SamplingOptions
from splitflash.models.cache_groups import target_groups
from splitflash.models.transformer import Transformer
from tests.gpu.compiler import (
    GPUS,
    CompileOnLaunch,
    MetaDevice,
    inner_loop,
    matrix_instructions,
    spilled_bytes,
)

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
FAMILY_MODELS = {name: shape.with_drafter(16) for name, shape in FAMILY_SHAPES.items()}
FAMILY_MODELS_BY_DTYPE = {
    "bfloat16": list(FAMILY_MODELS),
    "float16": ["gpt-oss-120b"],  # MXFP4 takes another path in float16
    "float32": ["Gemma-4-26B-A4B"],  # its heads of 512 need the most shared memory
}
# A dense model without quantization launches no kernel of these modules.
EXPERT_MODULES = {"experts", "fp8", "product_kernel", "unpacking"}
EXPERT_KERNELS = {"choose_experts", "list_expert_rows", "product", "sum_expert_outputs"}
# Each format is a kind of weight, and the scheme of its activations.
FP8_BY_TOKEN = (FP8, Fp8Activations())
FP8_BY_GROUP = (FP8_BLOCKS, Fp8Activations(group=128))
FORMATS = [(kind, None) for kind in KINDS] + [
    FP8_BY_TOKEN,
    FP8_BY_GROUP,
    (FP8, Fp8Activations(scale=0.01)),
]
# torch 2.13 brings this release. Others allocate registers and schedule loops in other ways.
IS_PINNED_TRITON = triton.__version__ == "3.7.1"
DELTA_NET_KERNELS = {"causal_convolution", "delta_rule_recurrence", "gated_rms_norm"}
HYBRID_KERNELS = {*DELTA_NET_KERNELS, "multiply_by_sigmoid"}
FAMILY_KERNELS = {"residual_sum", "scale_and_cap", "mean_squares_of_qk", "norm_across_heads"}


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
        shape=(SHAPES | HYBRID_SHAPES | FAMILY_MODELS)[shape],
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


def spills(variants):
    """Return the name, the bytes and the constants of each variant that spills registers."""
    usage = [(variant.name, spilled_bytes(variant), variant.src.constants) for variant in variants]
    return [(name, num_bytes, constants) for name, num_bytes, constants in usage if num_bytes]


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
            job = Job(
                str(step_index),
                prompt,
                max_tokens=rng.randint(1, 30),
                sampling=sampling,
                constraints=rng.choice([None, None, Constraints(repetition_penalty=1.1)]),
                logprobs=rng.choice([None, None, None, 0, 16]),
            )
            scheduler.add_request(Request(job))
        step = scheduler.plan(lambda _: DraftLength(rng.randint(0, limits.max_draft_tokens)))
        if step:
            get_output = runner.run(step.plan)
            scheduler.commit(step, get_output())


def compile_by_warming_up(setup, capability):
    """Return the variants that an engine's warm-up compiles. Serving must need no other."""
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
    return compiled


@pytest.mark.parametrize(
    ("capability", "dtype", "shape"), [*cases(SHAPES_BY_DTYPE), *cases(HYBRID_SHAPES_BY_DTYPE)]
)
def test_the_warm_up_compiles_all_that_a_dense_engine_launches(capability, dtype, shape):
    compiled = compile_by_warming_up(meta_setup(capability, dtype, shape), capability)

    unused = FAMILY_KERNELS if shape in HYBRID_SHAPES else FAMILY_KERNELS | HYBRID_KERNELS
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


def weight_in(setup, weight_format, num_outputs, num_inputs):
    kind, activations = weight_format
    weight = random_weight(setup, num_outputs, num_inputs, kind)
    return replace(weight, activations=activations) if activations else weight


def compile_products(setup, capability, formats, token_counts):
    """Return the variants for the experts of GLM-4.5 on four ranks, and for a dense product."""
    hidden_size = 5120
    expert_size = 1536
    num_experts = 160
    num_local_experts = 40
    kernels = setup.kernels
    gate_bias = torch.empty(num_experts, device="meta")
    with CompileOnLaunch(capability) as compiler:
        for weight_format, num_tokens in itertools.product(formats, token_counts):
            gate_up = weight_in(setup, weight_format, 2 * expert_size, hidden_size)
            down = weight_in(setup, weight_format, hidden_size, expert_size)
            hidden_states = setup.random(num_tokens, hidden_size)
            logits = torch.empty(num_tokens, num_experts, device="meta")

            kernels.route(logits, MoEGate(8, normalized=False))
            choices = kernels.route(logits, MoEGate(8, normalized=True, scale=2.5, bias=gate_bias))
            kernels.experts(
                hidden_states,
                choices,
                kernels.pack_experts([gate_up] * num_local_experts, activation=Activation.SILU),
                kernels.pack_experts([down] * num_local_experts),
                first_expert=num_local_experts,
                num_experts=num_experts,
            )
            kernels.linear(hidden_states, kernels.pack(gate_up))
        return compiler.take_variants()


@pytest.mark.parametrize(
    ("capability", "dtype", "shape"),
    list(cases({dtype: ["Qwen3-8B"] for dtype in SHAPES_BY_DTYPE})),
)
def test_experts_and_quantized_products_compile(capability, dtype, shape):
    """The two batches take the smallest and the largest tile.

    MXFP4 is left to the tests of gpt-oss, which is the only family that has it.
    Integers have tests of their own.
    """
    formats = [(kind, None) for kind in (None, FP8, FP8_BLOCKS, NVFP4)]
    compiled = compile_products(
        meta_setup(capability, dtype, shape), capability, formats, (1, 2048)
    )

    names = {variant.name for variant in compiled}
    assert names >= kernel_names(for_experts=True) - {"quantize_rows"}
    assert_fit_the_gpu(compiled, capability)
    assert_tensor_cores_unless_float32(named("product", compiled), dtype)


@pytest.mark.parametrize(
    ("capability", "instruction"),
    [
        (90, r"QGMMA\..*\.E4M3\.E4M3"),
        pytest.param(89, r"QMMA\..*\.E4M3\.E4M3", marks=pytest.mark.slow),
        pytest.param(100, "UTCQMMA", marks=pytest.mark.slow),
    ],
    ids=["sm90", "sm89", "sm100"],
)
@pytest.mark.parametrize(
    ("weight_format", "max_others"),
    [(FP8_BY_TOKEN, 200), (FP8_BY_GROUP, 300)],
    ids=["token", "group"],
)
def test_the_fp8_product_uses_fp8_matrix_instructions(
    capability, instruction, weight_format, max_others
):
    """`max_others` bounds the other instructions in a step, whose tile is at most 128 cubed."""
    setup = meta_setup(capability, "bfloat16", "Qwen3-8B")
    compiled = compile_products(setup, capability, [weight_format], (1, 2048))

    assert_fit_the_gpu(compiled, capability)
    assert len(named("product", compiled)) >= 4  # two matrices, and two sizes of tile
    for variant in named("product", compiled):
        loop = inner_loop(variant)
        on_matrix_units = matrix_instructions(loop)
        assert all(re.match(instruction, name) for name in on_matrix_units)
        if capability < 100:  # these matrix units keep too few bits to sum more than a step
            assert any(name.startswith(("FADD", "FFMA")) for name in loop)
        if IS_PINNED_TRITON:
            assert len(loop) - len(on_matrix_units) <= max_others
            assert spills([variant]) == []


def integer_cases():
    """Combine these kinds with these targets. All but one case are slow tests."""
    kinds = [
        *INTEGER_KINDS,
        INT4._replace(group=64),  # this has as long a step as the larger tiles take
        # Zero points take the most registers with the longest steps, and with the most in a round.
        INT8._replace(group=128, has_zero_points=True),
        INT4._replace(has_zero_points=True),
    ]
    targets = [*itertools.product(GPUS, ["bfloat16"]), (89, "float16"), (90, "float32")]
    for (capability, dtype), kind in itertools.product(targets, kinds):
        is_quick = (capability, dtype, kind) == (90, "bfloat16", INT4_ASYMMETRIC)
        name = f"{kind.format.name}-{kind.group}{'-zero points' if kind.has_zero_points else ''}"
        marks = () if is_quick else pytest.mark.slow
        yield pytest.param(capability, dtype, kind, marks=marks, id=f"{capability}-{dtype}-{name}")


@pytest.mark.parametrize(("capability", "dtype", "kind"), list(integer_cases()))
def test_integer_products_compile_without_conversions_or_spills(capability, dtype, kind):
    setup = meta_setup(capability, dtype, "Qwen3-8B")
    compiled = compile_products(setup, capability, [(kind, None)], (1, 2048))

    assert {variant.name for variant in compiled} >= {"product", "dequantize_weight"}
    assert_fit_the_gpu(compiled, capability)
    assert_tensor_cores_unless_float32(named("product", compiled), dtype)
    if dtype == "float32":
        return
    for variant in named("product", compiled):
        loop = inner_loop(variant)
        assert all(re.match("(H|HG|UTCH)MMA", name) for name in matrix_instructions(loop))
        assert not any(name.startswith("I2F") for name in loop)
        # Decoded weights must go straight to the matrix units, and not through shared memory.
        # Only sm100 has no such way.
        if IS_PINNED_TRITON and capability < 100:
            assert not any(name.startswith("STS") for name in loop)
    if IS_PINNED_TRITON:
        assert spills(compiled) == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.parametrize("num_inputs", [30, 4094, 7000])
def test_integer_products_compile_for_rows_that_are_not_aligned(capability, num_inputs):
    setup = meta_setup(capability, "bfloat16", "Qwen3-8B")
    kernels = setup.kernels
    with CompileOnLaunch(capability) as compiler:
        for kind, num_rows in itertools.product((INT8, INT4_ASYMMETRIC), (1, 128, 2048)):
            matrix = kernels.pack(random_weight(setup, 1000, num_inputs, kind))
            kernels.linear(setup.random(num_rows, num_inputs), matrix)
        compiled = compiler.take_variants()

    assert_fit_the_gpu(compiled, capability)
    assert_tensor_cores_unless_float32(named("product", compiled), "bfloat16")
    if IS_PINNED_TRITON:
        assert spills(compiled) == []


@pytest.mark.slow
@pytest.mark.skipif(not IS_PINNED_TRITON, reason="it holds for the release that torch brings")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", GPUS)
def test_no_kernel_of_the_back_end_spills(capability):
    setup = meta_setup(capability, "bfloat16", "Qwen3.5-27B")
    compiled = compile_by_warming_up(setup, capability)
    compiled |= compile_family_options(capability)
    compiled |= compile_products(setup, capability, FORMATS, (1, 256, 2048))

    expected = kernel_names(for_experts=False) | kernel_names(for_experts=True)
    if not GPUS[capability].has_fp8:
        expected.remove("quantize_rows")
    assert {variant.name for variant in compiled} == expected
    assert spills(compiled) == []


def compile_family_options(capability):
    """To be quick, each launch combines options that no one model has."""
    setup = meta_setup(capability, "bfloat16", "gpt-oss-120b")
    kernels = setup.kernels
    num_tokens = 100
    num_heads, num_kv_heads, head_dim = (32, 4, 512)  # as in Gemma-4-31B's full layers
    q_width = num_heads * head_dim
    k_width = num_kv_heads * head_dim
    width = setup.shape.hidden_size
    x = setup.random(num_tokens, width)
    qkv = setup.random(num_tokens, q_width + 2 * k_width)
    norm = random_norm(setup, width)
    head_norm = random_norm(setup, head_dim)
    rotary = random_rotary(setup, head_dim, num_positions=num_tokens)
    rotary = replace(rotary, q_norm=head_norm, k_norm=head_norm, v_norm=head_norm)
    metadata = scattered_batch([(num_tokens, num_tokens)], PAGE_SIZE, "meta")
    cache = setup.random(metadata.block_table.numel(), num_kv_heads, 1, 2, PAGE_SIZE, head_dim)
    floats = torch.empty(num_heads, device="meta")  # one for each head, or for each expert
    gate_ups = [random_weight(setup, 2 * width, width, MXFP4)] * len(floats)
    gate_up_biases = setup.random(len(floats), 2 * width)
    gate_up = kernels.pack_experts(gate_ups, gate_up_biases, activation=Activation.CLAMPED_SILU)
    down = kernels.pack_experts([random_weight(setup, width, width, MXFP4)] * len(floats))

    with CompileOnLaunch(capability) as compiler:
        mean_squares = kernels.qk_mean_squares(qkv, q_width, k_width)
        kernels.norm_qk(qkv, mean_squares, random_norm(setup, q_width), random_norm(setup, k_width))
        q = kernels.rope_store(qkv, rotary, cache, 0, metadata)
        kernels.attention(q, cache, 0, metadata, AttentionOptions(scale=1.0, sinks=floats))
        logits = kernels.scale(floats.repeat(num_tokens, 1), 0.2, soft_cap=30.0)
        choices = kernels.route(logits, MoEGate(4, normalized=True, expert_scales=floats))
        kernels.experts(x, choices, gate_up, down, 0, norm)
        kernels.add_residual(x, x, norm, ResidualWeights(*torch.empty(2, width, device="meta")))
        kernels.linear(x, kernels.pack(x, activation=Activation.GELU_TANH))
        return compiler.take_variants()


def test_the_families_options_compile_for_the_gpu_with_the_least_shared_memory():
    capability = 89
    compiled = compile_family_options(capability)

    assert {variant.name for variant in compiled} >= FAMILY_KERNELS | EXPERT_KERNELS
    assert_fit_the_gpu(compiled, capability)
    products = named("product", compiled) | named("paged_attention", compiled)
    assert_tensor_cores_unless_float32(products, "bfloat16")


@pytest.mark.parametrize(("capability", "dtype", "shape"), list(cases(FAMILY_MODELS_BY_DTYPE)))
def test_a_familys_layers_compile_at_their_published_sizes(capability, dtype, shape):
    """A decode, a verification and a prompt reach every size of tile."""
    setup = meta_setup(capability, dtype, shape)
    max_model_len = 4096
    spec = target_spec(setup.shape, dtype, max_model_len)
    groups = target_groups(spec.architecture)
    weights = RandomWeights(spec.checkpoint, setup.kernels, setup.dtype, "meta")
    model = Transformer(spec, weights, max_model_len, groups)
    with CompileOnLaunch(capability) as compiler:
        for num_tokens in (1, 4, 16, 2048):
            metadata = scattered_batch([(num_tokens, max_model_len)], PAGE_SIZE, "meta")
            num_pages = metadata.block_table.numel()
            caches = {
                group.name: CacheView(
                    setup.random(num_pages, *group.page_shape(PAGE_SIZE)), metadata
                )
                for group in groups
            }
            (hidden_states,) = model(metadata.positions, caches)
            model.logits(hidden_states)
        compiled = compiler.take_variants()

    assert bool(named("product", compiled)) == spec.architecture.has_experts
    assert_fit_the_gpu(compiled, capability)
    products = named("product", compiled) | named("paged_attention", compiled)
    assert_tensor_cores_unless_float32(products, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize(
    ("shape", "weight_format"),
    [("MiniMax-M2.7", FP8_BY_GROUP), ("Gemma-4-31B", (NVFP4, None))],
    ids=["FP8", "NVFP4"],
)
def test_a_familys_quantized_release_compiles(capability, shape, weight_format):
    """MiniMax-M2 is published with experts in FP8, and Gemma 4 with its MLP in NVFP4."""
    setup = meta_setup(capability, "bfloat16", shape)
    kernels = setup.kernels
    sizes = FAMILY_SHAPES[shape]
    activation = sizes.architecture.activation
    size = sizes.expert_size or sizes.intermediate_size
    gate_up = weight_in(setup, weight_format, 2 * size, sizes.hidden_size)
    down = weight_in(setup, weight_format, sizes.hidden_size, size)
    with CompileOnLaunch(capability) as compiler:
        for num_tokens in (1, 256, 2048):
            x = setup.random(num_tokens, sizes.hidden_size)
            if sizes.num_experts:
                logits = torch.empty(num_tokens, sizes.num_experts, device="meta")
                choices = kernels.route(logits, MoEGate(sizes.top_k, normalized=True))
                gate_ups = kernels.pack_experts(
                    [gate_up] * sizes.num_experts, activation=activation
                )
                downs = kernels.pack_experts([down] * sizes.num_experts)
                kernels.experts(x, choices, gate_ups, downs, 0)
            else:
                activations = kernels.linear(x, kernels.pack(gate_up, activation=activation))
                kernels.linear(activations, kernels.pack(down))
        compiled = compiler.take_variants()

    assert len(named("product", compiled)) >= 4  # two matrices, and at least two sizes of tile
    assert_fit_the_gpu(compiled, capability)
    assert_tensor_cores_unless_float32(named("product", compiled), "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [name for name in FAMILY_SHAPES if FAMILY_SHAPES[name].num_experts]
)
def test_the_warm_up_compiles_all_that_a_familys_engine_launches(shape):
    compiled = compile_by_warming_up(meta_setup(90, "bfloat16", shape), 90)
    assert {variant.name for variant in compiled} >= EXPERT_KERNELS
    assert_fit_the_gpu(compiled, 90)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["Qwen3-8B", "MiniMax-M2.7"])
@pytest.mark.parametrize(
    "storage",
    [
        FP8_BY_CHANNEL,
        FP8_BY_BLOCK,
        replace(FP8_BY_BLOCK, fp8_activations=None),
        INT4_SYMMETRIC,
        INT4_WITH_ZERO_POINTS,
    ],
    ids=["by channel", "by block", "weight-only", "INT4", "INT4 with zero points"],
)
def test_the_warm_up_compiles_all_that_a_quantized_engine_launches(shape, storage, monkeypatch):
    """The batch decides the tile, the splits, and whether torch does a product."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    setup = meta_setup(90, "bfloat16", shape)
    setup = replace(setup, shape=replace(setup.shape, storage=storage))
    compiled = compile_by_warming_up(setup, 90)

    of_prompts = "quantize_rows" if storage.fp8_activations else "dequantize_weight"
    assert {variant.name for variant in compiled} >= {"product", "sum_splits", of_prompts}
    assert_fit_the_gpu(compiled, 90)
