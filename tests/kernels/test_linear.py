import pytest
import torch

from splitflash.kernels.base import Norm
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.cpu.packing import Packer
from tests.kernels.cases import REFERENCE, assert_close, assert_same_bits, random, random_norm

SHAPES = [(1, 1), (97, 40), (40, 72), (33, 129), (192, 576)]


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_linear_matches_the_reference(cpu, dtype, outputs, inputs, gated, fused):
    weight = random(dtype, outputs * (1 + gated), inputs, scale=inputs**-0.5)
    bias = random(dtype, len(weight)) if fused else None
    norm = random_norm(dtype, inputs) if fused else None
    matrix = cpu.pack(weight, bias, gated=gated)
    exact = REFERENCE.pack(weight.float(), bias.float() if fused else None, gated=gated)
    assert (matrix.inputs, matrix.outputs, matrix.gated) == (inputs, outputs, gated)
    for rows in (0, 1, 4, 7, 29):
        x = random(dtype, rows, inputs)
        residual = random(dtype, rows, outputs) if fused else None
        normed = cpu.norm(x, norm) if fused else x
        actual = cpu.linear(x, matrix, norm, residual)
        assert actual.dtype == dtype
        assert_close(actual, REFERENCE.linear(normed.float(), exact, None, residual))


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_a_tied_head_embeds_and_gives_unrounded_logits(cpu, dtype, outputs, inputs):
    weight, x = random(dtype, outputs, inputs, scale=inputs**-0.5), random(dtype, 5, inputs)
    matrix, tokens = cpu.pack(weight), torch.randperm(outputs)
    assert_same_bits(cpu.embed(tokens, matrix), weight[tokens])
    assert cpu.embed(tokens[:0], matrix).shape == (0, inputs)
    logits = cpu.logits(x, matrix)
    assert logits.dtype == torch.float32
    assert_close(logits, x.float() @ weight.float().T)


@pytest.mark.parametrize("shape", [(0, 8), (1, 3), (3, 40), (50, 577)])
def test_norm_matches_the_reference(cpu, dtype, shape):
    x, norm = random(dtype, *shape, scale=30), random_norm(dtype, shape[1])
    assert_close(cpu.norm(x, norm), REFERENCE.norm(x, norm))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_in_torch(cpu, dtype):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # avx512_bf16 flushes subnormals to zero
        values = values[~(values.abs() < 1e-30)]
    factors = torch.tensor([[1.0], [1.5], [0.37], [3.0]], dtype=dtype)
    actual = cpu.linear(factors, cpu.pack(values[:, None]))
    expected = (factors.float() * values.float()).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_the_gate_survives_extreme_inputs(cpu):
    x = torch.tensor([-1e4, -100, -20, -1e-3, 0, 1e-3, 20, 100, 1e4])[:, None]
    actual = cpu.linear(x, cpu.pack(torch.ones(2, 1), gated=True))
    torch.testing.assert_close(actual, torch.nn.functional.silu(x) * x, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("gated", [False, True])
def test_a_row_does_not_depend_on_its_company_or_on_threads(cpu, dtype, gated):
    matrix = cpu.pack(random(dtype, 202, 1000, scale=0.03), random(dtype, 202), gated=gated)
    x, residual = random(dtype, 150, 1000), random(dtype, 150, matrix.outputs)
    x[20] = torch.nan
    norm = random_norm(dtype, 1000)
    whole, logits = cpu.linear(x, matrix, norm, residual), cpu.logits(x, matrix)
    for threads in (1, 3):
        other = CpuKernels(threads, cpu.level)
        for count in (*range(1, 15), 25, 129):
            rows = slice(21, 21 + count)
            assert_same_bits(other.linear(x[rows], matrix, norm, residual[rows]), whole[rows])
            assert_same_bits(other.logits(x[rows], matrix), logits[rows])


def test_a_fused_norm_equals_a_separate_one(cpu, dtype):
    matrix, x = cpu.pack(random(dtype, 50, 72)), random(dtype, 9, 72)
    norm = Norm(random(dtype, 72), 1e-6)
    assert_same_bits(cpu.linear(x, matrix, norm), cpu.linear(cpu.norm(x, norm), matrix))


@pytest.mark.parametrize("gated", [False, True])
def test_compact_weights_give_the_bits_of_plain_ones(cpu, gated):
    weight, plain = (
        random(torch.bfloat16, 202, 1000, scale=0.03),
        Packer(cpu._packer.lanes, use_compact=False),
    )
    # Values that need patches: at both ends, side by side, and in one word.
    odd = torch.tensor([1e-20, -3e4, 0, 1e9, torch.inf], dtype=torch.bfloat16)
    weight[0, :5], weight[-1, -4:], weight[40:44, 77] = odd, odd[:4], odd[:4]
    ours, theirs = cpu.pack(weight, gated=gated), plain.pack(weight, gated=gated)
    assert ours.data.nbytes / theirs.data.nbytes == (0.75 if "avx512" in cpu.level else 1)
    for rows in (1, 5, 13, 150):
        x = random(torch.bfloat16, rows, 1000)
        assert_same_bits(cpu.logits(x, ours), cpu.logits(x, theirs))
    if not gated:
        assert_same_bits(cpu.embed(torch.arange(202), ours), weight)


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("gated", [False, True])
def test_inexact_weights_are_rounded_to_eight_bits_by_row(cpu, dtype, outputs, inputs, gated):
    steps = torch.randint(-127, 128, (outputs * (1 + gated), inputs))
    steps[:, 0], steps[0] = 127, 0
    weight = (steps * 2.0 ** torch.randint(-12, -9, (len(steps), 1))).to(dtype)
    bias, x = random(dtype, len(weight)), random(dtype, 14, inputs)
    matrix = cpu.pack(weight, bias, gated=gated, exact=False)
    assert matrix.data.dtype == torch.int8
    exact = REFERENCE.pack(weight.float(), bias.float(), gated=gated)
    assert_close(cpu.linear(x, matrix), REFERENCE.linear(x.float(), exact))
    with pytest.raises(ValueError, match="no embedding"):
        cpu.embed(torch.tensor([0]), matrix)
