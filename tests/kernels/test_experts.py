"""Routing, experts and quantized weights on the native back end."""

from dataclasses import replace

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.ops import FP8_BLOCKS, KINDS, MXFP4, random_weight
from splitflash.bench.gpu.sizes import QWEN3_8B
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.interface import Activation, ExpertChoices, MoEGate
from splitflash.kernels.quantized import Quantized, WeightFormat
from tests.kernels.cases import REFERENCE, assert_close, assert_same_bits, random, random_norm

E4M3_ONE = 0x38


def random_cpu_weight(dtype, num_rows, num_inputs, kind):
    setup = CheckSetup(
        kernels=REFERENCE, open_device=None, device="cpu", dtype=dtype, shape=QWEN3_8B
    )
    return random_weight(setup, num_rows, num_inputs, kind)


def kind_id(kind):
    return f"{kind.format.name}-{kind.group}" if kind else "plain"


@pytest.mark.parametrize("kind", [*filter(None, KINDS), FP8_BLOCKS._replace(group=16)], ids=kind_id)
@pytest.mark.parametrize("activation", [None, Activation.SILU])
def test_quantized_products_match_the_unpacked_weight(cpu, dtype, kind, activation):
    weight = random_cpu_weight(dtype, 74, 320 if kind == MXFP4 else 304, kind)
    x = random(dtype, 29, weight.shape[1])
    matrix = cpu.pack(weight, activation=activation)
    unpacked = REFERENCE.pack(weight.unpacked(), activation=activation)

    outputs = cpu.linear(x, matrix)

    assert_close(outputs, REFERENCE.linear(x.float(), unpacked))
    assert_same_bits(cpu.linear(x[5:6], matrix), outputs[5:6])
    if not activation:
        assert_close(cpu.embed(torch.arange(74), matrix), unpacked.data)


def test_every_fp8_code_has_its_value(cpu):
    every_code = torch.arange(256, dtype=torch.uint8)
    codes = every_code[:, None].repeat(1, 16)
    weight = Quantized(
        codes, torch.ones(256), scales=None, group=0, format=WeightFormat.FP8, dtype=torch.float32
    )
    actual = cpu.logits(torch.eye(16), cpu.pack(weight))[3]
    expected = every_code.view(torch.float8_e4m3fn).float()
    is_number = ~expected.isnan()
    assert torch.equal(actual[is_number], expected[is_number])


def test_every_fp4_code_has_its_value_in_both_halves_of_a_byte(cpu):
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 8)
    scales = torch.full((256, 1), E4M3_ONE, dtype=torch.uint8)
    weight = Quantized(
        codes, torch.ones(256), scales, group=16, format=WeightFormat.NVFP4, dtype=torch.float32
    )
    low_halves, high_halves = cpu.logits(torch.eye(16), cpu.pack(weight))[:2]
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    expected = magnitudes + [-magnitude for magnitude in magnitudes]
    assert low_halves[:16].tolist() == expected
    assert high_halves[::16].tolist() == expected


def test_mxfp4_has_the_values_that_transformers_unpacks(cpu):
    blocks = torch.randint(256, (1, 70, 3, 16), dtype=torch.uint8)
    scales = torch.randint(60, 200, (1, 70, 3), dtype=torch.uint8)  # far beyond float16's range
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0]  # [input, row]
    codes = blocks[0].flatten(1)
    weight = Quantized(
        codes, torch.ones(70), scales[0], group=32, format=WeightFormat.MXFP4, dtype=torch.float32
    )
    assert torch.equal(weight.unpacked().T, expected)
    assert torch.equal(cpu.logits(torch.eye(96), cpu.pack(weight)), expected)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sigmoid in groups"])
@pytest.mark.parametrize("normalized", [False, True])
def test_routing_matches_the_reference(cpu, scoring, normalized):
    num_experts = 35
    logits = torch.randn(40, num_experts) * 3
    gate = MoEGate(top_k=6, normalized=normalized)
    if scoring == "softmax":
        gate = replace(gate, expert_scales=torch.rand(num_experts))
    else:
        gate = replace(gate, scale=2.5, bias=torch.randn(num_experts) / 4)
    if scoring == "sigmoid in groups":
        gate = replace(gate, num_groups=5, num_groups_chosen=2)

    actual = cpu.route(logits, gate)

    expected = REFERENCE.route(logits, gate)
    assert_same_bits(actual.ids, expected.ids)
    assert_close(actual.weights, expected.weights)
    assert_same_bits(cpu.route(logits[7:8], gate).weights, actual.weights[7:8])
    ids_from_nan = cpu.route(torch.full_like(logits, torch.nan), gate).ids
    assert ((ids_from_nan >= 0) & (ids_from_nan < num_experts)).all()
    with pytest.raises(IndexError, match="choices"):
        cpu.route(logits, replace(gate, top_k=num_experts + 1))


@pytest.mark.parametrize("kind", KINDS, ids=kind_id)
@pytest.mark.parametrize("extras", [False, True], ids=["bare", "with biases and a norm"])
def test_experts_match_the_reference_and_are_batch_invariant(cpu, dtype, kind, extras):
    local_experts = range(2, 5)  # of seven
    gate_ups = [random_cpu_weight(dtype, 128, 96, kind) for _ in local_experts]
    downs = [random_cpu_weight(dtype, 96, 64, kind) for _ in local_experts]
    x = random(dtype, 50, 96)
    gate_up_biases = random(dtype, 3, 128) if extras else None
    down_biases = random(dtype, 3, 96) if extras else None
    norm = random_norm(dtype, 96) if extras else None
    ids, shares = REFERENCE.route(torch.randn(50, 7), MoEGate(top_k=2, normalized=True))

    def run_experts(kernels, tokens=slice(None)):
        gate_up = kernels.pack_experts(gate_ups, gate_up_biases, activation=Activation.SILU)
        down = kernels.pack_experts(downs, down_biases)
        choices = ExpertChoices(ids[tokens], shares[tokens])
        return kernels.experts(x[tokens], choices, gate_up, down, local_experts.start, norm)

    outputs = run_experts(cpu)

    assert_close(outputs, run_experts(REFERENCE), roundings=8)
    has_no_local_expert = ((ids < local_experts.start) | (ids >= local_experts.stop)).all(dim=1)
    assert has_no_local_expert.any()
    assert not outputs[has_no_local_expert].any()
    assert_same_bits(run_experts(CpuKernels(1, cpu.level), slice(9, 12)), outputs[9:12])
