"""Temperature, min-p, top-k and top-p.

A row that asks for none of them ends its program at once. So one graph serves all options.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.triton.launching import kernel, launch, power_of_two

_BLOCK = 4096


def row_tiling(vocab_size: int) -> dict[str, int]:
    block = max(32, min(power_of_two(vocab_size), _BLOCK))
    return {"VOCAB": vocab_size, "BLOCK": block, "num_warps": max(1, block // 512)}


def apply_temperature(scores: Tensor, temperatures: Tensor, floors: Tensor | None) -> None:
    sequences, width, vocab_size = scores.shape
    floors = torch.full_like(temperatures, -torch.inf) if floors is None else floors
    launch(temper_rows, (sequences, width), scores, temperatures, floors, **row_tiling(vocab_size))


def truncate(scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    (rows, vocab_size), survivors = scores.shape, torch.empty_like(scores)
    launch(truncate_rows, (rows,), scores, survivors, top_k, top_p, **row_tiling(vocab_size))


@triton.jit
def load_block(row: tl.tensor, start: int, count: int, BLOCK: tl.constexpr) -> tl.tensor:
    places = start + tl.arange(0, BLOCK)
    return tl.load(row + places, places < count, other=float("-inf"))


@triton.jit
def lane_peaks(row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The highest of the scores at each place of a block."""
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        peaks = tl.maximum(peaks, load_block(row, start, VOCAB, BLOCK))
    return peaks


@triton.jit
def weigh(
    row: tl.tensor, count: int, floor: float, peak: float, MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number of the scores from `floor` up, or their mass if the peak's is 1."""
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        values = load_block(row, start, count, BLOCK)
        totals += tl.where(values >= floor, tl.exp(values - peak) if MASS else 1.0, 0.0)
    return tl.sum(totals)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer of the same order, either way."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _highest_floor(
    row: tl.tensor,
    count: int,
    floor: tl.tensor,
    peak: tl.tensor,
    wanted: tl.tensor,
    MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Raises `floor`, at most to the peak, as far as `wanted` stays above it."""
    low = _ordered(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _ordered(peak.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        trial = _ordered(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        if weigh(row, count, trial, peak, MASS, BLOCK) >= wanted:
            low, floor = middle, trial
        else:
            high = middle - 1
    return floor


@kernel(aligned="scores")
def temper_rows(
    scores: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    temperature, floor = tl.load(temperatures + sequence), tl.load(floors + sequence)
    if (temperature == 1) & (floor == float("-inf")):
        return
    row = scores + (sequence * tl.num_programs(1) + tl.program_id(1)) * VOCAB
    peak = tl.max(lane_peaks(row, VOCAB, BLOCK))
    shift = tl.where(temperature == 1, 0.0, peak)
    for start in range(0, VOCAB, BLOCK):
        places = start + tl.arange(0, BLOCK)
        values = tl.div_rn(load_block(row, start, VOCAB, BLOCK) - shift, temperature)
        values = tl.where(values < peak - shift + floor, float("-inf"), values)
        tl.store(row + places, values, places < VOCAB)


@kernel(aligned="scores survivors")
def truncate_rows(
    scores: tl.tensor,
    survivors: tl.tensor,  # scratch
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bisection over a whole vocabulary is slow, so a cheap bound first rules most of it out."""
    index = tl.program_id(0).to(tl.int64)
    k, p = tl.load(top_k + index), tl.load(top_p + index)
    k = tl.where(k < VOCAB, k, 0).to(tl.float32)
    if (k == 0) & (p >= 1):
        return
    row, few, lanes = scores + index * VOCAB, survivors + index * VOCAB, tl.arange(0, BLOCK)
    peaks = lane_peaks(row, VOCAB, BLOCK)
    peak, floor = tl.max(peaks), tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    if k > 0:  # the k-th of the lanes' peaks is no higher than the k-th of all
        tl.store(few + lanes, peaks, lanes < VOCAB)
        tl.debug_barrier()
        floor = _highest_floor(few, min(BLOCK, VOCAB), floor, peak, k, False, BLOCK)
    else:  # all that are less likely than (1 - p) / VOCAB add up to less than 1 - p
        total = weigh(row, VOCAB, floor, peak, True, BLOCK)
        floor = peak + tl.log((1 - p) * total / (2 * VOCAB))
    tl.debug_barrier()

    count = 0
    for start in range(0, VOCAB, BLOCK):
        values = load_block(row, start, VOCAB, BLOCK)
        stays = (values >= floor) & (values > float("-inf"))
        tl.store(few + count + tl.cumsum(stays.to(tl.int32)) - 1, values, stays)
        count += tl.sum(stays.to(tl.int32))
    tl.debug_barrier()

    if k > 0:
        floor = _highest_floor(few, count, floor, peak, k, False, BLOCK)
        total = weigh(few, count, floor, peak, True, BLOCK)
    if p < 1:
        floor = _highest_floor(few, count, floor, peak, p * total, True, BLOCK)
    for start in range(0, VOCAB, BLOCK):
        values = load_block(row, start, VOCAB, BLOCK)
        values = tl.where(values < floor, float("-inf"), values)
        tl.store(row + start + lanes, values, start + lanes < VOCAB)
