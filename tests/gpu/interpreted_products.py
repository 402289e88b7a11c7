"""Compares the interpreted products with exact ones, on each path and in each format.

test_interpreted.py runs this with pytest, in a process of its own that has TRITON_INTERPRET=1.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from splitflash.bench.gpu.ops import random_weight
from splitflash.kernels.interface import ExpertChoices
from splitflash.kernels.quantized import Fp8Activations, Quantized
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.reference.linear import round_to_fp8
from splitflash.kernels.triton.fp8 import quantize
from splitflash.kernels.triton.launching import launch
from tests.gpu.interpreter import interpreted_kernels

STATIC = Fp8Activations(scale=0.004)  # it clips values beyond 1.8
BY_TOKEN = Fp8Activations()
BY_GROUP = Fp8Activations(group=128)
FORMATS = {
    "FP8": ((8, 0), None),
    "FP8 blocks": ((8, 128), None),
    "NVFP4": ((4, 16), None),
    "MXFP4": ((4, 32), None),
    "static": ((8, 0), STATIC),
    "by token": ((8, 0), BY_TOKEN),
    "by group": ((8, 128), BY_GROUP),
    "blocks by token": ((8, 64), BY_TOKEN),
    "channels by group": ((8, 0), Fp8Activations(group=32)),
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
@pytest.mark.parametrize(("bits", "group"), [(8, 0), (4, 16), (4, 32)])
def test_every_code_and_scale_is_decoded_exactly(bits, group, capability, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    scales = None
    if bits == 8:
        codes[codes & 0x7F == 0x7F] = 0  # these two are NaN
    else:
        scales = torch.arange(127 if group == 16 else 253, dtype=torch.uint8)
        codes = codes.repeat(16, 1)[: len(scales)]
        scales = scales[:, None].repeat(1, 32 // group)
    weight = Quantized(codes, torch.ones(len(codes)), scales, group, bits, dtype)
    kernels = interpreted_kernels(capability)
    actual = kernels.logits(torch.eye(weight.shape[1], dtype=dtype), kernels.pack(weight))
    assert torch.equal(actual.T, weight.unpacked())


@pytest.mark.parametrize("activations", [STATIC, BY_TOKEN, BY_GROUP], ids=str)
@pytest.mark.parametrize("width", [300, 4400])  # the second takes two blocks
def test_activations_get_the_references_codes(activations, width):
    interpreted_kernels()
    x = (torch.randn(5, width) * torch.tensor([1, 0, 1e-4, 300, 1])[:, None]).bfloat16()
    x[4, -1] = 50
    codes, scales, group = quantize(x, activations)
    values = codes.float() * scales.T.repeat_interleave(group or width, dim=1)[:, :width]
    assert torch.equal(values, round_to_fp8(x, activations))


@pytest.mark.parametrize("name", ["NVFP4", "FP8 blocks", "by token", "by group"])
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


def test_the_setting_keeps_a_checkpoint_weight_only():
    kernels = interpreted_kernels(fp8_activations=False)
    assert check_linear(kernels, weight_of("static", 32, 128, torch.bfloat16), 65) == ["product"]


@pytest.mark.parametrize("name", ["MXFP4", "static", "by token", "by group"])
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
