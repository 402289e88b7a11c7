"""Sequences, the pools that hold them, and ways to compare results."""

from dataclasses import dataclass

import torch

from splitflash.kernels.base import AttentionMetadata, Norm
from splitflash.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
LAYERS, LAYER = 2, 1


def random(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def random_norm(dtype, width):
    return Norm((torch.rand(width) + 0.5).to(dtype), 1e-5)


def assert_close(actual, expected, roundings=1):
    """Within float32's error in a sum, plus some roundings to the dtype of `actual`."""
    tolerance = 1e-5 + roundings * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


@dataclass
class Sequence:
    q: torch.Tensor  # [query, head, dim], of the last positions
    kv: torch.Tensor  # [position, kv_head, k/v, dim]
    first_visible: int = 0

    def first_seen(self, window):
        earliest = 0 if window is None else len(self.kv) - len(self.q) - window + 1
        return max(self.first_visible, earliest)


def sequence(dtype, queries, length, first_visible=0, *, heads=6, num_kv_heads=2, head_dim=32):
    q = random(dtype, queries, heads, head_dim)
    return Sequence(q, random(dtype, length, num_kv_heads, 2, head_dim), first_visible)


def lay_out(sequences, page_size=16, placement="scattered", window=None):
    """Queries, a cache and a batch. Every row that no query sees is NaN.

    Pages are "scattered", or in order in an "arena", or in a "ring" just wide enough.
    """
    count = len(sequences)
    width = max(len(s.kv) for s in sequences) // page_size + 1
    table = torch.arange(count * width).view(count, width)
    slots = torch.arange(count)
    if placement == "scattered":
        table, slots = torch.randperm(count * width).view(count, width), torch.randperm(count)
    elif placement == "ring":
        ring = max(len(s.kv) - s.first_seen(window) for s in sequences) // page_size + 1
        table = table[:, :1] + torch.arange(width) % ring

    _, num_kv_heads, _, head_dim = sequences[0].kv.shape
    shape = (count * width, num_kv_heads, LAYERS, 2, page_size, head_dim)
    cache = torch.full(shape, torch.nan, dtype=sequences[0].kv.dtype)
    positions, rows = [], []
    for s, slot in zip(sequences, slots, strict=True):
        seen = torch.arange(s.first_seen(window), len(s.kv))
        pages, offsets = table[slot, seen // page_size], seen % page_size
        cache[pages, :, LAYER, :, offsets] = s.kv[seen]
        positions.append(seen[len(seen) - len(s.q) :])
        rows.append((pages * page_size + offsets)[len(seen) - len(s.q) :])

    queries = [len(s.q) for s in sequences]
    batch = AttentionMetadata(
        query_start_loc=torch.tensor([0, *queries]).cumsum(0),
        seq_lens=torch.tensor([len(s.kv) for s in sequences]),
        first_visible=torch.tensor([s.first_visible for s in sequences]),
        request_slots=slots,
        block_table=table,
        positions=torch.cat(positions),
        slot_mapping=torch.cat(rows),
        max_query_len=max(queries),
    )
    return torch.cat([s.q for s in sequences]), cache, batch


def attend(kernels, sequences, causal=True, window=None, **layout):
    q, cache, batch = lay_out(sequences, window=window, **layout)
    return kernels.attention(q, cache, LAYER, batch, causal, window)
