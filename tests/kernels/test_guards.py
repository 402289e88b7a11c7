"""Bad arguments raise, and the native code never follows them."""

from dataclasses import replace

import pytest
import torch

from splitflash.kernels.base import Norm, Rotary
from splitflash.kernels.cpu import CpuKernels
from tests.kernels.cases import LAYER, LAYERS, REFERENCE, assert_same_bits, lay_out, sequence

ROTARY = Rotary(torch.ones(40, 32), None, None)


@pytest.fixture
def paged():
    """Two slots of three pages, and five tokens."""
    return lay_out([sequence(torch.float32, 3, 40), sequence(torch.float32, 2, 20)], 16, "arena")


def spoiled(batch, field, index, value):
    tensor = getattr(batch, field).clone()
    tensor.view(-1)[index] = value
    return replace(batch, **{field: tensor})


@pytest.mark.parametrize("token", [-1, 97, 1 << 62])
def test_a_bad_token(cpu, token):
    with pytest.raises(IndexError, match=f"token {token} "):
        cpu.embed(torch.tensor([0, token]), cpu.pack(torch.ones(97, 8)))


@pytest.mark.parametrize(
    ("field", "value"),
    [("slot_mapping", -1), ("slot_mapping", 96), ("positions", -1), ("positions", 40)],
)
def test_rope_store_refuses_a_bad_index_before_it_writes(cpu, paged, field, value):
    _, cache, batch = paged
    before = cache.clone()
    with pytest.raises(IndexError):
        cpu.rope_store(torch.ones(5, 320), ROTARY, cache, LAYER, spoiled(batch, field, 4, value))
    assert_same_bits(cache, before)


@pytest.mark.parametrize(
    "change",
    [
        *[("request_slots", 1, value) for value in (-1, 2)],
        *[("block_table", 2, value) for value in (-1, 6)],
        *[("seq_lens", 0, value) for value in (-(1 << 63), 2, 49)],
        *[("first_visible", 0, value) for value in (-1, 38)],
        *[("query_start_loc", index, value) for index in range(3) for value in (-1, 6)],
    ],
    ids=str,
)
def test_attention_refuses_a_bad_index(cpu, paged, change):
    q, cache, batch = paged
    with pytest.raises(IndexError):
        cpu.attention(q, cache, LAYER, spoiled(batch, *change), True, None)


@pytest.mark.parametrize("layer", [-1, LAYERS])
def test_a_bad_layer(cpu, paged, layer):
    q, cache, batch = paged
    with pytest.raises(IndexError, match="layer"):
        cpu.attention(q, cache, layer, batch, True, None)
    with pytest.raises(IndexError, match="layer"):
        cpu.rope_store(torch.ones(5, 320), ROTARY, cache, layer, batch)


def test_pages_that_no_query_sees_may_be_missing(cpu, paged):
    q, cache, batch = paged
    freed = spoiled(batch, "block_table", [0, 1, 5], -1)
    assert_same_bits(
        cpu.attention(q, cache, LAYER, freed, True, 6),
        cpu.attention(q, cache, LAYER, batch, True, 6),
    )


def test_tensors_that_do_not_fit(cpu, paged):
    q, cache, batch = paged
    x, matrix = torch.ones(3, 8), cpu.pack(torch.ones(4, 8))
    calls = [
        lambda: cpu.linear(torch.ones(3, 7), matrix),
        lambda: cpu.linear(x.half(), matrix),
        lambda: cpu.linear(torch.ones(8, 3).T, matrix),
        lambda: cpu.linear(x.to("meta"), matrix),
        lambda: cpu.linear(x, matrix, Norm(torch.ones(7), 1e-5)),
        lambda: cpu.linear(x, matrix, residual=torch.ones(2, 4)),
        lambda: cpu.linear(x, REFERENCE.pack(torch.ones(4, 8))),
        lambda: cpu.pack(torch.ones(4, 8).double()),
        lambda: cpu.pack(torch.ones(4, 8), torch.ones(3)),
        lambda: cpu.embed(torch.tensor([0], dtype=torch.int32), matrix),
        lambda: cpu.rope_store(torch.ones(4, 320), ROTARY, cache, LAYER, batch),
        lambda: cpu.rope_store(torch.ones(5, 96), ROTARY, cache, LAYER, batch),
        lambda: cpu.attention(q[:4], cache, LAYER, batch, True, None),
        lambda: cpu.attention(q, cache, LAYER, batch, True, 0),
        lambda: cpu.attention(
            q, cache, LAYER, replace(batch, request_slots=batch.request_slots[:1]), True, None
        ),
        lambda: cpu.apply_top_k_top_p(x, torch.ones(2, dtype=torch.int64), torch.ones(3)),
        lambda: CpuKernels(0),
        lambda: CpuKernels(1, "sse9"),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()
