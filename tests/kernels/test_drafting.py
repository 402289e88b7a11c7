"""The ops that only drafters use, on the native back end."""

from dataclasses import replace

import pytest
import torch

from splitflash.kernels.interface import Shortlist
from tests.kernels.cases import (
    REFERENCE,
    assert_close,
    assert_same_bits,
    paged_batch,
    random,
    random_sequence,
)

PAGE_SIZE = 16
NUM_PARTS = 2
PART_DIM = 64


def per_token_batch(dtype, sequences):
    """Return a per-token cache with random contents, and the sequences' metadata."""
    _, kv_cache, metadata = paged_batch(sequences, PAGE_SIZE)
    return random(dtype, len(kv_cache), NUM_PARTS, PAGE_SIZE, PART_DIM), metadata


def stored_states(cache, width):
    """Return `[page, token, width]`, without the last part's padding, which may hold anything."""
    return cache.transpose(1, 2).flatten(2)[..., :width].clone()


def test_join_matches_the_reference(cpu, dtype):
    parts = [random(dtype, 40, width) for width in (3, 64, 1)]
    assert_same_bits(cpu.concat_columns(parts), REFERENCE.concat_columns(parts))


@pytest.mark.parametrize("width", [1, 70, NUM_PARTS * PART_DIM])
def test_hidden_states_are_stored_and_loaded_as_in_the_reference(cpu, dtype, width):
    sequences = [
        random_sequence(dtype, query_len=3, seq_len=35),
        random_sequence(dtype, query_len=1, seq_len=17, first_visible=16),
        random_sequence(dtype, query_len=20, seq_len=20),
        random_sequence(dtype, query_len=1, seq_len=9, first_visible=7),
    ]
    cache, metadata = per_token_batch(dtype, sequences)
    expected_cache = cache.clone()
    states = random(dtype, len(metadata.positions), width)

    assert_same_bits(
        cpu.load_hidden_states(width, cache, metadata),
        REFERENCE.load_hidden_states(width, expected_cache, metadata),
    )
    assert_same_bits(
        cpu.store_hidden_states(states, cache, metadata),
        REFERENCE.store_hidden_states(states, expected_cache, metadata),
    )
    assert_same_bits(stored_states(cache, width), stored_states(expected_cache, width))

    one_position_later = replace(metadata, positions=metadata.positions + 1)
    first_states = states[metadata.query_start_loc[:-1]]
    assert_same_bits(cpu.load_hidden_states(width, cache, one_position_later), first_states)


def test_a_state_wider_than_the_cache_is_refused(cpu):
    cache, metadata = per_token_batch(torch.float32, [random_sequence(torch.float32, 3, 35)])
    with pytest.raises(IndexError, match="width"):
        cpu.load_hidden_states(NUM_PARTS * PART_DIM + 1, cache, metadata)


@pytest.mark.parametrize("field", ["block_table", "slot_mapping", "request_slots", "positions"])
def test_store_hidden_states_refuses_a_bad_index(cpu, field):
    cache, metadata = per_token_batch(torch.float32, [random_sequence(torch.float32, 3, 35)])
    out_of_range = replace(metadata, **{field: getattr(metadata, field) + 99})
    with pytest.raises(IndexError):
        cpu.store_hidden_states(torch.ones(3, 8), cache, out_of_range)


def test_shortlist_logits_match_the_reference(cpu, dtype):
    vocab_size = 300
    num_common = 50
    head = random(dtype, vocab_size, 40, scale=0.1)
    own_ids = num_common + torch.randperm(vocab_size - num_common)[:30].view(3, 10)
    own_ids[0, ::2] = 0  # free entries
    x = random(dtype, 6, 40)
    request_slots = torch.tensor([2, 0])
    shortlist = Shortlist(cpu.pack(head[:num_common]), own_ids, head[own_ids], vocab_size)
    reference_shortlist = replace(shortlist, common=REFERENCE.pack(head[:num_common]))

    actual = cpu.shortlist_logits(x, shortlist, request_slots)

    expected = REFERENCE.shortlist_logits(x, reference_shortlist, request_slots)
    assert_close(actual.to(dtype), expected)
    with pytest.raises(IndexError, match="request slot"):
        cpu.shortlist_logits(x, shortlist, request_slots + 1)
    with pytest.raises(IndexError, match="token"):
        cpu.shortlist_logits(x, replace(shortlist, ids=own_ids + vocab_size), request_slots)


@pytest.mark.parametrize("vocab_size", [1, 97, 49152])
def test_peak_probability_matches_the_reference(cpu, vocab_size):
    spreads = torch.tensor([[0], [1], [5], [100]])
    scores = torch.randn(4, vocab_size) * spreads
    assert_close(cpu.peak_probability(scores), REFERENCE.peak_probability(scores))


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("kernel_size", "group_size"), [(2, 16), (2, 64), (3, 5), (7, 1)])
def test_convolve_blocks_matches_the_reference(cpu, dtype, kernel_size, group_size, has_residual):
    num_groups = 3
    x = random(dtype, 4, 5, num_groups * group_size)
    residual = random(dtype, *x.shape) if has_residual else None
    base_kernel = torch.randn(kernel_size, x.shape[2])
    # DFlash 2 passes one of the two kernels that a projection gives for each token.
    dynamic_kernel = torch.randn(20, 2, kernel_size, num_groups)[:, 1]

    actual = cpu.convolve_blocks(x, base_kernel, dynamic_kernel, residual)

    assert_close(actual, REFERENCE.convolve_blocks(x, base_kernel, dynamic_kernel, residual))
    with pytest.raises(ValueError, match="does not fit"):
        cpu.convolve_blocks(x, base_kernel, dynamic_kernel[1:])


@pytest.mark.parametrize(("vocab_size", "count"), [(1, 1), (97, 97), (97, 5), (49152, 32)])
def test_top_logits_match_the_reference(cpu, vocab_size, count):
    rising = torch.arange(vocab_size).float()
    logits = torch.stack([rising, -rising, rising[torch.randperm(vocab_size)]])
    actual_logits, actual_ids = cpu.top_logits(logits, count)
    expected_logits, expected_ids = REFERENCE.top_logits(logits, count)
    assert_same_bits(actual_logits, expected_logits)
    assert actual_ids.tolist() == expected_ids.tolist()


def test_top_logits_are_of_distinct_tokens_whatever_the_row_holds(cpu):
    logits = torch.tensor([[torch.nan], [-torch.inf], [0.0]]).repeat(1, 40)
    logits[:, 33] = 1
    _, token_ids = cpu.top_logits(logits, 3)
    assert token_ids.tolist() == [[33, 0, 1]] * 3
    with pytest.raises(IndexError, match="number of top logits"):
        cpu.top_logits(logits, 41)
