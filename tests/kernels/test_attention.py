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
    random_sequence,
)

BACK_ENDS = ["reference", *levels()]
if os.environ.get("TRITON_INTERPRET") == "1":
    BACK_ENDS.append("interpreted")

MASKS = [(True, None), (False, None), (True, 21), (False, 5)]  # (causal, window)


@pytest.fixture(params=BACK_ENDS)
def kernels(request, dtype):
    if request.param == "reference":
        return REFERENCE
    if request.param != "interpreted":
        return CpuKernels(threads=2, level=request.param)
    if dtype == torch.bfloat16:
        pytest.skip("the interpreter cannot multiply bfloat16")
    from splitflash.kernels.triton import Gpu, TritonKernels

    return TritonKernels(Gpu(multiprocessors=48, shared_bytes=227 << 10))


def ragged_sequences(dtype, **head_shape):
    return [
        random_sequence(dtype, query_len=1, seq_len=1, **head_shape),
        random_sequence(dtype, query_len=37, seq_len=140, **head_shape),
        random_sequence(dtype, query_len=0, seq_len=9, **head_shape),
        random_sequence(dtype, query_len=1, seq_len=128, first_visible=70, **head_shape),
        random_sequence(dtype, query_len=8, seq_len=69, first_visible=61, **head_shape),
    ]


@pytest.mark.parametrize(("causal", "window"), [*MASKS, (True, 1), (False, 1 << 40)])
def test_masks_match_the_reference(kernels, dtype, causal, window):
    sequences = ragged_sequences(dtype)
    actual = attend(kernels, sequences, causal, window)
    assert actual.dtype == dtype
    assert_close(actual, attend(REFERENCE, sequences, causal, window), roundings=2)


@pytest.mark.parametrize("window", [None, 21])
def test_a_scale_and_sinks_match_the_reference(kernels, dtype, window):
    sequences = ragged_sequences(dtype)
    # A sink may be far below every score, among them, or far above.
    options = {"scale": 0.6, "sinks": torch.tensor([-200.0, -3, 0, 4, 9, 200]), "window": window}
    actual = attend(kernels, sequences, **options)
    assert_close(actual, attend(REFERENCE, sequences, **options), roundings=2)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "page_size"),
    [
        (2, 2, 8, 16),
        (5, 1, 22, 17),
        (9, 3, 64, 48),
        (2, 1, 80, 100),
        (1, 1, 256, 256),
        (8, 2, 256, 16),
    ],
)
def test_shapes_match_the_reference(kernels, dtype, num_heads, num_kv_heads, head_dim, page_size):
    sequences = ragged_sequences(
        dtype, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim
    )
    actual = attend(kernels, sequences, page_size=page_size)
    assert_close(actual, attend(REFERENCE, sequences), roundings=2)


def test_scores_far_apart_do_not_overflow(kernels, dtype):
    sequence = random_sequence(dtype, query_len=3, seq_len=200)
    sequence.q *= 60
    expected = attend(REFERENCE, [sequence])
    torch.testing.assert_close(attend(kernels, [sequence]), expected, rtol=1e-2, atol=1e-3)


def test_no_queries_give_an_empty_result(kernels, dtype):
    sequence = random_sequence(dtype, query_len=0, seq_len=5, num_heads=6, head_dim=32)
    assert attend(kernels, [sequence]).shape == (0, 6 * 32)


@pytest.mark.parametrize(("causal", "window"), MASKS)
def test_page_size_and_placement_do_not_change_a_bit(kernels, dtype, causal, window):
    sequences = [
        random_sequence(dtype, query_len=9, seq_len=150),
        random_sequence(dtype, query_len=1, seq_len=77, first_visible=30),
    ]
    unpaged = attend(kernels, sequences, causal, window, placement="consecutive", page_size=256)
    assert unpaged.isfinite().all()
    for placement, page_size in (("scattered", 16), ("scattered", 40), ("ring", 16)):
        paged = attend(kernels, sequences, causal, window, placement=placement, page_size=page_size)
        assert_same_bits(paged, unpaged)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("head_dim", [22, 64])
def test_attention_is_batch_invariant_for_any_chunks_and_threads(cpu, dtype, window, head_dim):
    context_len = 18
    whole = random_sequence(dtype, 512, context_len + 512, first_visible=11, head_dim=head_dim)
    expected = attend(cpu, [whole], window=window)
    chunks = [
        Sequence(whole.q[start:end], whole.kv[: context_len + end], whole.first_visible)
        for start, end in pairwise([0, 1, 2, 10, 45, 46, 47, 110, 118, 300, 511, 512])
    ]

    one_thread = CpuKernels(1, cpu.level)
    assert_same_bits(attend(one_thread, chunks, window=window), expected)

    five_threads = CpuKernels(5, cpu.level)
    one_by_one = [attend(five_threads, [chunk], window=window) for chunk in chunks]
    assert_same_bits(torch.cat(one_by_one), expected)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 600), (False, 600)])
@pytest.mark.parametrize("sinks", [None, torch.tensor([-200.0, -3, 0, 4, 9, 200])])
def test_contexts_that_threads_share_keep_their_bits(cpu, dtype, causal, window, sinks):
    sequences = [
        random_sequence(dtype, query_len=8, seq_len=1540),  # three queries are past a boundary
        random_sequence(dtype, query_len=0, seq_len=2000),
        random_sequence(dtype, query_len=1, seq_len=1024, first_visible=600),
        random_sequence(dtype, query_len=3, seq_len=20),
    ]
    options = {"causal": causal, "window": window, "sinks": sinks}
    whole = attend(CpuKernels(1, cpu.level), sequences, **options)
    assert_close(whole, attend(REFERENCE, sequences, **options), roundings=2)
    assert_same_bits(attend(CpuKernels(5, cpu.level), sequences, **options), whole)


@pytest.mark.parametrize("causal", [True, False])
def test_a_query_depends_only_on_the_keys_that_it_sees(cpu, dtype, causal):
    context_len = 110
    window = 9
    sequence = random_sequence(dtype, query_len=40, seq_len=context_len + 40)
    expected = attend(cpu, [sequence], causal, window)
    for query in (0, 13, 18, 25, 39):
        position = context_len + query
        seen = slice(position - window + 1, position + (1 if causal else window))
        only_seen_kv = torch.full_like(sequence.kv, torch.nan)
        only_seen_kv[seen] = sequence.kv[seen]
        actual = attend(cpu, [Sequence(sequence.q, only_seen_kv)], causal, window)
        assert_same_bits(actual[query], expected[query])
