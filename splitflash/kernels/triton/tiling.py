"""Chooses how the product kernel divides its work among programs.

Each choice goes by a number of rows that is rounded up to a power of two. The warm-up runs every
power of two, so it launches every variant.
"""

import math
from dataclasses import dataclass

from splitflash.kernels.triton.launching import Gpu, ceil_div

MAX_ROWS_TO_SPLIT = 64  # with more, writing the partial sums would cost more than it gains
_MAX_STAGES = 4
_PROGRAMS_PER_MULTIPROCESSOR = 2
_MIN_ROUNDS_PER_SPLIT = 4  # fewer would not fill the pipeline


@dataclass(frozen=True)
class Tile:
    """One program multiplies `rows` by `outputs` weights, and takes `inputs` in each step."""

    rows: int
    outputs: int
    inputs: int
    steps_per_round: int  # A round of the inner loop fills one stage of its pipeline.
    num_warps: int
    num_stages: int


def choose_tile(
    gpu: Gpu,
    num_rows: int,
    num_inputs: int,
    itemsize: int,
    max_step: int | None,
    *,
    is_integer: bool,
) -> Tile:
    """Return the tile for about `num_rows` rows of `itemsize` bytes a value.

    A step takes at most `max_step` inputs, if that is given.
    """
    # From sm90 on, a matrix instruction takes 64 outputs, and FP8 needs it. float32 has none, and
    # its sums would not fit the registers of the largest tile.
    # Before sm90, that tile also lacks the registers for the scales and zero points of integers.
    fits_largest_tile = itemsize < 4 and not (is_integer and gpu.capability < 90)
    if num_rows <= 16:
        rows, outputs, step_bytes, num_warps = (16, 64, 256, 4)
    elif num_rows <= 64 or not fits_largest_tile:
        rows, outputs, step_bytes, num_warps = (64, 64, 128, 4)
    else:
        rows, outputs, step_bytes, num_warps = (128, 128, 128, 8)
    inputs = 16 if itemsize == 4 else min(128, step_bytes // itemsize)
    # A step that divides the width needs no masks, and gpt-oss's 2,880 is only a multiple of 64.
    if num_inputs % inputs == 64:
        inputs = 64
    # Rows of such a width are loaded a byte or two at a time, each into a register of its own.
    if is_integer and num_inputs % 8:
        inputs = min(inputs, 32)
    step = min(inputs, max_step or inputs)
    # A small batch waits for its weights, so short steps must not leave fewer of them in flight.
    # The larger tiles have no registers for a second step.
    steps_per_round = math.gcd(inputs // step, ceil_div(num_inputs, step)) if rows == 16 else 1
    stage_bytes = (rows + outputs) * step * steps_per_round * itemsize
    num_stages = min(_MAX_STAGES, gpu.shared_bytes // stage_bytes)
    return Tile(rows, outputs, step, steps_per_round, num_warps, num_stages)


def count_depth_splits(gpu: Gpu, num_tokens: int, num_programs: int, num_rounds: int) -> int:
    """Return among how many programs to divide the inputs of each tile, which is called split-K.

    A small batch waits for its weights, and only many programs at once read them at the full rate.
    """
    if num_tokens > MAX_ROWS_TO_SPLIT or num_programs >= gpu.multiprocessors:
        return 1
    wanted = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, num_programs)
    return max(1, min(wanted, num_rounds // _MIN_ROUNDS_PER_SPLIT))
