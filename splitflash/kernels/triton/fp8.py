"""Quantizes activations to FP8, for the matrix units that sm89 and later GPUs have."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.quantized import E4M3_MAX, MIN_ACTIVATION_SCALE, Fp8Activations
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.norms import num_warps_for

_MAX_BLOCK = 4096  # a whole row may not fit the registers
_MAX_CODE = tl.constexpr(E4M3_MAX)
_MIN_SCALE = tl.constexpr(MIN_ACTIVATION_SCALE)


class Fp8Rows(NamedTuple):
    """Quantized activations. A value is its code times the scale of its group."""

    codes: Tensor  # [row, input] E4M3
    scales: Tensor  # [group, row] float32. A static scale is repeated for each row.
    group: int  # the inputs that share a scale, or 0 for all of a row's


def quantize(x: Tensor, activations: Fp8Activations, row_alignment: int = 1) -> Fp8Rows:
    """Quantize `[row, input]`. The last row is repeated up to a multiple of `row_alignment`."""
    num_x_rows, width = x.shape
    num_rows = ceil_div(num_x_rows, row_alignment) * row_alignment
    num_groups = ceil_div(width, activations.group or width)
    codes = x.new_empty((num_rows, width), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((num_groups, num_rows), dtype=torch.float32)
    block = max(min(next_power_of_two(width), _MAX_BLOCK), activations.group)
    launch(
        quantize_rows,
        (num_rows, ceil_div(width, block) if activations.group else 1),
        x,
        codes,
        scales,
        num_x_rows,
        activations.scale or 0.0,
        WIDTH=width,
        GROUP=activations.group,
        IS_STATIC=activations.scale is not None,
        BLOCK=block,
        num_warps=num_warps_for(block),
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
    BLOCK: tl.constexpr,
) -> None:
    """One program quantizes BLOCK values of a row with groups, or else a whole row."""
    row = tl.program_id(0).to(tl.int64)
    x += tl.minimum(row, num_x_rows - 1) * WIDTH
    codes += row * WIDTH
    if GROUP > 0:
        groups = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = _load_floats(x, columns, WIDTH)
        group_scales = _scale_for(tl.max(tl.abs(values), axis=1))
        tl.store(codes + columns, _encode(values, group_scales[:, None]), columns < WIDTH)
        tl.store(scales + groups * tl.num_programs(0) + row, group_scales, groups * GROUP < WIDTH)
    else:
        if IS_STATIC:
            scale = static_scale
        else:
            largest = tl.zeros([BLOCK], tl.float32)
            for first in range(0, WIDTH, BLOCK):
                values = _load_floats(x, first + tl.arange(0, BLOCK), WIDTH)
                largest = tl.maximum(largest, tl.abs(values))
            scale = _scale_for(tl.max(largest))
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            values = _load_floats(x, columns, WIDTH)
            tl.store(codes + columns, _encode(values, scale), columns < WIDTH)
        tl.store(scales + row, scale)


@triton.jit
def _load_floats(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.div_rn(largest, _MAX_CODE), _MIN_SCALE)


@triton.jit
def _encode(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The conversion saturates, which clips whatever exceeds a static scale's range."""
    # Many 16-bit values divide to a tie between two codes, which `/` is too inexact to keep.
    return tl.div_rn(values, scales).to(tl.float8e4nv)
