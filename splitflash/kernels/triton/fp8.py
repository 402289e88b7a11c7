"""Quantizes activations to FP8, for the matrix units that sm89 and later GPUs have."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.quantized import E4M3_MAX, MIN_ACTIVATION_SCALE, Fp8Activations
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.norms import num_warps_for


class Fp8Rows(NamedTuple):
    """Quantized activations. A value is its code times the scale of its group."""

    codes: Tensor  # [row, input] E4M3
    scales: Tensor  # [group, row] float32. A static scale is repeated for each row.
    group: int  # the inputs that share a scale, or 0 for all of a row's


def quantize(x: Tensor, activations: Fp8Activations, row_alignment: int = 1) -> Fp8Rows:
    """Quantize `[row, input]`. The last row is repeated up to a multiple of `row_alignment`."""
    num_x_rows, width = x.shape
    num_rows = ceil_div(num_x_rows, row_alignment) * row_alignment
    group = activations.group or next_power_of_two(width)
    num_groups = ceil_div(width, group)
    codes = x.new_empty((num_rows, width), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((num_groups, num_rows), dtype=torch.float32)
    block_groups = next_power_of_two(num_groups)
    launch(
        quantize_rows,
        (num_rows,),
        x,
        codes,
        scales,
        num_x_rows,
        activations.scale or 0.0,
        WIDTH=width,
        GROUP=group,
        IS_STATIC=activations.scale is not None,
        MAX_CODE=E4M3_MAX,
        MIN_SCALE=MIN_ACTIVATION_SCALE,
        BLOCK_GROUPS=block_groups,
        num_warps=num_warps_for(block_groups * group),
    )
    return Fp8Rows(codes, scales, activations.group)


@kernel(aligned="x codes")
def quantize_rows(
    x: tl.tensor,  # [row, WIDTH], as `codes` is
    codes: tl.tensor,
    scales: tl.tensor,  # [group, row]
    num_x_rows: int,
    static_scale: float,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    IS_STATIC: tl.constexpr,
    MAX_CODE: tl.constexpr,
    MIN_SCALE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """One program quantizes one row."""
    NUM_GROUPS: tl.constexpr = (WIDTH - 1) // GROUP + 1
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x_row = tl.minimum(row, num_x_rows - 1)
    values = tl.load(x + x_row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    # Many 16-bit values divide to a tie between two codes, which `/` is too inexact to keep.
    if IS_STATIC:
        group_scales = tl.full([BLOCK_GROUPS], static_scale, tl.float32)
    else:
        group_scales = tl.maximum(tl.div_rn(tl.max(tl.abs(values), axis=1), MAX_CODE), MIN_SCALE)
    # The conversion saturates, which clips whatever exceeds a static scale's range.
    quantized = tl.div_rn(values, group_scales[:, None]).to(tl.float8e4nv)
    tl.store(codes + row * WIDTH + columns, quantized, columns < WIDTH)
    tl.store(scales + groups * tl.num_programs(0) + row, group_scales, groups < NUM_GROUPS)
