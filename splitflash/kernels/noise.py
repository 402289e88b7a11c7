"""Counter-based randomness: a value depends on its seed and counter, and on no earlier draw.

All back ends compute the same 32-bit hashes. Here they are held in int64, for want of unsigned
arithmetic in torch.
"""

from enum import IntEnum

import torch
from torch import Tensor


class NoiseStream(IntEnum):
    """A position has a counter for each use of noise, so that they are independent."""

    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


STREAMS = len(NoiseStream)
_WORD = 0xFFFFFFFF
_BELOW_ONE = 1 - 2**-24


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, a bijection on 32 bits."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
    return x ^ (x >> 16)


def _keys(seeds: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    first = _mix((seeds & _WORD) ^ _mix((counters + 0x9E3779B9) & _WORD))
    return first, _mix(((seeds >> 32) + first + counters) & _WORD)


def _unit(bits: Tensor) -> Tensor:
    """31 of the bits as a float32 strictly between 0 and 1."""
    return (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=_BELOW_ONE)


def by_slot(counters: Tensor, first_draft_position: int, width: int) -> Tensor:
    """`[sequence, slot]`, from those of slot 0."""
    slots = torch.arange(first_draft_position, first_draft_position + width, device=counters.device)
    return counters[:, None] + slots * STREAMS


def uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """One value in (0, 1) for each seed and counter."""
    return _unit(_keys(seeds, counters)[1])


def gumbel(seeds: Tensor, counters: Tensor, vocab_size: int) -> Tensor:
    """Standard Gumbel noise, `[row, vocab]`."""
    first, second = _keys(seeds[:, None], counters[:, None])
    tokens = torch.arange(vocab_size, device=seeds.device)
    unit = _unit(_mix((_mix((tokens + first) & _WORD) + second) & _WORD))
    # The values that win an argmax come from units near 0, where float32 is finest.
    return -torch.log(-torch.log1p(-unit))
