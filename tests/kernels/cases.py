"""Builds random sequences and the caches that hold them, and compares results."""

from dataclasses import dataclass

import torch

from splitflash.kernels.interface import AttentionMetadata, AttentionOptions, Norm, Rotary
from splitflash.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
NUM_LAYERS = 2
LAYER = 1  # the layer of a cache that the tests use


def random(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def random_norm(dtype, width):
    return Norm((torch.rand(width) + 0.5).to(dtype), 1e-5)


def random_rotary(dtype, head_dim, *, rotary_dim=None, normed=False):
    """Return random angles for 100 positions. By default, all of a head is rotated."""
    if rotary_dim is None:
        rotary_dim = head_dim
    angles = torch.rand(100, rotary_dim // 2) * 7
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    if normed:
        return Rotary(table, random_norm(dtype, head_dim), random_norm(dtype, head_dim))
    return Rotary(table, q_norm=None, k_norm=None)


def assert_close(actual, expected, roundings=1):
    """Allow float32's error in a sum, plus some roundings to the dtype of `actual`."""
    tolerance = 1e-5 + roundings * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


@dataclass
class Sequence:
    q: torch.Tensor  # [query, head, dim]. The queries are the last positions.
    kv: torch.Tensor  # [position, kv_head, k/v, dim]
    first_visible: int = 0

    def seen_positions(self, window):
        """Return the positions that at least one query sees."""
        first = self.first_visible
        if window is not None:
            first_query = len(self.kv) - len(self.q)
            first = max(first, first_query - window + 1)
        return torch.arange(first, len(self.kv))


def random_sequence(
    dtype, query_len, seq_len, first_visible=0, *, num_heads=6, num_kv_heads=2, head_dim=32
):
    q = random(dtype, query_len, num_heads, head_dim)
    kv = random(dtype, seq_len, num_kv_heads, 2, head_dim)
    return Sequence(q, kv, first_visible)


def paged_batch(sequences, page_size=16, placement="scattered", window=None):
    """Return the queries, a KV cache and its metadata. Cache slots that no query sees hold NaN.

    The pages are "scattered" at random, "consecutive", or in a "ring" that is just large enough.
    """
    num_seqs = len(sequences)
    pages_per_seq = max(len(sequence.kv) for sequence in sequences) // page_size + 1
    num_pages = num_seqs * pages_per_seq
    if placement == "scattered":
        block_table = torch.randperm(num_pages).view(num_seqs, pages_per_seq)
        request_slots = torch.randperm(num_seqs)
    else:
        block_table = torch.arange(num_pages).view(num_seqs, pages_per_seq)
        request_slots = torch.arange(num_seqs)
    if placement == "ring":
        max_seen = max(len(sequence.seen_positions(window)) for sequence in sequences)
        ring_size = max_seen // page_size + 1
        block_table = block_table[:, :1] + torch.arange(pages_per_seq) % ring_size

    _, num_kv_heads, _, head_dim = sequences[0].kv.shape
    cache_shape = (num_pages, num_kv_heads, NUM_LAYERS, 2, page_size, head_dim)
    cache = torch.full(cache_shape, torch.nan, dtype=sequences[0].kv.dtype)
    positions = []
    slot_mapping = []
    for sequence, request_slot in zip(sequences, request_slots, strict=True):
        seen = sequence.seen_positions(window)
        pages = block_table[request_slot, seen // page_size]
        offsets = seen % page_size
        cache[pages, :, LAYER, :, offsets] = sequence.kv[seen]
        first_query = len(seen) - len(sequence.q)
        positions.append(seen[first_query:])
        slot_mapping.append((pages * page_size + offsets)[first_query:])

    query_lens = [len(sequence.q) for sequence in sequences]
    metadata = AttentionMetadata(
        query_start_loc=torch.tensor([0, *query_lens]).cumsum(0),
        seq_lens=torch.tensor([len(sequence.kv) for sequence in sequences]),
        first_visible=torch.tensor([sequence.first_visible for sequence in sequences]),
        request_slots=request_slots,
        block_table=block_table,
        positions=torch.cat(positions),
        slot_mapping=torch.cat(slot_mapping),
        max_query_len=max(query_lens),
    )
    return torch.cat([sequence.q for sequence in sequences]), cache, metadata


def attend(kernels, sequences, causal=True, window=None, scale=None, sinks=None, **paging):
    q, cache, metadata = paged_batch(sequences, window=window, **paging)
    return kernels.attention(
        q, cache, LAYER, metadata, AttentionOptions(causal, window, scale, sinks)
    )
