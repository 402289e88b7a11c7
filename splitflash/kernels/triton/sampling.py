"""Samples tokens on a GPU, verifies drafts, and advances the request slots by those accepted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels import noise
from splitflash.kernels.interface import SlotState
from splitflash.kernels.triton.constraints import TritonConstraintOps
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.logprobs import TritonLogprobOps
from splitflash.kernels.triton.noise import gumbel, uniform
from splitflash.kernels.triton.scores import (
    lane_maxima,
    load_block,
    mask_top_k_top_p,
    row_tiling,
    scale_by_temperature,
    total_from,
)

_NUM_STREAMS = tl.constexpr(noise.NUM_NOISE_STREAMS)
_ACCEPT_STREAM = tl.constexpr(int(noise.NoiseStream.ACCEPT))


class TritonSamplingOps(TritonConstraintOps, TritonLogprobOps):
    def apply_temperature(
        self, scores: Tensor, temperatures: Tensor, log_min_p: Tensor | None
    ) -> None:
        num_seqs, num_positions, vocab_size = scores.shape
        if log_min_p is None:
            log_min_p = torch.full_like(temperatures, -torch.inf)
        grid = (num_seqs, num_positions)
        tiling = row_tiling(vocab_size)
        launch(scale_by_temperature, grid, scores, temperatures, log_min_p, **tiling)

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        num_rows, vocab_size = scores.shape
        scratch = torch.empty_like(scores)
        tiling = row_tiling(vocab_size)
        launch(mask_top_k_top_p, (num_rows,), scores, scratch, top_k, top_p, **tiling)

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        # Two launches let many multiprocessors share the noise of even a single row.
        num_seqs, num_positions, vocab_size = scores.shape
        tiling = row_tiling(vocab_size)
        num_blocks = ceil_div(vocab_size, tiling["BLOCK"])
        sampled_ids = seeds.new_empty(num_seqs, num_positions)
        block_peaks = scores.new_empty(num_seqs, num_positions, num_blocks)
        block_winners = torch.empty_like(block_peaks, dtype=torch.int32)
        launch(
            argmax_of_blocks,
            (num_seqs, num_positions, num_blocks),
            scores,
            block_peaks,
            block_winners,
            seeds,
            counters,
            noisy,
            first_draft_position,
            **tiling,
        )
        launch(
            argmax_of_rows,
            (num_seqs * num_positions,),
            block_peaks,
            block_winners,
            sampled_ids,
            NUM_BLOCKS=num_blocks,
            BLOCK=next_power_of_two(num_blocks),
            num_warps=1,
        )
        return sampled_ids

    def rejection_sample(
        self,
        sampled_ids: Tensor,
        scores: Tensor,
        draft_ids: Tensor,
        draft_scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        use_rejection: Tensor,
    ) -> None:
        num_seqs, num_draft_tokens = draft_ids.shape
        launch(
            accept_or_resample,
            (num_seqs, num_draft_tokens),
            sampled_ids,
            scores,
            draft_ids,
            draft_scores,
            seeds,
            counters,
            use_rejection,
            **row_tiling(scores.shape[2]),
        )

    def count_new_tokens(
        self, sampled_ids: Tensor, draft_ids: Tensor, slot_state: SlotState | None = None
    ) -> Tensor:
        num_seqs = len(sampled_ids)
        num_draft_tokens = draft_ids.shape[1]
        num_new_tokens = sampled_ids.new_empty(num_seqs)
        # Another tensor stands in for each pointer that the kernel does not read.
        state = slot_state or SlotState(num_new_tokens, num_new_tokens, num_new_tokens)
        launch(
            count_and_advance,
            (num_seqs,),
            sampled_ids,
            draft_ids if num_draft_tokens else sampled_ids,
            num_new_tokens,
            num_draft_tokens,
            state.num_computed_tokens,
            state.anchors,
            state.request_slots,
            len(state.num_computed_tokens) - 1,
            ADVANCE=slot_state is not None,
            num_warps=1,
        )
        return num_new_tokens

    def advance_slots(
        self, slot_state: SlotState, num_new_tokens: Tensor, sampled_ids: Tensor | None = None
    ) -> None:
        launch(
            advance_request_slots,
            (len(num_new_tokens),),
            num_new_tokens,
            num_new_tokens if sampled_ids is None else sampled_ids,
            0 if sampled_ids is None else sampled_ids.shape[1],
            slot_state.num_computed_tokens,
            slot_state.anchors,
            slot_state.request_slots,
            len(slot_state.num_computed_tokens) - 1,
            num_warps=1,
        )


@triton.jit
def _first_argmax(values: tl.tensor, token_ids: tl.tensor) -> tl.tuple:
    """Return the highest value, and the lowest token id that has it. A NaN counts as -inf."""
    values = tl.where(values == values, values, float("-inf"))
    peak = tl.max(values)
    return peak, tl.min(tl.where(values == peak, token_ids, 0x7FFFFFFF))


@kernel(aligned="scores")
def argmax_of_blocks(
    scores: tl.tensor,  # [sequence, draft position, vocab]
    block_peaks: tl.tensor,  # [sequence, draft position, block]
    block_winners: tl.tensor,  # [sequence, draft position, block]
    seeds: tl.tensor,  # [sequence], as `counters` and `noisy` are
    counters: tl.tensor,
    noisy: tl.tensor,
    first_draft_position: int,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds any noise to one block of one row, and finds that block's best token."""
    seq = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1)
    block = tl.program_id(2)
    row = seq * tl.num_programs(1) + position
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    values = load_block(scores + row * VOCAB_SIZE, block * BLOCK, VOCAB_SIZE, BLOCK)
    if tl.load(noisy + seq):
        counter = tl.load(counters + seq) + (first_draft_position + position) * _NUM_STREAMS
        values += gumbel(tl.load(seeds + seq), counter, token_ids)
    peak, winner = _first_argmax(values, token_ids)
    tl.store(block_peaks + row * tl.num_programs(2) + block, peak)
    tl.store(block_winners + row * tl.num_programs(2) + block, winner)


@kernel()
def argmax_of_rows(
    block_peaks: tl.tensor,  # [row, block]
    block_winners: tl.tensor,  # [row, block]
    sampled_ids: tl.tensor,  # [row]
    NUM_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes the best of one row's block winners."""
    row = tl.program_id(0)
    offsets = row * NUM_BLOCKS + tl.minimum(tl.arange(0, BLOCK), NUM_BLOCKS - 1)
    _, winner = _first_argmax(tl.load(block_peaks + offsets), tl.load(block_winners + offsets))
    tl.store(sampled_ids + row, winner.to(tl.int64))


@kernel(aligned="scores draft_scores")
def accept_or_resample(
    sampled_ids: tl.tensor,  # [sequence, K + 1]
    scores: tl.tensor,  # [sequence, K + 1, vocab]
    draft_ids: tl.tensor,  # [sequence, K]
    draft_scores: tl.tensor,  # [sequence, K, vocab]
    seeds: tl.tensor,  # [sequence], as `counters` and `use_rejection` are
    counters: tl.tensor,
    use_rejection: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program decides one draft, as if all the drafts before it had been accepted.

    As usual, p is the target's distribution and q the drafter's.
    """
    seq = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1)
    num_draft_tokens = tl.num_programs(1)
    if tl.load(use_rejection + seq) == 0:
        return
    target_index = seq * (num_draft_tokens + 1) + position
    draft_index = seq * num_draft_tokens + position
    p_row = scores + target_index * VOCAB_SIZE
    q_row = draft_scores + draft_index * VOCAB_SIZE
    p_peak = tl.max(lane_maxima(p_row, VOCAB_SIZE, BLOCK))
    q_peak = tl.max(lane_maxima(q_row, VOCAB_SIZE, BLOCK))
    p_total = total_from(p_row, VOCAB_SIZE, float("-inf"), p_peak, True, BLOCK)
    q_total = total_from(q_row, VOCAB_SIZE, float("-inf"), q_peak, True, BLOCK)

    seed = tl.load(seeds + seq)
    counter = tl.load(counters + seq) + position * _NUM_STREAMS
    token_id = tl.load(draft_ids + draft_index)
    p_of_draft = tl.exp(tl.load(p_row + token_id) - p_peak) / p_total
    q_of_draft = tl.exp(tl.load(q_row + token_id) - q_peak) / q_total
    if uniform(seed, counter + _ACCEPT_STREAM) * q_of_draft >= p_of_draft:
        # The draft is rejected, so sample from max(p - q, 0). Where p equals q that is all zeros,
        # and a trace of p stands in.
        lane_peaks = tl.full([BLOCK], float("-inf"), tl.float32)
        lane_winners = tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCAB_SIZE, BLOCK):
            token_ids = start + tl.arange(0, BLOCK)
            p = tl.exp(load_block(p_row, start, VOCAB_SIZE, BLOCK) - p_peak) / p_total
            q = tl.exp(load_block(q_row, start, VOCAB_SIZE, BLOCK) - q_peak) / q_total
            residual = tl.maximum(tl.maximum(p - q, p * 1e-12), 1e-37)
            values = tl.log(residual) + gumbel(seed, counter, token_ids)
            is_better = (values > lane_peaks) & (token_ids < VOCAB_SIZE)
            lane_peaks = tl.where(is_better, values, lane_peaks)
            lane_winners = tl.where(is_better, token_ids, lane_winners)
        _, winner = _first_argmax(lane_peaks, lane_winners)
        token_id = winner.to(tl.int64)
    tl.store(sampled_ids + target_index, token_id)


@triton.jit
def _advance(
    count: tl.tensor,
    sampled_ids: tl.tensor,
    num_positions: int,
    lengths: tl.tensor,
    anchors: tl.tensor,
    request_slots: tl.tensor,
    padding_slot: int,
) -> None:
    """Advance this program's sequence by `count` tokens. The padding slot stays as it is."""
    seq = tl.program_id(0)
    request_slot = tl.load(request_slots + seq)
    if request_slot != padding_slot:
        tl.atomic_add(lengths + request_slot, count, sem="relaxed")
        if num_positions > 0:
            last_id = tl.load(sampled_ids + seq * num_positions + count - 1)
            tl.store(anchors + request_slot, last_id)


@kernel()
def advance_request_slots(
    num_new_tokens: tl.tensor,  # [sequence]
    sampled_ids: tl.tensor,  # [sequence, num_positions]
    num_positions: int,  # With 0, the anchors stay as they are.
    lengths: tl.tensor,  # [request slot]
    anchors: tl.tensor,  # [request slot]
    request_slots: tl.tensor,  # [sequence]
    padding_slot: int,
) -> None:
    """One program advances one sequence's length and anchor."""
    count = tl.load(num_new_tokens + tl.program_id(0))
    _advance(count, sampled_ids, num_positions, lengths, anchors, request_slots, padding_slot)


@kernel()
def count_and_advance(
    sampled_ids: tl.tensor,  # [sequence, K + 1]
    draft_ids: tl.tensor,  # [sequence, K]
    num_new_tokens: tl.tensor,  # [sequence]
    num_draft_tokens: int,
    lengths: tl.tensor,  # [request slot]
    anchors: tl.tensor,  # [request slot]
    request_slots: tl.tensor,  # [sequence]
    padding_slot: int,
    ADVANCE: tl.constexpr,
) -> None:
    """One program counts one sequence's accepted drafts, and with ADVANCE also commits them."""
    seq = tl.program_id(0)
    num_positions = num_draft_tokens + 1
    num_accepted = tl.full([], num_draft_tokens, tl.int32)
    for start in range(0, num_draft_tokens, 32):
        positions = start + tl.arange(0, 32)
        mask = positions < num_draft_tokens
        sampled = tl.load(sampled_ids + seq * num_positions + positions, mask, other=0)
        drafted = tl.load(draft_ids + seq * num_draft_tokens + positions, mask, other=0)
        first_mismatch = tl.min(tl.where(sampled == drafted, num_draft_tokens, positions))
        num_accepted = tl.minimum(num_accepted, first_mismatch)
    count = num_accepted.to(tl.int64) + 1
    tl.store(num_new_tokens + seq, count)
    if ADVANCE:
        _advance(count, sampled_ids, num_positions, lengths, anchors, request_slots, padding_slot)
