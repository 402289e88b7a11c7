"""RMSNorms on a GPU, alone and beside a residual sum. Other kernels use `rms_norm` too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import Norm, ResidualWeights
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two

_VALUES_PER_WARP = 512


def norm_arguments(norm: Norm | None, stand_in: Tensor) -> tuple[Tensor, float, int, int]:
    """Return a kernel's four arguments for a norm: `weight, eps, is_centred, scales_input`.

    The flags are not constants, so that all of a model's norms share one variant of a kernel.
    Without a norm, `stand_in` takes the place of the pointer that the kernel does not read.
    """
    if norm is None:
        return stand_in, 0.0, 0, 0
    return norm.weight, norm.eps, int(norm.is_centred), int(norm.scales_input)


def num_warps_for(num_values: int) -> int:
    """Return the warps of a program that holds so many values, which is a power of two."""
    return max(1, min(16, num_values // _VALUES_PER_WARP))


def add_and_normalize(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the sum of `x` and any residual, and the norm of that sum."""
    num_rows, width = x.shape
    normed = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    tiling = _choose_tiling(width)
    launch(
        add_rms_norm,
        (ceil_div(num_rows, tiling["BLOCK_ROWS"]),),
        x,
        x if residual is None else residual,  # a pointer that is not read must still be given
        total,
        normed,
        *norm_arguments(norm, x),
        num_rows,
        WIDTH=width,
        HAS_RESIDUAL=residual is not None,
        **tiling,
    )
    return total, normed


def normalize_and_add(
    x: Tensor, residual: Tensor, norm: Norm | None, weights: ResidualWeights | None
) -> Tensor:
    """Return `weights.residual * residual + weights.branch * norm(x)`."""
    num_rows, width = x.shape
    out = torch.empty_like(x)
    tiling = _choose_tiling(width)
    launch(
        residual_sum,
        (ceil_div(num_rows, tiling["BLOCK_ROWS"]),),
        x,
        residual,
        x if weights is None else weights.residual,
        x if weights is None else weights.branch,
        out,
        *norm_arguments(norm, x),
        num_rows,
        WIDTH=width,
        HAS_NORM=norm is not None,
        HAS_WEIGHTS=weights is not None,
        **tiling,
    )
    return out


def _choose_tiling(width: int) -> dict[str, int]:
    # A program takes whole rows. It takes several if they are as narrow as a head.
    block_columns = next_power_of_two(width)
    return {
        "BLOCK_ROWS": max(1, _VALUES_PER_WARP // block_columns),
        "BLOCK_COLUMNS": block_columns,
        "num_warps": num_warps_for(block_columns),
    }


@triton.jit
def load_norm_weights(pointers: tl.tensor, mask: tl.tensor, is_centred: tl.tensor) -> tl.tensor:
    """Return what a norm multiplies by, in float32."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32) + is_centred


@triton.jit
def inverse_rms(
    values: tl.tensor,  # [row, column] float32. The columns from WIDTH on are zeros.
    weights: tl.tensor,
    eps: tl.tensor,
    scales_input: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return `[row, 1]`: the factor that turns `values * weights` into the norm's result."""
    measured = tl.where(scales_input != 0, values * weights, values)
    return tl.rsqrt(tl.sum(measured * measured, axis=1)[:, None] / WIDTH + eps)


@triton.jit
def rms_norm(
    values: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    scales_input: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the norm of each row. The arguments are those of `inverse_rms`."""
    return values * inverse_rms(values, weights, eps, scales_input, WIDTH) * weights


@kernel(aligned="x residual total normed norm_weight")
def add_rms_norm(
    x: tl.tensor,  # [row, WIDTH], as `residual`, `total` and `normed` are
    residual: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    norm_weight: tl.tensor,  # [WIDTH]
    eps: float,
    is_centred: int,
    scales_input: int,
    num_rows: int,
    WIDTH: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program adds the residual to BLOCK_ROWS rows, and norms the sums."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    if HAS_RESIDUAL:
        values += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
        # The norm reads the rounded sum, as it would if it were a separate op.
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask)
        values = rounded.to(tl.float32)
    weights = load_norm_weights(norm_weight + columns, columns < WIDTH, is_centred)
    values = rms_norm(values, weights, eps, scales_input, WIDTH)
    tl.store(normed + offsets, values.to(normed.dtype.element_ty), mask)


@kernel(aligned="x residual residual_weight branch_weight out norm_weight")
def residual_sum(
    x: tl.tensor,  # [row, WIDTH], as `residual` and `out` are
    residual: tl.tensor,
    residual_weight: tl.tensor,  # [WIDTH] float32, as `branch_weight` is
    branch_weight: tl.tensor,
    out: tl.tensor,
    norm_weight: tl.tensor,  # [WIDTH]
    eps: float,
    is_centred: int,
    scales_input: int,
    num_rows: int,
    WIDTH: tl.constexpr,
    HAS_NORM: tl.constexpr,
    HAS_WEIGHTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program norms BLOCK_ROWS rows of a branch's output, and adds them to the residual."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)
    branch = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    stream = tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    if HAS_NORM:
        weights = load_norm_weights(norm_weight + columns, columns < WIDTH, is_centred)
        branch = rms_norm(branch, weights, eps, scales_input, WIDTH)
    if HAS_WEIGHTS:
        stream *= tl.load(residual_weight + columns, columns < WIDTH, other=0.0)
        branch *= tl.load(branch_weight + columns, columns < WIDTH, other=0.0)
    tl.store(out + offsets, (stream + branch).to(out.dtype.element_ty), mask)
