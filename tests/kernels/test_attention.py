"""Attention on every back end. tests/gpu runs this file again, in Triton's interpreter."""

import os
from itertools import pairwise

import pytest
import torch

from splitflash.kernels.cpu import CpuKernels, levels
from tests.kernels.cases import (
    REFERENCE,
    Sequence,
    assert_close,
    assert_same_bits,
    attend,
    sequence,
)

INTERPRETED = ["interpreted"] if os.environ.get("TRITON_INTERPRET") == "1" else []
MASKS = [(True, None), (False, None), (True, 21), (False, 5)]


@pytest.fixture(params=["reference", *levels(), *INTERPRETED])
def kernels(request, dtype):
    if request.param == "reference":
        return REFERENCE
    if request.param != "interpreted":
        return CpuKernels(2, request.param)
    if dtype == torch.bfloat16:
        pytest.skip("the interpreter cannot multiply bfloat16")
    from splitflash.kernels.triton import Gpu, TritonKernels

    return TritonKernels(Gpu(multiprocessors=48, shared_bytes=227 << 10))


def ragged(dtype, **shape):
    sizes = [(1, 1, 0), (37, 140, 0), (0, 9, 0), (1, 128, 70), (8, 69, 61)]
    return [sequence(dtype, *size, **shape) for size in sizes]


@pytest.mark.parametrize(("causal", "window"), [*MASKS, (True, 1), (False, 1 << 40)])
def test_masks_match_the_reference(kernels, dtype, causal, window):
    sequences = ragged(dtype)
    actual = attend(kernels, sequences, causal, window)
    assert actual.dtype == dtype
    assert_close(actual, attend(REFERENCE, sequences, causal, window), roundings=2)


@pytest.mark.parametrize(
    ("heads", "num_kv_heads", "head_dim", "page_size"),
    [(2, 2, 8, 16), (5, 1, 22, 17), (9, 3, 64, 48), (2, 1, 80, 100), (1, 1, 256, 256)],
)
def test_shapes_match_the_reference(kernels, dtype, heads, num_kv_heads, head_dim, page_size):
    sequences = ragged(dtype, heads=heads, num_kv_heads=num_kv_heads, head_dim=head_dim)
    actual = attend(kernels, sequences, page_size=page_size)
    assert_close(actual, attend(REFERENCE, sequences), roundings=2)


def test_scores_far_apart_do_not_overflow(kernels, dtype):
    s = sequence(dtype, 3, 200)
    s.q *= 60
    actual, expected = attend(kernels, [s]), attend(REFERENCE, [s])
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)


def test_no_tokens(kernels, dtype):
    assert attend(kernels, [sequence(dtype, 0, 5)]).shape == (0, 6 * 32)


@pytest.mark.parametrize(("causal", "window"), MASKS)
def test_pages_do_not_change_a_bit(kernels, dtype, causal, window):
    sequences = [sequence(dtype, 9, 150), sequence(dtype, 1, 77, 30)]
    arena = attend(kernels, sequences, causal, window, placement="arena", page_size=256)
    assert arena.isfinite().all()
    for placement, page_size in (("scattered", 16), ("scattered", 40), ("ring", 16)):
        paged = attend(kernels, sequences, causal, window, placement=placement, page_size=page_size)
        assert_same_bits(paged, arena)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("head_dim", [22, 64])
def test_chunks_threads_and_company_do_not_change_a_bit(cpu, dtype, window, head_dim):
    s = sequence(dtype, 512, 530, 11, head_dim=head_dim)
    whole = attend(cpu, [s], window=window)
    cuts = [0, 1, 2, 10, 45, 46, 47, 110, 118, 300, 511, 512]
    chunks = [
        Sequence(s.q[begin:end], s.kv[: 18 + end], s.first_visible) for begin, end in pairwise(cuts)
    ]
    assert_same_bits(attend(CpuKernels(1, cpu.level), chunks, window=window), whole)
    many = CpuKernels(5, cpu.level)
    assert_same_bits(torch.cat([attend(many, [c], window=window) for c in chunks]), whole)


@pytest.mark.parametrize("causal", [True, False])
def test_a_query_depends_only_on_the_keys_that_it_sees(cpu, dtype, causal):
    s, window = sequence(dtype, 40, 150), 9
    whole = attend(cpu, [s], causal, window)
    for query in (0, 13, 18, 25, 39):
        position = 110 + query
        seen = slice(position - window + 1, position + (1 if causal else window))
        kv = torch.full_like(s.kv, torch.nan)
        kv[seen] = s.kv[seen]
        assert_same_bits(attend(cpu, [Sequence(s.q, kv)], causal, window)[query], whole[query])
