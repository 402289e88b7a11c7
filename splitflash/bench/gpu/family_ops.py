"""The cases in which the `kernels` part compares the other families' ops with `reference`.

Those families are Muse, Gemma 4, gpt-oss and MiniMax-M2. The widths and options are their layers'.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckSetup
from splitflash.bench.gpu.ops import (
    MXFP4,
    Case,
    random_norm,
    random_rotary,
    random_weight,
    scattered_batch,
)
from splitflash.kernels.interface import (
    Activation,
    AttentionOptions,
    Kernels,
    MoEGate,
    Norm,
    ResidualWeights,
    Rotary,
)
from splitflash.kernels.quantized import Quantized
from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.spec import AttentionSpec, MoESpec

_AWKWARD_WIDTH = 77


def _widths(setup: CheckSetup) -> list[int]:
    return [*sorted({shape.hidden_size for shape in setup.family_shapes.values()}), _AWKWARD_WIDTH]


def _attention_specs(setup: CheckSetup) -> list[AttentionSpec]:
    """Return one spec for each shape of heads in each model."""
    specs = {}
    for name, shape in setup.family_shapes.items():
        for spec in shape.architecture.attention_specs.values():
            specs[name, spec.head_dim] = spec
    return list(specs.values())


def _moe_specs(setup: CheckSetup) -> Iterator[tuple[MoESpec, int, Activation]]:
    """Yield each model's experts, with the width that they work at and their activation."""
    for shape in setup.family_shapes.values():
        architecture = shape.architecture
        for part in architecture.layers[0].parts:
            if isinstance(part, MoESpec):
                width = part.latent.size if part.latent else shape.hidden_size
                yield part, width, architecture.activation


def input_scaling_norm(setup: CheckSetup, width: int) -> Norm:
    """Return a norm like Muse Spark's. Its weights are far from 1, so that their place matters."""
    return Norm(1 + setup.random(width, scale=0.5), 1e-6, is_centred=True, scales_input=True)


def activations(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Use inputs near 0, where the activations differ most, and past the limits of the clamp."""
    for activation, width in product(Activation, _widths(setup)):
        weight = setup.random(2 * width, 16, scale=0.25)
        for scale in (1, 8):
            x = setup.random(15, 16, scale=scale)
            yield kernels.linear(x, kernels.pack(weight, activation=activation))


def residual_sums(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    for width in _widths(setup):
        x = setup.random(9, width)
        residual = setup.random(9, width)
        weights = ResidualWeights(*torch.rand(2, width, device=setup.device))
        scaling_norm = input_scaling_norm(setup, width)
        for norm in (None, random_norm(setup, width), scaling_norm):
            yield kernels.add_residual(x, residual, norm)
            yield kernels.add_residual(x, residual, norm, weights)
        yield from kernels.add_norm(x, residual, scaling_norm)


def scales(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Scale embeddings, and cap float32 logits that lie both below and far above the cap."""
    for width in _widths(setup):
        yield kernels.scale(setup.random(3, width), width**0.5)
    for vocab_size in sorted({shape.vocab_size for shape in setup.family_shapes.values()}):
        logits = torch.randn(3, vocab_size, device=setup.device) * 40
        yield kernels.scale(logits, 0.2, soft_cap=20.0)
        yield kernels.scale(logits * 100, 1.0, soft_cap=30.0)


def norms_across_heads(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    widths = [
        (spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim)
        for spec in _attention_specs(setup)
        if spec.norms_span_heads
    ]
    for q_width, k_width in (*widths, (1100, 22)):
        qkv = setup.random(3, q_width + 2 * k_width)
        qkv[:, :q_width] *= 300  # the squares of these overflow float16
        mean_squares = kernels.qk_mean_squares(qkv, q_width, k_width)
        yield from mean_squares.unbind(1)  # each is judged by its own size
        q_norm = random_norm(setup, q_width)
        yield kernels.norm_qk(qkv, mean_squares, q_norm, random_norm(setup, k_width))


def value_norms(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Store normed values, in one layer and in all at once."""
    num_layers = 2
    metadata = scattered_batch([(1, 40), (2, 33)], PAGE_SIZE, setup.device)
    num_tokens = len(metadata.positions)
    num_pages = metadata.block_table.numel()
    heads = [spec.local_shape(1) for spec in _attention_specs(setup) if spec.v_norm]
    for num_heads, num_kv_heads, head_dim in (*heads, (3, 1, 512), (2, 1, 24)):
        cache = setup.random(num_pages, num_kv_heads, num_layers, 2, PAGE_SIZE, head_dim)
        rotary = Rotary(
            random_rotary(setup, head_dim, num_positions=40).cos_sin,
            q_norm=input_scaling_norm(setup, head_dim),
            k_norm=random_norm(setup, head_dim),
            v_norm=random_norm(setup, head_dim),
        )
        qkv = setup.random(num_tokens, (num_heads + 2 * num_kv_heads) * head_dim, scale=3)
        yield kernels.rope_store(qkv, rotary, cache, 1, metadata)
        yield cache

        kv = setup.random(num_tokens, num_layers * 2 * num_kv_heads * head_dim, scale=3)
        rotary = replace(rotary, q_norm=None, k_norm=random_norm(setup, num_layers, head_dim))
        kernels.store_kv_all_layers(kv, rotary, cache, metadata)
        yield cache


def scales_and_sinks(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Attend with each family's heads, and with heads of 512 that have both options.

    The first batch has its context split, where a sink must count once. The last has it whole.
    """
    seq_len, chunk_len = (70, 20) if setup.is_rehearsal else (3000, 1500)
    batches = (
        ([(1, seq_len)], None),
        ([(4, seq_len)], seq_len // 3),
        ([(1, 1), (chunk_len, seq_len)], None),
    )
    specs = _attention_specs(setup)
    widest = replace(specs[0], num_heads=4, num_kv_heads=1, head_dim=512, scale=1.0, sinks_name="")
    # A rehearsal's families have nearly the same heads, and attention is slow in the interpreter.
    specs = [widest] if setup.is_rehearsal else [*specs, widest]
    for spec, (sequences, window) in product(specs, batches):
        sinks = None
        if spec.sinks_name is not None:
            # They go from far below the logarithm of the softmax's denominator to above it.
            sinks = torch.linspace(-5, 12, spec.num_heads, device=setup.device)
        metadata = scattered_batch(sequences, PAGE_SIZE, setup.device)
        num_pages = metadata.block_table.numel()
        cache = setup.random(num_pages, spec.num_kv_heads, 1, 2, PAGE_SIZE, spec.head_dim)
        # Scores have a deviation of 2 with any scale, so that no single key takes all the weight.
        q_scale = 2 / (spec.scale * spec.head_dim**0.5) if spec.scale else 2
        q = setup.random(len(metadata.positions), spec.num_heads, spec.head_dim, scale=q_scale)
        options = AttentionOptions(window=window, scale=spec.scale, sinks=sinks)
        yield kernels.attention(q, cache, 0, metadata, options)


def expert_scales(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Route by a softmax, by sigmoids, and within groups."""
    num_experts = 128
    with torch.device(setup.device):
        logits = torch.randn(3, num_experts)
        softmax = MoEGate(top_k=8, normalized=True, expert_scales=torch.rand(num_experts) + 0.5)
        sigmoids = replace(softmax, scale=2.5, bias=torch.randn(num_experts) / 4)
    for gate in (softmax, sigmoids, replace(sigmoids, num_groups=8, num_groups_chosen=2)):
        yield from kernels.route(logits, gate)


def expert_biases_and_norms(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Run each family's experts as a rank that holds the middle half of them."""
    num_experts, many_tokens = (4, 20) if setup.is_rehearsal else (16, 300)
    local_experts = range(num_experts // 4, 3 * num_experts // 4)
    for spec, width, activation in _moe_specs(setup):
        size = spec.intermediate_size
        kind = gate_up_biases = down_biases = None
        if spec.has_interleaved_experts:
            kind = MXFP4
            gate_up_biases = setup.random(len(local_experts), 2 * size, scale=4)  # some are clamped
            down_biases = setup.random(len(local_experts), width, scale=4)
        gate_ups = [random_weight(setup, 2 * size, width, kind) for _ in local_experts]
        downs = [random_weight(setup, width, size, kind) for _ in local_experts]
        gate_up = kernels.pack_experts(gate_ups, gate_up_biases, activation=activation)
        down = kernels.pack_experts(downs, down_biases)
        norm = input_scaling_norm(setup, width) if spec.expert_output_norm else None
        gate = MoEGate(top_k=spec.num_experts_per_token, normalized=True)
        for num_tokens in (3, many_tokens):
            logits = torch.randn(num_tokens, num_experts, device=setup.device)
            choices = ReferenceKernels().route(logits, gate)
            x = setup.random(num_tokens, width)
            yield kernels.experts(x, choices, gate_up, down, local_experts.start, norm)


def mxfp4_range(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Use MXFP4 scales far outside float16's range, which the rows' factors make up for."""
    weight = random_weight(setup, 19, 96, MXFP4)
    assert isinstance(weight, Quantized) and weight.scales is not None
    for exponent in (-60, 60):
        shifted = replace(
            weight,
            scales=(weight.scales.int() + exponent).byte(),
            factors=weight.factors * 2.0**-exponent,
        )
        yield kernels.linear(setup.random(3, 96), kernels.pack(shifted))


CASES: list[Case] = [
    activations,
    residual_sums,
    scales,
    norms_across_heads,
    value_norms,
    scales_and_sinks,
    expert_scales,
    expert_biases_and_norms,
    mxfp4_range,
]
