"""The kernels for temperature, min-p, top-k and top-p, and helpers that scan a row of scores.

The program of a row that asks for none of these ends at once, so one CUDA graph serves all options.
"""

import triton
import triton.language as tl

from splitflash.kernels.triton.launching import kernel, next_power_of_two

_MAX_BLOCK = 4096


def row_tiling(vocab_size: int) -> dict[str, int]:
    """Return the launch constants of a kernel that scans rows of scores block by block."""
    block = max(32, min(next_power_of_two(vocab_size), _MAX_BLOCK))
    return {"VOCAB_SIZE": vocab_size, "BLOCK": block, "num_warps": max(1, block // 512)}


@triton.jit
def load_block(row: tl.tensor, start: int, length: int, BLOCK: tl.constexpr) -> tl.tensor:
    """Return BLOCK scores from `start` on, with -inf past the row's end."""
    offsets = start + tl.arange(0, BLOCK)
    return tl.load(row + offsets, offsets < length, other=float("-inf"))


@triton.jit
def lane_maxima(row: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the element-wise maximum of all the row's blocks."""
    maxima = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        maxima = tl.maximum(maxima, load_block(row, start, VOCAB_SIZE, BLOCK))
    return maxima


@triton.jit
def total_from(
    row: tl.tensor,
    length: int,
    threshold: float,
    peak: float,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Count the scores from `threshold` up. With BY_MASS, sum their `exp(score - peak)` instead."""
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        values = load_block(row, start, length, BLOCK)
        totals += tl.where(values >= threshold, tl.exp(values - peak) if BY_MASS else 1.0, 0.0)
    return tl.sum(totals)


@triton.jit
def _flip_order(bits: tl.tensor) -> tl.tensor:
    """Map a float's bits to an integer that sorts as the float does. It is its own inverse."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _raise_threshold(
    row: tl.tensor,
    length: int,
    threshold: tl.tensor,
    peak: tl.tensor,
    needed: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Bisect for the highest threshold, up to the peak, whose `total_from` reaches `needed`."""
    low = _flip_order(threshold.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _flip_order(peak.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        trial = _flip_order(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        if total_from(row, length, trial, peak, BY_MASS, BLOCK) >= needed:
            low = middle
            threshold = trial
        else:
            high = middle - 1
    return threshold


@kernel(aligned="scores")
def scale_by_temperature(
    scores: tl.tensor,  # [sequence, draft position, vocab]
    temperatures: tl.tensor,  # [sequence]
    log_min_ps: tl.tensor,  # [sequence]
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program applies temperature and min-p to one row, in place."""
    seq = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + seq)
    log_min_p = tl.load(log_min_ps + seq)
    if (temperature == 1) & (log_min_p == float("-inf")):
        return
    row = scores + (seq * tl.num_programs(1) + tl.program_id(1)) * VOCAB_SIZE
    peak = tl.max(lane_maxima(row, VOCAB_SIZE, BLOCK))
    # A low temperature makes scores so large that noise is rounded away. So the peak becomes 0.
    shift = tl.where(temperature == 1, 0.0, peak)
    for start in range(0, VOCAB_SIZE, BLOCK):
        token_ids = start + tl.arange(0, BLOCK)
        values = tl.div_rn(load_block(row, start, VOCAB_SIZE, BLOCK) - shift, temperature)
        values = tl.where(values < peak - shift + log_min_p, float("-inf"), values)
        tl.store(row + token_ids, values, token_ids < VOCAB_SIZE)


@kernel(aligned="scores scratch")
def mask_top_k_top_p(
    scores: tl.tensor,  # [row, vocab]
    scratch: tl.tensor,  # [row, vocab]
    top_ks: tl.tensor,  # [row]
    top_ps: tl.tensor,  # [row]
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds one row's threshold by bisection, and sets the scores below it to -inf."""
    row_index = tl.program_id(0).to(tl.int64)
    top_k = tl.load(top_ks + row_index)
    top_p = tl.load(top_ps + row_index)
    top_k = tl.where(top_k < VOCAB_SIZE, top_k, 0).to(tl.float32)
    if (top_k == 0) & (top_p >= 1):
        return
    row = scores + row_index * VOCAB_SIZE
    candidates = scratch + row_index * VOCAB_SIZE
    lanes = tl.arange(0, BLOCK)

    # Bisection over a whole vocabulary is slow, so a cheap lower bound first rules most of it out.
    maxima = lane_maxima(row, VOCAB_SIZE, BLOCK)
    peak = tl.max(maxima)
    threshold = tl.full([], float("-inf"), tl.float32)
    mass = tl.zeros([], tl.float32)
    if top_k > 0:
        # The k-th highest of the lanes' maxima is no higher than the k-th highest of all scores.
        tl.store(candidates + lanes, maxima, lanes < VOCAB_SIZE)
        tl.debug_barrier()
        threshold = _raise_threshold(
            candidates, min(BLOCK, VOCAB_SIZE), threshold, peak, top_k, False, BLOCK
        )
    else:
        # The tokens that are less likely than (1 - p) / VOCAB_SIZE add up to less than 1 - p.
        mass = total_from(row, VOCAB_SIZE, threshold, peak, True, BLOCK)
        threshold = peak + tl.log((1 - top_p) * mass / (2 * VOCAB_SIZE))
    tl.debug_barrier()

    # Gather the scores that reach the bound.
    count = 0
    for start in range(0, VOCAB_SIZE, BLOCK):
        values = load_block(row, start, VOCAB_SIZE, BLOCK)
        is_kept = (values >= threshold) & (values > float("-inf"))
        tl.store(candidates + count + tl.cumsum(is_kept.to(tl.int32)) - 1, values, is_kept)
        count += tl.sum(is_kept.to(tl.int32))
    tl.debug_barrier()

    # Find the exact threshold among them. Top-p applies to what top-k has left.
    if top_k > 0:
        threshold = _raise_threshold(candidates, count, threshold, peak, top_k, False, BLOCK)
        mass = total_from(candidates, count, threshold, peak, True, BLOCK)
    if top_p < 1:
        threshold = _raise_threshold(candidates, count, threshold, peak, top_p * mass, True, BLOCK)
    for start in range(0, VOCAB_SIZE, BLOCK):
        values = load_block(row, start, VOCAB_SIZE, BLOCK)
        values = tl.where(values < threshold, float("-inf"), values)
        tl.store(row + start + lanes, values, start + lanes < VOCAB_SIZE)
