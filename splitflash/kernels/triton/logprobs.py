"""Computes the logprobs of sampled tokens on a GPU, and lists the likeliest tokens beside each."""

import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import TokenLogprobs
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.scores import load_block, row_tiling, total_from


class TritonLogprobOps:
    def gather_logprobs(
        self, logits: Tensor, token_ids: Tensor, num_tokens: Tensor, num_top: Tensor, max_top: int
    ) -> TokenLogprobs:
        num_seqs, num_positions, vocab_size = logits.shape
        out = TokenLogprobs.empty(token_ids, max_top)
        tiling = row_tiling(vocab_size)
        launch(
            logprobs_of_rows,
            (num_seqs, num_positions),
            logits,
            token_ids,
            num_tokens,
            num_top,
            max_top,
            out.values,
            out.ranks,
            out.top_ids if max_top else out.ranks,  # an empty tensor has no address
            out.top_values if max_top else out.values,
            MAX_BLOCKS=next_power_of_two(ceil_div(vocab_size, tiling["BLOCK"])),
            **tiling,
        )
        return out


@kernel(aligned="logits")
def logprobs_of_rows(
    logits: tl.tensor,  # [sequence, draft position, vocab]
    token_ids: tl.tensor,  # [sequence, draft position], as `logprobs` and `ranks` are
    num_tokens: tl.tensor,  # [sequence]
    num_tops: tl.tensor,  # [sequence]
    max_top: int,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_ids: tl.tensor,  # [sequence, draft position, max_top], as `top_logprobs` is
    top_logprobs: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
) -> None:
    """One program reads one row twice, and then one block of it for each token that it lists."""
    seq = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1)
    num_top = tl.load(num_tops + seq).to(tl.int32)
    if (num_top < 0) | (position >= tl.load(num_tokens + seq)):
        return
    index = seq * tl.num_programs(1) + position
    row = logits + index * VOCAB_SIZE
    chosen = tl.load(row + tl.load(token_ids + index))

    blocks = tl.arange(0, MAX_BLOCKS)
    block_peaks = tl.full([MAX_BLOCKS], float("-inf"), tl.float32)
    num_likelier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        values = load_block(row, start, VOCAB_SIZE, BLOCK)
        block_peaks = tl.where(blocks == start // BLOCK, tl.max(values), block_peaks)
        num_likelier += (values > chosen).to(tl.int32)
    peak = tl.max(block_peaks)
    log_total = tl.log(total_from(row, VOCAB_SIZE, float("-inf"), peak, True, BLOCK))
    tl.store(logprobs + index, chosen - peak - log_total)
    tl.store(ranks + index, tl.sum(num_likelier).to(tl.int64) + 1)

    # `block_peaks` now has each block's highest logit that is not listed yet.
    lanes = tl.arange(0, BLOCK)
    last_value = tl.full([], float("inf"), tl.float32)
    last_id = tl.full([], -1, tl.int32)
    for place in range(tl.minimum(num_top, max_top)):
        value = tl.max(block_peaks)
        block = tl.min(tl.where(block_peaks == value, blocks, MAX_BLOCKS - 1))
        ids = block * BLOCK + lanes
        candidates = load_block(row, block * BLOCK, VOCAB_SIZE, BLOCK)
        last_tied_id = tl.where(value == last_value, last_id, -1)
        is_next = (candidates == value) & (ids > last_tied_id)
        last_id = tl.min(tl.where(is_next, ids, VOCAB_SIZE - 1))
        last_value = value
        tl.store(top_ids + index * max_top + place, last_id.to(tl.int64))
        tl.store(top_logprobs + index * max_top + place, value - peak - log_total)

        is_left = (candidates < value) | ((candidates == value) & (ids > last_id))
        next_peak = tl.max(tl.where(is_left, candidates, float("-inf")))
        block_peaks = tl.where(blocks == block, next_peak, block_peaks)
