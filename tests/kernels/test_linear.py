"""Embeddings, norms, products and the layouts of packed weights, on the native back end."""

import pytest
import torch

from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.cpu.packing import Packer
from splitflash.kernels.interface import Activation, Norm, ResidualWeights
from tests.kernels.cases import REFERENCE, assert_close, assert_same_bits, random, random_norm

each_shape = pytest.mark.parametrize(
    ("num_outputs", "num_inputs"), [(1, 1), (97, 40), (40, 72), (33, 129), (192, 576)]
)
plain_and_gated = pytest.mark.parametrize("activation", [None, Activation.SILU])


@each_shape
@pytest.mark.parametrize("activation", [None, *Activation])
@pytest.mark.parametrize("fused", [False, True], ids=["bare", "with norm, bias and residual"])
def test_linear_matches_the_reference(cpu, dtype, num_outputs, num_inputs, activation, fused):
    num_rows = 2 * num_outputs if activation else num_outputs
    weight = random(dtype, num_rows, num_inputs, scale=num_inputs**-0.5)
    bias = random(dtype, num_rows) if fused else None
    norm = random_norm(dtype, num_inputs) if fused else None
    matrix = cpu.pack(weight, bias, activation=activation)
    float_matrix = REFERENCE.pack(
        weight.float(), bias.float() if fused else None, activation=activation
    )
    assert (matrix.inputs, matrix.outputs, matrix.activation) == (
        num_inputs,
        num_outputs,
        activation,
    )
    for num_tokens in (0, 1, 4, 7, 29):
        x = random(dtype, num_tokens, num_inputs)
        residual = random(dtype, num_tokens, num_outputs) if fused else None
        normed = cpu.norm(x, norm) if fused else x
        actual = cpu.linear(x, matrix, norm, residual)
        assert actual.dtype == dtype
        assert_close(actual, REFERENCE.linear(normed.float(), float_matrix, residual=residual))


@each_shape
def test_a_tied_head_embeds_and_gives_unrounded_logits(cpu, dtype, num_outputs, num_inputs):
    weight = random(dtype, num_outputs, num_inputs, scale=num_inputs**-0.5)
    matrix = cpu.pack(weight)
    token_ids = torch.randperm(num_outputs)
    assert_same_bits(cpu.embed(token_ids, matrix), weight[token_ids])
    assert cpu.embed(token_ids[:0], matrix).shape == (0, num_inputs)

    x = random(dtype, 5, num_inputs)
    logits = cpu.logits(x, matrix)
    assert logits.dtype == torch.float32
    assert_close(logits, x.float() @ weight.float().T)


@pytest.mark.parametrize(("num_tokens", "width"), [(0, 8), (1, 3), (3, 40), (50, 577)])
def test_norm_matches_the_reference(cpu, dtype, num_tokens, width):
    x = random(dtype, num_tokens, width, scale=30)
    norm = random_norm(dtype, width)
    assert_close(cpu.norm(x, norm), REFERENCE.norm(x, norm))


def test_a_centred_norm_adds_one_in_float32_alone_and_inside_a_product(cpu, dtype):
    x = random(dtype, 7, 45)
    norm = Norm(random(dtype, 45, scale=0.1), 1e-5, is_centred=True)
    normed = cpu.norm(x, norm)
    assert_close(normed, REFERENCE.norm(x, norm))
    in_float32 = cpu.norm(x.float(), Norm(1 + norm.weight.float(), norm.eps))
    assert_same_bits(normed, in_float32.to(dtype))

    matrix = cpu.pack(random(dtype, 20, 45))
    assert_same_bits(cpu.linear(x, matrix, norm), cpu.linear(normed, matrix))


@pytest.mark.parametrize(("width", "gate_width"), [(1, 1), (45, 1), (45, 45), (64, 64)])
def test_sigmoid_gate_matches_the_reference(cpu, dtype, width, gate_width):
    x = random(dtype, 35, width)
    gate = random(dtype, 35, gate_width, scale=4)
    gate[:2, 0] = torch.tensor([-1e4, 1e4])
    for residual in (None, random(dtype, 35, width)):
        expected = REFERENCE.sigmoid_gate(x, gate, residual)
        assert_close(cpu.sigmoid_gate(x, gate, residual), expected)
    with pytest.raises(ValueError, match="shape"):
        cpu.sigmoid_gate(x, random(dtype, 35, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_in_torch(cpu, dtype):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # avx512_bf16 flushes subnormals to zero
        values = values[~(values.abs() < 1e-30)]
    factors = torch.tensor([[1.0], [1.5], [0.37], [3.0]], dtype=dtype)
    actual = cpu.linear(factors, cpu.pack(values[:, None]))
    expected = (factors.float() * values.float()).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_the_gate_is_accurate_for_extreme_inputs(cpu):
    x = torch.tensor([-1e4, -100, -20, -1e-3, 0, 1e-3, 20, 100, 1e4])[:, None]
    actual = cpu.linear(x, cpu.pack(torch.ones(2, 1), activation=Activation.SILU))
    torch.testing.assert_close(actual, torch.nn.functional.silu(x) * x, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("activation", Activation)
def test_an_activation_matches_the_reference_far_from_zero(cpu, activation):
    values = torch.tensor([-1e4, -30, -7.5, -6.5, -1, -1e-3, 0, 1e-3, 1, 6.5, 7.5, 30, 1e4])
    x = torch.cartesian_prod(values, values)  # each is a gate and an up
    actual = cpu.linear(x, cpu.pack(torch.eye(2), activation=activation))
    assert_close(actual, REFERENCE.linear(x, REFERENCE.pack(torch.eye(2), activation=activation)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("scales_input", [None, False, True], ids=["no norm", "after", "before"])
def test_a_residual_sum_matches_the_reference(cpu, dtype, weighted, scales_input):
    x = random(dtype, 21, 75)
    residual = random(dtype, 21, 75)
    weights = ResidualWeights(torch.rand(75), torch.rand(75)) if weighted else None
    norm = None
    if scales_input is not None:
        norm = Norm(random(dtype, 75, scale=0.3), 1e-5, is_centred=True, scales_input=scales_input)
    actual = cpu.add_residual(x, residual, norm, weights)
    assert_close(actual, REFERENCE.add_residual(x, residual, norm, weights), roundings=4)
    assert_same_bits(cpu.add_residual(x[5:6], residual[5:6], norm, weights), actual[5:6])


@pytest.mark.parametrize("soft_cap", [None, 30.0])
def test_scaling_matches_the_reference(cpu, dtype, soft_cap):
    x = random(dtype, 3, 20_001, scale=100)  # a row is more than one thread's task
    actual = cpu.scale(x, 0.2, soft_cap)
    assert_close(actual, REFERENCE.scale(x, 0.2, soft_cap))
    assert_same_bits(cpu.scale(x[1:2], 0.2, soft_cap), actual[1:2])


@plain_and_gated
def test_products_are_batch_invariant_on_any_number_of_threads(cpu, dtype, activation):
    matrix = cpu.pack(
        random(dtype, 202, 1000, scale=0.03), random(dtype, 202), activation=activation
    )
    x = random(dtype, 150, 1000)
    x[20] = torch.nan  # it must not reach the rows after it
    residual = random(dtype, 150, matrix.outputs)
    norm = random_norm(dtype, 1000)
    outputs = cpu.linear(x, matrix, norm, residual)
    logits = cpu.logits(x, matrix)
    for threads in (1, 3):
        other = CpuKernels(threads, cpu.level)
        for num_tokens in (*range(1, 15), 25, 129):
            rows = slice(21, 21 + num_tokens)
            assert_same_bits(other.linear(x[rows], matrix, norm, residual[rows]), outputs[rows])
            assert_same_bits(other.logits(x[rows], matrix), logits[rows])


def test_a_fused_norm_equals_a_separate_one(cpu, dtype):
    matrix = cpu.pack(random(dtype, 50, 72))
    x = random(dtype, 9, 72)
    norm = Norm(random(dtype, 72), 1e-6)
    assert_same_bits(cpu.linear(x, matrix, norm), cpu.linear(cpu.norm(x, norm), matrix))


@plain_and_gated
def test_compact_weights_give_the_bits_of_plain_ones(cpu, activation):
    weight = random(torch.bfloat16, 202, 1000, scale=0.03)
    # These values need patches. They lie at both ends, side by side, and two in one word.
    outliers = torch.tensor([1e-20, -3e4, 0, 1e9, torch.inf], dtype=torch.bfloat16)
    weight[0, :5] = outliers
    weight[-1, -4:] = outliers[:4]
    weight[40:44, 77] = outliers[:4]

    compact = cpu.pack(weight, activation=activation)
    plain = Packer(compact.lanes, use_compact=False).pack(weight, activation=activation)

    bits_per_value = 16 * compact.data.nbytes / plain.data.nbytes
    assert bits_per_value == (12 if "avx512" in cpu.level else 16)
    for num_tokens in (1, 5, 13, 150):
        x = random(torch.bfloat16, num_tokens, 1000)
        assert_same_bits(cpu.logits(x, compact), cpu.logits(x, plain))
    if not activation:
        assert_same_bits(cpu.embed(torch.arange(202), compact), weight)


@each_shape
@plain_and_gated
def test_inexact_weights_are_smaller_and_keep_two_digits(
    cpu, dtype, num_outputs, num_inputs, activation
):
    num_rows = 2 * num_outputs if activation else num_outputs
    weight = random(dtype, num_rows, num_inputs, scale=num_inputs**-0.5)
    bias = random(dtype, num_rows)
    x = random(dtype, 14, num_inputs)

    matrix = cpu.pack(weight, bias, activation=activation, exact=False)

    in_float32 = cpu.pack(weight.float(), activation=activation)
    assert matrix.data.nbytes <= in_float32.data.nbytes / 2
    float_matrix = REFERENCE.pack(weight.float(), bias.float(), activation=activation)
    expected = REFERENCE.linear(x.float(), float_matrix)
    assert (cpu.linear(x, matrix) - expected).norm() < 0.02 * expected.norm()
    with pytest.raises(ValueError, match="no embedding"):
        cpu.embed(torch.tensor([0]), matrix)
