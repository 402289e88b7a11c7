"""Bad arguments raise an error, and the native code never follows them."""

from dataclasses import replace

import pytest
import torch

from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.interface import AttentionOptions, Norm, Rotary
from tests.kernels.cases import (
    LAYER,
    NUM_LAYERS,
    REFERENCE,
    assert_same_bits,
    paged_batch,
    random_sequence,
)

ROTARY = Rotary(torch.ones(40, 32), q_norm=None, k_norm=None)
QKV = torch.ones(5, 10 * 32)


@pytest.fixture
def batch():
    """Give five tokens of two sequences, each of which has three pages of 16."""
    sequences = [
        random_sequence(torch.float32, query_len=3, seq_len=40),
        random_sequence(torch.float32, query_len=2, seq_len=20),
    ]
    return paged_batch(sequences, page_size=16, placement="consecutive")


def with_entry(metadata, field, index, value):
    """Return the metadata with a value written into one of its flattened tensors."""
    tensor = getattr(metadata, field).clone()
    tensor.view(-1)[index] = value
    return replace(metadata, **{field: tensor})


def assert_each_raises_value_error(*calls):
    for call in calls:
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize("token_id", [-1, 97, 1 << 62])
def test_embed_refuses_a_token_outside_the_vocabulary(cpu, token_id):
    with pytest.raises(IndexError, match=f"token {token_id} "):
        cpu.embed(torch.tensor([0, token_id]), cpu.pack(torch.ones(97, 8)))


@pytest.mark.parametrize(
    ("field", "value"),
    [("slot_mapping", -1), ("slot_mapping", 96), ("positions", -1), ("positions", 40)],
)
def test_rope_store_refuses_a_bad_index_before_it_writes(cpu, batch, field, value):
    _, cache, metadata = batch
    cache_before = cache.clone()
    with pytest.raises(IndexError):
        cpu.rope_store(QKV, ROTARY, cache, LAYER, with_entry(metadata, field, -1, value))
    assert_same_bits(cache, cache_before)


@pytest.mark.parametrize(
    ("field", "index", "bad_values"),
    [
        ("request_slots", 1, [-1, 2]),
        ("block_table", 2, [-1, 6]),
        ("seq_lens", 0, [-(1 << 63), 2, 49]),
        ("first_visible", 0, [-1, 38]),
        ("query_start_loc", 0, [-1, 6]),
        ("query_start_loc", 1, [-1, 6]),
        ("query_start_loc", 2, [-1, 6]),
    ],
)
def test_attention_refuses_a_bad_index(cpu, batch, field, index, bad_values):
    q, cache, metadata = batch
    for value in bad_values:
        bad_metadata = with_entry(metadata, field, index, value)
        with pytest.raises(IndexError):
            cpu.attention(q, cache, LAYER, bad_metadata, AttentionOptions())


@pytest.mark.parametrize("layer", [-1, NUM_LAYERS])
def test_a_layer_that_the_cache_lacks_is_refused(cpu, batch, layer):
    q, cache, metadata = batch
    with pytest.raises(IndexError, match="layer"):
        cpu.attention(q, cache, layer, metadata, AttentionOptions())
    with pytest.raises(IndexError, match="layer"):
        cpu.rope_store(QKV, ROTARY, cache, layer, metadata)


def test_pages_that_no_query_sees_may_be_missing(cpu, batch):
    q, cache, metadata = batch
    # Two pages are behind the first sequence's window, and one is past the second's end.
    with_freed_pages = with_entry(metadata, "block_table", [0, 1, 5], -1)
    assert_same_bits(
        cpu.attention(q, cache, LAYER, with_freed_pages, AttentionOptions(window=6)),
        cpu.attention(q, cache, LAYER, metadata, AttentionOptions(window=6)),
    )


def test_products_refuse_tensors_that_do_not_fit(cpu):
    x = torch.ones(3, 8)
    weight = torch.ones(4, 8)
    matrix = cpu.pack(weight)
    assert_each_raises_value_error(
        lambda: cpu.linear(torch.ones(3, 7), matrix),
        lambda: cpu.linear(x.half(), matrix),
        lambda: cpu.linear(torch.ones(8, 3).T, matrix),
        lambda: cpu.linear(x.to("meta"), matrix),
        lambda: cpu.linear(x, matrix, Norm(torch.ones(7), 1e-5)),
        lambda: cpu.linear(x, matrix, residual=torch.ones(2, 4)),
        lambda: cpu.linear(x, REFERENCE.pack(weight)),
        lambda: cpu.pack(weight.double()),
        lambda: cpu.pack(weight, bias=torch.ones(3)),
        lambda: cpu.embed(torch.tensor([0], dtype=torch.int32), matrix),
    )


def test_attention_refuses_tensors_that_do_not_fit(cpu, batch):
    q, cache, metadata = batch
    one_slot_short = replace(metadata, request_slots=metadata.request_slots[:1])
    assert_each_raises_value_error(
        lambda: cpu.rope_store(QKV[:4], ROTARY, cache, LAYER, metadata),
        lambda: cpu.rope_store(torch.ones(5, 3 * 32), ROTARY, cache, LAYER, metadata),
        lambda: cpu.attention(q[:4], cache, LAYER, metadata, AttentionOptions()),
        lambda: cpu.attention(q, cache, LAYER, metadata, AttentionOptions(window=0)),
        lambda: cpu.attention(q, cache, LAYER, one_slot_short, AttentionOptions()),
    )


def test_a_kv_cache_and_a_per_token_cache_cannot_be_confused(cpu, batch):
    q, kv_cache, metadata = batch
    per_token_cache = torch.zeros(6, 2, 16, 32)
    cpu.attention(q, kv_cache, LAYER, metadata, AttentionOptions())
    with pytest.raises(ValueError, match="per-token cache"):
        cpu.load_hidden_states(8, kv_cache, metadata)
    with pytest.raises(ValueError, match="KV cache"):
        cpu.attention(q, per_token_cache, LAYER, metadata, AttentionOptions())


def test_top_k_needs_a_value_for_each_row(cpu):
    with pytest.raises(ValueError, match="shape"):
        cpu.apply_top_k_top_p(torch.ones(3, 8), torch.ones(2, dtype=torch.int64), torch.ones(3))


def test_the_back_end_needs_a_thread_and_a_level_that_runs_here(cpu):
    with pytest.raises(ValueError, match="threads"):
        CpuKernels(threads=0, level=cpu.level)
    with pytest.raises(ValueError, match="sse9"):
        CpuKernels(threads=1, level="sse9")
