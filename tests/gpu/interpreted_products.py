"""Compares the interpreted products with exact ones, on each path and in each format.

test_interpreted.py runs this with pytest, in a process of its own that has TRITON_INTERPRET=1.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from splitflash.bench.gpu.ops import (
    FP8,
    FP8_BLOCKS,
    INT4,
    INT4_ASYMMETRIC,
    INT8,
    INT8_BY_CHANNEL,
    MXFP4,
    NVFP4,
    random_weight,
)
from splitflash.kernels.interface import ExpertChoices
from splitflash.kernels.quantized import Fp8Activations, Quantized, WeightFormat, join_nibbles
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.reference.linear import round_to_fp8
from splitflash.kernels.triton.fp8 import quantize
from splitflash.kernels.triton.launching import Gpu, launch
from splitflash.kernels.triton.unpacking import dequantize
from tests.gpu.interpreter import interpreted_kernels

STATIC = Fp8Activations(scale=0.004)  # it clips values beyond 1.8
BY_TOKEN = Fp8Activations()
BY_GROUP = Fp8Activations(group=128)
INTEGER_KINDS = {
    "INT8": INT8,
    "INT8 channels": INT8_BY_CHANNEL,
    "INT8 asymmetric": INT8._replace(group=64, has_zero_points=True),
    "INT4": INT4,
    "INT4 asymmetric": INT4_ASYMMETRIC,
    "INT4 asymmetric channels": INT4_ASYMMETRIC._replace(group=0),
    "INT4 long groups": INT4_ASYMMETRIC._replace(group=512),  # longer than any tile
}
FORMATS = {
    **{name: (kind, None) for name, kind in INTEGER_KINDS.items()},
    "FP8": (FP8, None),
    "FP8 blocks": (FP8_BLOCKS, None),
    "NVFP4": (NVFP4, None),
    "MXFP4": (MXFP4, None),
    "static": (FP8, STATIC),
    "by token": (FP8, BY_TOKEN),
    "by group": (FP8_BLOCKS, BY_GROUP),
    "blocks by token": (FP8_BLOCKS._replace(group=64), BY_TOKEN),
    "channels by group": (FP8, Fp8Activations(group=32)),
}


class Calls(TorchFunctionMode):
    """Records the launches, and stands in for the scaled product that only a GPU has."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is launch:
            self.names.append(args[0].__name__)
        if func is torch._scaled_mm:
            self.names.append("scaled_mm")
            return scaled_mm_as_on_cuda(*args, **kwargs)
        return func(*args, **kwargs or {})


def scaled_mm_as_on_cuda(a, b, a_scales, b_scales, bias=None, *, out_dtype):
    """Require the layouts that torch requires, for scales by row or by 128 inputs."""
    (num_rows, num_inputs), num_outputs = a.shape, b.shape[1]
    num_groups = len(b_scales)
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert a_scales.dtype == b_scales.dtype == torch.float32
    assert num_inputs % 16 == num_outputs % 16 == 0
    assert all(tensor.is_contiguous() for tensor in (a, b.T, a_scales.T, b_scales))
    assert (a_scales.shape, b_scales.shape) == ((num_rows, num_groups), (num_groups, num_outputs))
    assert num_groups == 1 or (num_inputs == 128 * num_groups and num_rows % 4 == 0)
    group = num_inputs // num_groups
    a = a.float() * a_scales.repeat_interleave(group, dim=1)
    b = b.float() * b_scales.repeat_interleave(group, dim=0)
    return (a @ b + (0 if bias is None else bias)).to(out_dtype)


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


def weight_of(name, num_outputs, num_inputs, dtype):
    kind, activations = FORMATS[name]
    weight = random_weight(
        SimpleNamespace(device="cpu", dtype=dtype), num_outputs, num_inputs, kind
    )
    return replace(weight, activations=activations)


def assert_close(actual, expected, dtype):
    """Allow two roundings, which is far less than FP8 activations change."""
    tolerance = (2e-6 + 1.5 * torch.finfo(dtype).eps) * float(expected.abs().max())
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=0)


def check_linear(kernels, weight, num_rows):
    """Return the names of the calls that the product made."""
    num_outputs, num_inputs = weight.shape
    x = torch.randn(num_rows, num_inputs).to(weight.dtype)
    bias = torch.randn(num_outputs).to(weight.dtype)
    with Calls() as calls:
        actual = kernels.linear(x, kernels.pack(weight, bias))
    if kernels.fp8_activations and weight.activations:
        x = round_to_fp8(x, weight.activations)
    assert actual.dtype == weight.dtype
    assert_close(actual, x.float() @ weight.unpacked().T + bias, weight.dtype)
    return calls.names


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", FORMATS)
def test_each_tile_gives_the_exact_product(name, capability, dtype):
    kernels = interpreted_kernels(capability)
    weight = weight_of(name, 70, 160, dtype)
    for num_rows in (3, 33, 131) if dtype == torch.bfloat16 else (3,):
        names = check_linear(kernels, weight, num_rows)
        assert "product" in names
        assert ("quantize_rows" in names) == (capability == 90 and bool(weight.activations))


@pytest.mark.parametrize("name", ["static", "by token"])
def test_sm89_adds_up_the_steps_of_an_fp8_product_itself(name):
    weight = weight_of(name, 70, 300, torch.bfloat16)
    assert "quantize_rows" in check_linear(interpreted_kernels(89), weight, 33)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("kind", [FP8, NVFP4, MXFP4], ids=lambda kind: kind.format.name)
@pytest.mark.parametrize("num_bytes", [16, 32])  # MXFP4 has one scale for a row, and then two
def test_every_code_and_scale_is_decoded_exactly(num_bytes, kind, capability, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(-1, num_bytes)
    scales = None
    if kind == FP8:
        codes[codes & 0x7F == 0x7F] = 0  # these two are NaN
    else:
        scales = torch.arange(127 if kind == NVFP4 else 253, dtype=torch.uint8)
        codes = codes.repeat(num_bytes, 1)[: len(scales)]
        scales = scales[:, None].repeat(1, 2 * num_bytes // kind.group)
    weight = Quantized(codes, torch.ones(len(codes)), scales, kind.group, kind.format, dtype)
    kernels = interpreted_kernels(capability)
    actual = kernels.logits(torch.eye(weight.shape[1], dtype=dtype), kernels.pack(weight))
    assert torch.equal(actual.T, weight.unpacked())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weight_format", [WeightFormat.INT8, WeightFormat.INT4], ids=repr)
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_every_integer_code_and_zero_point_is_decoded_exactly(
    has_zero_points, weight_format, dtype
):
    """Each row has every code, and each group meets every zero point in some row."""
    num_codes = 2**weight_format.bits
    num_inputs = 256
    group = 32
    rows = torch.arange(num_codes)[:, None]
    inputs = torch.arange(num_inputs)
    # The second term moves each 4-bit code through both halves of a byte.
    codes = ((inputs + inputs // num_codes) % num_codes).byte().repeat(num_codes, 1)
    zero_points = ((rows + inputs[::group] // group) % num_codes).byte()
    scales = torch.rand(zero_points.shape)  # only float32 holds these
    weight = Quantized(
        join_nibbles(codes) if weight_format is WeightFormat.INT4 else codes,
        torch.ones(num_codes),
        scales,
        group,
        weight_format,
        dtype,
        zero_points=zero_points if has_zero_points else None,
    )
    kernels = interpreted_kernels()

    actual = kernels.logits(torch.eye(num_inputs, dtype=dtype), kernels.pack(weight))

    assert torch.equal(actual.T, weight.unpacked())
    assert torch.equal(dequantize(weight, Gpu(4, 227 << 10)), weight.unpacked().to(dtype))


@pytest.mark.parametrize("activations", [STATIC, BY_TOKEN, BY_GROUP], ids=str)
@pytest.mark.parametrize("width", [300, 4400])  # the second takes two blocks
def test_activations_get_the_references_codes(activations, width):
    interpreted_kernels()
    x = (torch.randn(5, width) * torch.tensor([1, 0, 1e-4, 300, 1])[:, None]).bfloat16()
    x[4, -1] = 50
    codes, scales, group = quantize(x, activations)
    values = codes.float() * scales.T.repeat_interleave(group or width, dim=1)[:, :width]
    assert torch.equal(values, round_to_fp8(x, activations))


@pytest.mark.parametrize("name", ["NVFP4", "FP8 blocks", "by token", "by group", *INTEGER_KINDS])
def test_a_small_batch_splits_the_depth(name):
    kernels = interpreted_kernels()
    weight = weight_of(name, 40, 13 * 128 + 32, torch.bfloat16)
    assert "sum_splits" in check_linear(kernels, weight, 2)
    assert "sum_splits" not in check_linear(kernels, weight, 65)


@pytest.mark.parametrize(
    ("name", "capability", "cuda", "num_inputs", "goes_to_torch"),
    [
        ("static", 89, "12.8", 48, True),
        ("by token", 100, "13.0", 48, True),
        ("by token", 90, "13.0", 40, False),
        ("by group", 90, "13.0", 256, True),
        ("by group", 90, "13.0", 144, False),
        ("by group", 90, "12.8", 256, False),
        ("by group", 100, "13.0", 256, False),
        ("blocks by token", 90, "13.0", 256, False),
    ],
)
def test_a_large_fp8_batch_goes_to_torch_if_it_can(
    monkeypatch, name, capability, cuda, num_inputs, goes_to_torch
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    weight = weight_of(name, 32, num_inputs, torch.bfloat16)
    names = check_linear(interpreted_kernels(capability), weight, 65)
    assert names == ["quantize_rows", "scaled_mm" if goes_to_torch else "product"]


@pytest.mark.parametrize("name", ["FP8", "FP8 blocks", "NVFP4", "MXFP4"])
def test_a_prompt_dequantizes_a_weight_once_for_cublas(name):
    weight = weight_of(name, 19, 288, torch.bfloat16)
    assert check_linear(interpreted_kernels(), weight, 257) == ["dequantize_weight"]


@pytest.mark.parametrize("name", INTEGER_KINDS)
@pytest.mark.parametrize("num_inputs", [2, 30, 66, 120, 184, 1016])
def test_integers_take_any_even_number_of_inputs(name, num_inputs):
    """With groups of 32, the widths give rounds of one, two and four steps. The last is split."""
    kernels = interpreted_kernels()
    weight = weight_of(name, 19, num_inputs, torch.bfloat16)
    assert "product" in check_linear(kernels, weight, 3)
    assert check_linear(kernels, weight, 257) == ["dequantize_weight"]


@pytest.mark.parametrize("name", ["INT8", "INT8 channels", "INT4 asymmetric"])
def test_large_float16_inputs_meet_tiny_factors_and_scales(name):
    """float16 holds neither these sums before their factors, nor the weights after them."""
    weight = weight_of(name, 19, 256, torch.float16)
    scales = weight.scales.float()
    scales[::2] *= 1e-9
    weight = replace(weight, scales=scales, factors=weight.factors * 1e-12)
    x = (torch.rand(3, 256) * 60_000).half()
    kernels = interpreted_kernels()

    actual = kernels.logits(x, kernels.pack(weight))

    magnitudes = x.float() @ weight.unpacked().abs().T
    assert ((actual - x.float() @ weight.unpacked().T).abs() <= 1e-6 * magnitudes).all()


def test_int8_never_takes_an_fp8_path():
    weight = replace(weight_of("INT8 channels", 32, 128, torch.bfloat16), activations=BY_TOKEN)
    kernels = interpreted_kernels()
    with Calls() as calls:
        kernels.linear(torch.randn(65, 128).bfloat16(), kernels.pack(weight))
    assert calls.names == ["product"]


def test_the_setting_keeps_a_checkpoint_weight_only():
    kernels = interpreted_kernels(fp8_activations=False)
    assert check_linear(kernels, weight_of("static", 32, 128, torch.bfloat16), 65) == ["product"]


@pytest.mark.parametrize("name", ["MXFP4", "static", "by token", "by group", *INTEGER_KINDS])
@pytest.mark.parametrize(("num_tokens", "hidden_size"), [(1, 1024), (40, 160)])
def test_experts_are_right_when_one_gets_every_token(name, num_tokens, hidden_size):
    """The tiles expect an even share of 64 experts, so this one's programs take several each."""
    dtype = torch.float16
    ups = [weight_of(name, 32, hidden_size, dtype) for _ in range(2)]
    downs = [weight_of(name, 48, 32, dtype) for _ in range(2)]
    x = torch.randn(num_tokens, hidden_size).to(dtype)
    ids = torch.stack([torch.full([num_tokens], 5), torch.randint(3, 5, [num_tokens])], dim=1)
    choices = ExpertChoices(ids, torch.rand(num_tokens, 2))

    def run(kernels):
        matrices = map(kernels.pack_experts, (ups, downs))
        return kernels.experts(x, choices, *matrices, first_expert=4, num_experts=64)

    with Calls() as calls:
        actual = run(interpreted_kernels())
    assert ("sum_splits" in calls.names) == (num_tokens == 1)
    assert_close(actual, run(ReferenceKernels(fp8_activations=True)), dtype)
