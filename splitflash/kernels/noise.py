"""Counter-based random numbers: a value depends on its seed and counter, and on no earlier draw.

All back ends compute the same 32-bit hashes. Torch has no unsigned arithmetic, so here they are
held in int64 and masked.
"""

from enum import IntEnum

import torch
from torch import Tensor


class NoiseStream(IntEnum):
    """Each position has a counter for each use of noise, so that the uses are independent."""

    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


NUM_NOISE_STREAMS = len(NoiseStream)
_MASK_32 = 0xFFFFFFFF
_LAST_FLOAT_BELOW_ONE = 1 - 2**-24


def counters_by_position(counters: Tensor, first_draft_position: int, num_positions: int) -> Tensor:
    """Return `[sequence, draft position]` counters, from those of draft position 0."""
    end = first_draft_position + num_positions
    draft_positions = torch.arange(first_draft_position, end, device=counters.device)
    return counters[:, None] + draft_positions * NUM_NOISE_STREAMS


def uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """Return one value in (0, 1) for each seed and counter."""
    _, second_key = _hash_keys(seeds, counters)
    return _to_unit_interval(second_key)


def gumbel(seeds: Tensor, counters: Tensor, vocab_size: int) -> Tensor:
    """Return standard Gumbel noise, `[row, vocab]`, for a seed and a counter per row."""
    first_key, second_key = _hash_keys(seeds[:, None], counters[:, None])
    token_ids = torch.arange(vocab_size, device=seeds.device)
    bits = _mix((token_ids + first_key) & _MASK_32)
    bits = _mix((bits + second_key) & _MASK_32)
    # Using 1 - u makes the values that win an argmax come from u near 0, where float32 is finest.
    return -torch.log(-torch.log1p(-_to_unit_interval(bits)))


def _mix(x: Tensor) -> Tensor:
    """Apply MurmurHash3's finalizer, which is a bijection on 32 bits."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _MASK_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _MASK_32
    return x ^ (x >> 16)


def _hash_keys(seeds: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    """Hash a 64-bit seed and a counter into two 32-bit keys."""
    first_key = _mix((seeds & _MASK_32) ^ _mix((counters + 0x9E3779B9) & _MASK_32))
    second_key = _mix(((seeds >> 32) + first_key + counters) & _MASK_32)
    return first_key, second_key


def _to_unit_interval(bits: Tensor) -> Tensor:
    """Turn the top 31 of 32 bits into a float32 that lies strictly between 0 and 1."""
    return (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=_LAST_FLOAT_BELOW_ONE)
