"""Drawing tokens, verifying drafts, and advancing the slots by those that stand."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels import noise
from splitflash.kernels.base import SlotState
from splitflash.kernels.triton.launching import blocks, kernel, launch, power_of_two
from splitflash.kernels.triton.noise import gumbel, uniform
from splitflash.kernels.triton.scores import lane_peaks, load_block, row_tiling, weigh

_STREAMS, _ACCEPT = tl.constexpr(noise.STREAMS), tl.constexpr(int(noise.NoiseStream.ACCEPT))


def draw(
    scores: Tensor, seeds: Tensor, counters: Tensor, noisy: Tensor, first_draft_position: int
) -> Tensor:
    """In two launches, so that a single row's noise is computed on many multiprocessors."""
    sequences, width, vocab_size = scores.shape
    tiling, picks = row_tiling(vocab_size), seeds.new_empty(sequences, width)
    parts = blocks(vocab_size, tiling["BLOCK"])
    peaks = scores.new_empty(sequences, width, parts)
    winners = torch.empty_like(peaks, dtype=torch.int32)
    arguments = scores, peaks, winners, seeds, counters, noisy, first_draft_position
    launch(best_of_blocks, (sequences, width, parts), *arguments, **tiling)
    tiling = {"PARTS": parts, "BLOCK": power_of_two(parts), "num_warps": 1}
    launch(best_of_rows, (sequences * width,), peaks, winners, picks, **tiling)
    return picks


def reject(picks: Tensor, scores: Tensor, drafts: Tensor, *others: Tensor) -> None:
    launch(
        reject_slots,
        (*drafts.shape,),
        picks,
        scores,
        drafts,
        *others,
        **row_tiling(scores.shape[2]),
    )


def accept(picks: Tensor, drafts: Tensor, slot_state: SlotState | None) -> Tensor:
    counts, width = picks.new_empty(len(picks)), drafts.shape[1]
    fields = (
        (slot_state.lengths, slot_state.anchors, slot_state.slots) if slot_state else (counts,) * 3
    )
    arguments = picks, drafts if width else picks, counts, width, *fields, len(fields[0]) - 1
    launch(accept_blocks, (len(picks),), *arguments, COMMITS=slot_state is not None, num_warps=1)
    return counts


def advance(slot_state: SlotState, counts: Tensor, picks: Tensor | None) -> None:
    drawn = (counts, 0) if picks is None else (picks, picks.shape[1])
    fields = slot_state.lengths, slot_state.anchors, slot_state.slots, len(slot_state.lengths) - 1
    launch(advance_slots, (len(counts),), counts, *drawn, *fields, num_warps=1)


@triton.jit
def _first_peak(values: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """A NaN counts as -inf, so the token is always one of `tokens`."""
    values = tl.where(values == values, values, float("-inf"))
    peak = tl.max(values)
    return peak, tl.min(tl.where(values == peak, tokens, 0x7FFFFFFF))


@kernel(aligned="scores")
def best_of_blocks(
    scores: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    seeds: tl.tensor,
    counters: tl.tensor,
    noisy: tl.tensor,
    first_draft_position: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, slot, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    row, tokens = sequence * tl.num_programs(1) + slot, part * BLOCK + tl.arange(0, BLOCK)
    values = load_block(scores + row * VOCAB, part * BLOCK, VOCAB, BLOCK)
    if tl.load(noisy + sequence):
        counter = tl.load(counters + sequence) + (first_draft_position + slot) * _STREAMS
        values += gumbel(tl.load(seeds + sequence), counter, tokens)
    peak, winner = _first_peak(values, tokens)
    tl.store(peaks + row * tl.num_programs(2) + part, peak)
    tl.store(winners + row * tl.num_programs(2) + part, winner)


@kernel()
def best_of_rows(
    peaks: tl.tensor, winners: tl.tensor, picks: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    places = row * PARTS + tl.minimum(tl.arange(0, BLOCK), PARTS - 1)
    _, winner = _first_peak(tl.load(peaks + places), tl.load(winners + places))
    tl.store(picks + row, winner.to(tl.int64))


@kernel(aligned="scores draft_scores")
def reject_slots(
    picks: tl.tensor,
    scores: tl.tensor,
    drafts: tl.tensor,
    draft_scores: tl.tensor,
    seeds: tl.tensor,
    counters: tl.tensor,
    rejecting: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """All slots at once, each as if those before it had stood."""
    sequence, slot, width = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    if tl.load(rejecting + sequence) == 0:
        return
    place, draft_place = sequence * (width + 1) + slot, sequence * width + slot
    p_row, q_row = scores + place * VOCAB, draft_scores + draft_place * VOCAB
    p_peak = tl.max(lane_peaks(p_row, VOCAB, BLOCK))
    q_peak = tl.max(lane_peaks(q_row, VOCAB, BLOCK))
    p_total = weigh(p_row, VOCAB, float("-inf"), p_peak, True, BLOCK)
    q_total = weigh(q_row, VOCAB, float("-inf"), q_peak, True, BLOCK)

    seed, counter = tl.load(seeds + sequence), tl.load(counters + sequence) + slot * _STREAMS
    pick = tl.load(drafts + draft_place)
    p_draft = tl.exp(tl.load(p_row + pick) - p_peak) / p_total
    q_draft = tl.exp(tl.load(q_row + pick) - q_peak) / q_total
    if uniform(seed, counter + _ACCEPT) * q_draft >= p_draft:
        best = tl.full([BLOCK], float("-inf"), tl.float32)
        winners = tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCAB, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            p = tl.exp(load_block(p_row, start, VOCAB, BLOCK) - p_peak) / p_total
            q = tl.exp(load_block(q_row, start, VOCAB, BLOCK) - q_peak) / q_total
            excess = tl.maximum(tl.maximum(p - q, p * 1e-12), 1e-37)
            values = tl.log(excess) + gumbel(seed, counter, tokens)
            better = (values > best) & (tokens < VOCAB)
            best, winners = tl.where(better, values, best), tl.where(better, tokens, winners)
        _, winner = _first_peak(best, winners)
        pick = winner.to(tl.int64)
    tl.store(picks + place, pick)


@triton.jit
def _advance(
    count: tl.tensor,
    picks: tl.tensor,
    picks_each: int,
    lengths: tl.tensor,
    anchors: tl.tensor,
    slots: tl.tensor,
    padding: int,
) -> None:
    """The stage itself, for this program's sequence. The padding slot stays as it is."""
    sequence = tl.program_id(0)
    slot = tl.load(slots + sequence)
    if slot != padding:
        tl.atomic_add(lengths + slot, count, sem="relaxed")
        if picks_each > 0:
            tl.store(anchors + slot, tl.load(picks + sequence * picks_each + count - 1))


@kernel()
def advance_slots(
    counts: tl.tensor,
    picks: tl.tensor,
    picks_each: int,
    lengths: tl.tensor,
    anchors: tl.tensor,
    slots: tl.tensor,
    padding: int,
) -> None:
    count = tl.load(counts + tl.program_id(0))
    _advance(count, picks, picks_each, lengths, anchors, slots, padding)


@kernel()
def accept_blocks(
    picks: tl.tensor,
    drafts: tl.tensor,
    counts: tl.tensor,
    width: int,
    lengths: tl.tensor,
    anchors: tl.tensor,
    slots: tl.tensor,
    padding: int,
    COMMITS: tl.constexpr,
) -> None:
    sequence, accepted = tl.program_id(0), tl.full([], width, tl.int32)
    for start in range(0, width, 32):
        places = start + tl.arange(0, 32)
        picked = tl.load(picks + sequence * (width + 1) + places, places < width, other=0)
        drafted = tl.load(drafts + sequence * width + places, places < width, other=0)
        accepted = tl.minimum(accepted, tl.min(tl.where(picked == drafted, width, places)))
    count = accepted.to(tl.int64) + 1
    tl.store(counts + sequence, count)
    if COMMITS:
        _advance(count, picks, width + 1, lengths, anchors, slots, padding)
