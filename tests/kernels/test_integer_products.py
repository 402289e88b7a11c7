"""Products that round their inputs to int8, and the rounding of plain weights."""

from dataclasses import replace

import pytest
import torch
from scipy.linalg import hadamard

from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.cpu.packing import Packer
from splitflash.kernels.interface import Activation, ExpertChoices
from splitflash.kernels.quantized import Quantized, WeightFormat
from splitflash.kernels.rounding import quantize
from tests.kernels.cases import REFERENCE, assert_close, assert_same_bits, random, random_norm

INT8 = WeightFormat.INT8
INT4 = WeightFormat.INT4
HADAMARD = torch.from_numpy(hadamard(32)).float()
KINDS = {
    "int8": (INT8, 32, torch.float16, False),
    "int8 by channel": (INT8, 1024, torch.float32, False),
    "int4": (INT4, 32, torch.float16, False),
    "int4 with zero points": (INT4, 128, torch.float32, True),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture
def rounding(cpu):
    return CpuKernels(2, cpu.level, int8_activations=True)


def random_weight(dtype, num_rows, num_inputs, kind):
    weight_format, group, scale_dtype, has_zero_points = kind
    groups = (num_rows, -(-num_inputs // group))
    num_codes = 2**weight_format.bits
    return Quantized(
        codes=torch.randint(256, (num_rows, num_inputs * weight_format.bits // 8)).byte(),
        factors=(torch.rand(num_rows) + 0.5) / num_codes / num_inputs**0.5,
        scales=torch.randn(groups).to(scale_dtype),
        group=group,
        format=weight_format,
        dtype=dtype,
        zero_points=torch.randint(num_codes, groups).byte() if has_zero_points else None,
    )


def inputs_that_round_exactly(num_tokens, num_inputs):
    """Return int8 values times a power of two for each block of 32."""
    codes = torch.randint(-127, 128, (num_tokens, num_inputs))
    codes[:, ::32] = 127
    exponents = torch.randint(-9, -5, (num_tokens, -(-num_inputs // 32)))
    return codes * 2.0 ** exponents.repeat_interleave(32, dim=1)[:, :num_inputs]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@each_kind
@pytest.mark.parametrize(("num_outputs", "num_inputs"), [(1, 2), (97, 40), (40, 304)])
def test_inputs_that_round_exactly_give_the_unpacked_weights_product(
    rounding, dtype, kind, num_outputs, num_inputs
):
    weight = random_weight(dtype, 2 * num_outputs, num_inputs, kind)
    bias = random(dtype, 2 * num_outputs)
    for num_tokens, activation in [(0, None), (1, None), (7, Activation.SILU), (101, None)]:
        matrix = rounding.pack(weight, bias, activation=activation)
        unpacked = REFERENCE.pack(weight.unpacked(), bias.float(), activation=activation)
        x = inputs_that_round_exactly(num_tokens, num_inputs)
        residual = random(dtype, num_tokens, matrix.outputs)
        actual = rounding.linear(x.to(dtype), matrix, residual=residual)
        assert_close(actual, REFERENCE.linear(x, unpacked, residual=residual))


@each_kind
def test_the_extreme_codes_saturate_nothing(rounding, kind):
    weight = random_weight(torch.float32, 8, 64, kind)
    weight.codes[:4], weight.codes[4:] = 0, 255
    if weight.zero_points is not None:
        weight.zero_points[::2], weight.zero_points[1::2] = 0, 15
    x = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 64)
    assert_close(rounding.logits(x, rounding.pack(weight)), x @ weight.unpacked().T)


@each_kind
def test_inputs_are_rounded_to_the_nearest_code_of_their_block(rounding, kind):
    weight = random_weight(torch.float32, 50, 96, kind)
    blocks = torch.randn(9, 3, 32) * torch.tensor([[0.01], [1], [3]])
    steps = blocks.abs().amax(dim=2, keepdim=True) / 127
    rounded = ((blocks / steps).round() * steps).flatten(1)
    actual = rounding.logits(blocks.flatten(1), rounding.pack(weight))
    assert_close(actual, rounded @ weight.unpacked().T)


@each_kind
def test_products_are_batch_invariant_with_or_without_the_dot_instruction(rounding, kind):
    weight = random_weight(torch.bfloat16, 202, 1000, kind)
    matrix = rounding.pack(weight, activation=Activation.SILU)
    x = random(torch.bfloat16, 230, 1000)
    x[20, 500] = torch.nan
    norm = random_norm(torch.bfloat16, 1000)
    outputs = rounding.linear(x, matrix, norm)
    assert rounding.logits(x[20:21], matrix).isnan().all()

    packer = Packer(matrix.lanes, use_compact=False, int8_activations=True)
    without_instruction = packer.pack(weight, activation=Activation.SILU)
    for threads, packed in [(1, matrix), (3, without_instruction)]:
        other = CpuKernels(threads, rounding.level)
        for num_tokens in (*range(1, 10), 96, 97, 209):
            rows = slice(21, 21 + num_tokens)
            assert_same_bits(other.linear(x[rows], packed, norm), outputs[rows])


def test_experts_round_each_row_as_a_plain_product_does(rounding):
    kind = KINDS["int4"]
    gate_ups = [random_weight(torch.float32, 80, 64, kind) for _ in range(3)]
    downs = [random_weight(torch.float32, 64, 40, kind) for _ in range(3)]
    x = torch.randn(11, 64)
    expert_ids = torch.randint(3, (11, 1))

    actual = rounding.experts(
        x,
        ExpertChoices(expert_ids, torch.ones(11, 1)),
        rounding.pack_experts(gate_ups, activation=Activation.SILU),
        rounding.pack_experts(downs),
        first_expert=0,
    )

    for token, (expert,) in enumerate(expert_ids):
        gate_up = rounding.pack(gate_ups[expert], activation=Activation.SILU)
        expected = rounding.linear(rounding.linear(x, gate_up), rounding.pack(downs[expert]))
        assert torch.equal(actual[token], expected[token])


def test_8_bit_codes_with_zero_points_leave_their_inputs_unrounded(rounding):
    weight = random_weight(torch.float32, 50, 96, (INT8, 32, torch.float16, True))
    x = torch.randn(5, 96)
    assert_close(rounding.logits(x, rounding.pack(weight)), x @ weight.unpacked().T)


def test_a_rotated_weight_multiplies_and_embeds(rounding):
    plain = random_weight(torch.float32, 50, 96, KINDS["int8"])
    rotated = replace(plain, is_rotated=True)
    expected = (plain.unpacked().view(-1, 32) @ HADAMARD).view(50, 96)
    assert_close(rotated.unpacked(), expected)

    matrix = rounding.pack(rotated)
    x = (inputs_that_round_exactly(6, 96).view(-1, 32) @ HADAMARD / 32).view(6, 96)
    assert_close(rounding.logits(x, matrix), x @ expected.T)
    assert_close(rounding.embed(torch.arange(50), matrix), expected)
    with pytest.raises(ValueError, match="only be multiplied as integers"):
        CpuKernels(1, rounding.level).pack(rotated)


def test_rotation_spares_a_block_from_its_outlier(rounding):
    weight = torch.randn(64, 256)
    weight[:, ::32] *= 0.01
    x = torch.randn(16, 256)
    x[:, ::32] *= 20
    plain, rotated = (
        rounding.logits(x, rounding.pack(quantize(weight, INT8, for_int8_inputs=rotates)))
        for rotates in (False, True)
    )
    assert relative_error(rotated, x @ weight.T) < 0.8 * relative_error(plain, x @ weight.T)


@pytest.mark.parametrize("magnitude", [1e-9, 0.02, 1e7])
@pytest.mark.parametrize(
    # Rounding to the nearest, with the largest magnitude at the last code, has 0.0054 and 0.086.
    ("weight_format", "max_error"),
    [(INT8, 0.0055), (INT4, 0.084)],
)
def test_a_weight_of_any_magnitude_is_rounded_closely(weight_format, max_error, magnitude):
    weight = torch.randn(600, 512) * magnitude  # more than one slab
    for rotates in (False, True):
        quantized = quantize(weight, weight_format, for_int8_inputs=rotates)
        assert relative_error(quantized.unpacked(), weight) < max_error
        assert quantized.codes.nbytes + quantized.scales.nbytes == (
            weight.numel() * (weight_format.bits + 0.5) / 8
        )


@pytest.mark.parametrize("weight_format", [INT8, INT4])
def test_zeros_and_a_short_last_group_survive_rounding(weight_format):
    weight = torch.randn(4, 70)
    weight[0] = 0
    weight[1, 32:64] = 0
    weight[2] = weight[2].abs()
    unpacked = quantize(weight, weight_format, for_int8_inputs=True).unpacked()
    assert not unpacked[weight == 0].any()
    assert relative_error(unpacked, weight) < 2.0 ** (1 - weight_format.bits)


@pytest.mark.parametrize("weight_format", [INT8, INT4])
def test_ranks_that_split_at_groups_get_the_weights_of_one_rank(weight_format):
    weight = torch.randn(40, 192) * torch.rand(192).pow(4)
    whole = quantize(weight, weight_format, for_int8_inputs=True).unpacked()
    part = quantize(weight[10:30, 96:], weight_format, for_int8_inputs=True).unpacked()
    assert torch.equal(part, whole[10:30, 96:])
