"""Routing, grouped products and quantized weights, on the native back end."""

from dataclasses import replace

import pytest
import torch

from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.ops import KINDS, random_weight
from splitflash.bench.gpu.sizes import QWEN3_8B
from splitflash.kernels.base import ExpertChoices, MoEGate
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.quantized import Quantized
from tests.kernels.cases import REFERENCE, assert_close, assert_same_bits, random


def weight_of(dtype, rows, inputs, kind):
    setup = CheckSetup(
        kernels=REFERENCE, open_device=None, device="cpu", dtype=dtype, shape=QWEN3_8B
    )
    return random_weight(setup, rows, inputs, kind)


@pytest.mark.parametrize("kind", [*KINDS[1:], (8, 16)], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_quantized_products_match_the_unpacked_weight(cpu, dtype, kind, gated):
    weight, x = weight_of(dtype, 74, 304, kind), random(dtype, 29, 304)
    matrix, exact = cpu.pack(weight, gated=gated), REFERENCE.pack(weight.unpacked(), gated=gated)
    assert_close(whole := cpu.linear(x, matrix), REFERENCE.linear(x.float(), exact))
    assert_same_bits(cpu.linear(x[5:6], matrix), whole[5:6])
    if not gated:
        assert_close(cpu.embed(torch.arange(74), matrix), exact.data)


def test_every_code_has_its_value(cpu):
    codes, one = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16), torch.ones(256)
    numbers = codes[:, 0] & 0x7F != 0x7F
    fp8 = Quantized(codes, one, None, 0, 8, torch.float32)
    values = cpu.logits(torch.eye(16), cpu.pack(fp8))[3]
    assert torch.equal(values[numbers], codes.view(torch.float8_e4m3fn)[numbers, 0].float())
    fp4 = Quantized(codes[:, :8], one, torch.full_like(codes[:, :1], 0x38), 16, 4, torch.float32)
    low, high = cpu.logits(torch.eye(16), cpu.pack(fp4))[:2]
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert low[:16].tolist() == high[::16].tolist() == sizes + [-size for size in sizes]


@pytest.mark.parametrize("groups", [None, (1, 1), (5, 2)])
@pytest.mark.parametrize("normalized", [False, True])
def test_routing_matches_the_reference(cpu, groups, normalized):
    router, logits = MoEGate(6, normalized), torch.randn(40, 35) * 3
    if groups:
        router = MoEGate(6, normalized, 2.5, torch.randn(35) / 4, *groups)
    ours, expected = cpu.route(logits, router), REFERENCE.route(logits, router)
    assert_same_bits(ours.ids, expected.ids)
    assert_close(ours.shares, expected.shares)
    assert_same_bits(cpu.route(logits[7:8], router).shares, ours.shares[7:8])
    hopeless = cpu.route(torch.full_like(logits, torch.nan), router).ids
    assert ((hopeless >= 0) & (hopeless < 35)).all()
    with pytest.raises(IndexError, match="choices"):
        cpu.route(logits, replace(router, chosen=36))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_experts_match_the_reference_in_any_company(cpu, dtype, kind):
    gate_up = [weight_of(dtype, 96, 80, kind) for _ in range(3)]
    down = [weight_of(dtype, 80, 48, kind) for _ in range(3)]
    x, routing = random(dtype, 50, 80), REFERENCE.route(torch.randn(50, 7), MoEGate(2, True))

    def run(ops, rows=slice(None)):
        matrices = ops.pack_experts(gate_up, gated=True), ops.pack_experts(down)
        return ops.experts(x[rows], ExpertChoices(*(part[rows] for part in routing)), *matrices, 2)

    whole, elsewhere = run(cpu), ((routing.ids < 2) | (routing.ids > 4)).all(dim=1)
    assert_close(whole, run(REFERENCE), roundings=8)
    assert elsewhere.any()
    assert not whole[elsewhere].any()
    assert_same_bits(run(CpuKernels(1, cpu.level), slice(9, 12)), whole[9:12])
