"""The kernel for products that torch lacks: by packed weights, by blocks of FP8, and by experts.

It computes the transpose, `weights @ x.T`. On sm90 a matrix instruction takes its left side from
registers, where the decoded weights are, and lets its right side be as narrow as a small batch.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import Matrix
from splitflash.kernels.quantized import Quantized, WeightFormat
from splitflash.kernels.triton.fp8 import Fp8Rows
from splitflash.kernels.triton.launching import Gpu, ceil_div, kernel, launch
from splitflash.kernels.triton.tiling import choose_tile, count_depth_splits
from splitflash.kernels.triton.unpacking import (
    PLAIN,
    apply_group_scales,
    decode_scales,
    load_columns,
    load_weights,
)

_SUM_BLOCK = 512
# This is all that a thread can have. Left to choose, ptxas may spill to fit in one more program.
_MAX_REGISTERS = 255


class ExpertRows(NamedTuple):
    """Lists the rows that chose each expert. Row `token * top_k + choice` is one token's choice."""

    rows: Tensor  # [expert, token] int32. Only the first `counts[expert]` entries are set.
    counts: Tensor  # [expert] int32


class Load(NamedTuple):
    """The work that a launch is tiled for. The results are right for any other work too."""

    num_tokens: int
    rows_per_matrix: int
    num_matrices: int = 1  # the experts that get any row


def launch_product(
    gpu: Gpu,
    rows: Tensor | Fp8Rows,
    matrix: Matrix,
    out: Tensor,
    load: Load,
    expert_rows: ExpertRows | None = None,
) -> None:
    """Write `rows @ weight.T + bias` to `out`."""
    # `x` stands in for each pointer that the kernel does not read.
    is_fp8 = isinstance(rows, Fp8Rows)
    x, x_scales, x_group = rows if isinstance(rows, Fp8Rows) else (rows, rows, 0)
    quantized = matrix.quantized
    group = quantized.group if quantized else 0
    factors = quantized.factors if quantized else x
    scales = x if quantized is None or quantized.scales is None else quantized.scales
    zero_points = quantized.zero_points if quantized else None
    is_integer = quantized is not None and quantized.format.is_integer
    scales_sums = _scales_apply_to_sums(quantized, x.dtype)

    # A step lies within one group of each side whose scale multiplies the step's sums.
    max_step = min(filter(None, (x_group, group if scales_sums else 0)), default=None)
    tile = choose_tile(
        gpu,
        load.rows_per_matrix,
        matrix.inputs,
        x.itemsize,
        max_step,
        is_integer=is_integer,
    )
    num_outputs = out.shape[1]
    num_column_tiles = ceil_div(num_outputs, tile.outputs)
    num_rounds = ceil_div(matrix.inputs, tile.inputs * tile.steps_per_round)
    num_programs = num_column_tiles * load.num_matrices
    num_splits = count_depth_splits(gpu, load.num_tokens, num_programs, num_rounds)
    sums = out if num_splits == 1 else out.new_empty((num_splits, *out.shape), dtype=torch.float32)

    if expert_rows is None:
        row_lists = row_counts = x
        max_rows = len(x)
        grid = (ceil_div(max_rows, tile.rows), num_column_tiles, num_splits)
    else:
        row_lists, row_counts = expert_rows
        max_rows = row_lists.shape[1]
        # Only the device knows an expert's rows. If there are more, each program takes several.
        num_row_tiles = ceil_div(min(max_rows, load.rows_per_matrix), tile.rows)
        grid = (num_row_tiles, num_column_tiles, len(matrix.data) * num_splits)
    launch(
        product,
        grid,
        x,
        x_scales,
        matrix.data.view(x.dtype) if is_fp8 else matrix.data,
        factors,
        scales,
        x if zero_points is None else zero_points,
        x if matrix.bias is None else matrix.bias,
        sums,
        row_lists,
        row_counts,
        max_rows,
        len(x),
        len(out),
        len(out) // max(len(x), 1),
        num_splits,
        NUM_INPUTS=matrix.inputs,
        NUM_OUTPUTS=num_outputs,
        FORMAT=quantized.format.value if quantized else PLAIN.value,
        GROUP=group,
        HAS_ZERO_POINTS=zero_points is not None,
        SCALES_SUMS=scales_sums,
        X_IS_FP8=is_fp8,
        X_GROUP=x_group,
        SUMS_BY_STEP=scales_sums or x_group > 0 or (is_fp8 and gpu.capability == 89),
        HAS_FP8=gpu.has_fp8,
        HAS_BIAS=matrix.bias is not None,
        HAS_EXPERTS=expert_rows is not None,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.outputs,
        BLOCK_K=tile.inputs,
        STEPS_PER_ROUND=tile.steps_per_round,
        num_warps=tile.num_warps,
        maxnreg=_MAX_REGISTERS,
        NUM_STAGES=tile.num_stages,
    )
    if num_splits > 1:
        sum_grid = (len(out), ceil_div(num_outputs, _SUM_BLOCK))
        launch(sum_splits, sum_grid, sums, out, num_splits, WIDTH=num_outputs, BLOCK=_SUM_BLOCK)


def _scales_apply_to_sums(quantized: Quantized | None, dtype: torch.dtype) -> bool:
    """Tell whether the groups' scales multiply each step's float32 sums, and not the weights.

    Scaling the weights allows longer steps, but is right only if `dtype` holds them exactly.
    It does not for FP8 and integers, whose scales have too many bits.
    And float16 lacks the range for MXFP4.
    A row's only scale needs neither, since it multiplies the total, as the row's factor does.
    """
    if quantized is None or quantized.scales is None or quantized.scales.shape[-1] == 1:
        return False
    if quantized.format is WeightFormat.MXFP4:
        return dtype == torch.float16
    return quantized.format is not WeightFormat.NVFP4


@kernel(aligned="x codes factors scales out")
def product(
    x: tl.tensor,  # [row, input]
    x_scales: tl.tensor,  # [group, row], with X_IS_FP8
    codes: tl.tensor,  # [expert, output, byte], or plain values
    factors: tl.tensor,  # [expert, output]
    scales: tl.tensor,  # [expert, output, group]
    zero_points: tl.tensor,  # [expert, output, group]
    bias: tl.tensor,  # [expert, output]
    out: tl.tensor,  # [split, num_out_rows, output]
    row_lists: tl.tensor,  # [expert, max_rows]: the rows of `out` that each expert computes
    row_counts: tl.tensor,  # [expert]
    max_rows: int,  # Without experts, this is the number of rows.
    num_x_rows: int,
    num_out_rows: int,
    fan_out: int,  # So many consecutive rows of `out` are computed from one row of `x`.
    num_splits: int,
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,  # a `WeightFormat`, or PLAIN
    GROUP: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    SCALES_SUMS: tl.constexpr,  # a group's scale multiplies its sums, and not its weights
    X_IS_FP8: tl.constexpr,  # the codes are then multiplied as they are
    X_GROUP: tl.constexpr,
    SUMS_BY_STEP: tl.constexpr,  # each step's products are summed from zero, and then added
    HAS_FP8: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # rows
    BLOCK_N: tl.constexpr,  # outputs
    BLOCK_K: tl.constexpr,  # inputs
    STEPS_PER_ROUND: tl.constexpr,  # It divides the number of steps.
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program sums one split of the inputs, for BLOCK_N outputs and its tiles of rows.

    Rows are the grid's first axis, so that programs which run together share weights in the cache.
    """
    NUM_ROUNDS: tl.constexpr = (NUM_INPUTS - 1) // (BLOCK_K * STEPS_PER_ROUND) + 1
    NUM_GROUPS: tl.constexpr = (NUM_INPUTS - 1) // GROUP + 1 if GROUP > 0 else 0
    HALF: tl.constexpr = tl.bfloat16 if x.dtype.element_ty.is_bf16() else tl.float16
    expert = (tl.program_id(2) // num_splits).to(tl.int64)
    split = tl.program_id(2) % num_splits
    first_round = split * NUM_ROUNDS // num_splits
    end_round = (split + 1) * NUM_ROUNDS // num_splits
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    num_rows = tl.load(row_counts + expert) if HAS_EXPERTS else max_rows
    # Rows and columns past the end repeat the last one, and are not stored.
    weight_rows = expert * NUM_OUTPUTS + tl.minimum(columns, NUM_OUTPUTS - 1)
    row_list = row_lists + expert * max_rows
    row_stride = tl.num_programs(0) * BLOCK_M
    # Whatever the compiler hoisted out of this loop would take registers from the inner one.
    for first_row in tl.range(tl.program_id(0) * BLOCK_M, num_rows, row_stride, disable_licm=True):
        tile_rows = first_row + tl.arange(0, BLOCK_M)
        x_rows = tl.minimum(tile_rows, num_rows - 1)
        if HAS_EXPERTS:
            x_rows = tl.load(row_list + x_rows) // fan_out
        x_pointers = x + x_rows.to(tl.int64) * NUM_INPUTS

        sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        # Given here and not at launch, `num_stages` also prefetches the scales.
        for round_index in tl.range(first_round, end_round, num_stages=NUM_STAGES):
            for step in tl.static_range(STEPS_PER_ROUND):
                first_input = (round_index * STEPS_PER_ROUND + step) * BLOCK_K
                x_tile = load_columns(x_pointers, first_input, NUM_INPUTS, BLOCK_K)
                weights = load_weights(
                    codes,
                    zero_points,
                    weight_rows,
                    first_input,
                    NUM_INPUTS,
                    PLAIN if X_IS_FP8 else FORMAT,
                    GROUP,
                    HAS_ZERO_POINTS,
                    HALF,
                    HAS_FP8,
                    BLOCK_K,
                )
                if NUM_GROUPS > 1 and not SCALES_SUMS:
                    weights = apply_group_scales(
                        weights,
                        scales,
                        weight_rows,
                        first_input,
                        NUM_INPUTS,
                        FORMAT,
                        GROUP,
                        HAS_FP8,
                    )
                weights = weights.to(x_tile.dtype)
                # sm89 and sm90 sum FP8 products with fewer bits than float32 has, so each step
                # starts anew. Triton sees to that only on sm90. On sm89, `max_num_imprecise_acc`
                # just keeps it from folding our own addition back into the product.
                if SUMS_BY_STEP:
                    step_sums = tl.dot(
                        weights,
                        tl.trans(x_tile),
                        input_precision="ieee",
                        max_num_imprecise_acc=None if SCALES_SUMS or X_GROUP > 0 else BLOCK_K,
                    )
                    if SCALES_SUMS:
                        stored = tl.load(scales + weight_rows * NUM_GROUPS + first_input // GROUP)
                        step_sums *= decode_scales(stored, FORMAT, HALF, HAS_FP8)[:, None]
                    if X_GROUP > 0:
                        group_scales = x_scales + first_input // X_GROUP * num_x_rows
                        step_sums *= tl.load(group_scales + x_rows)[None, :]
                    sums += step_sums
                else:
                    sums = tl.dot(
                        weights,
                        tl.trans(x_tile),
                        sums,
                        input_precision="ieee",
                        max_num_imprecise_acc=BLOCK_K if X_IS_FP8 else None,
                    )

        # Reading the list again spares the inner loop the registers that would have kept it.
        is_row = tile_rows < num_rows
        out_rows = tl.load(row_list + tile_rows, is_row, other=0) if HAS_EXPERTS else tile_rows
        if NUM_GROUPS == 1:
            sums *= decode_scales(tl.load(scales + weight_rows), FORMAT, HALF, HAS_FP8)[:, None]
        if FORMAT != PLAIN:
            sums *= tl.load(factors + weight_rows)[:, None]
        if X_IS_FP8 and X_GROUP == 0:
            sums *= tl.load(x_scales + out_rows // fan_out, is_row, other=0.0)[None, :]
        if HAS_BIAS:
            biases = tl.load(bias + weight_rows).to(tl.float32)
            sums += tl.where(split == 0, biases, 0.0)[:, None]
        row_pointers = out + (split * num_out_rows + out_rows).to(tl.int64) * NUM_OUTPUTS
        mask = (columns < NUM_OUTPUTS)[:, None] & is_row[None, :]
        tl.store(row_pointers[None, :] + columns[:, None], sums.to(out.dtype.element_ty), mask)


@kernel(aligned="partial_sums out")
def sum_splits(
    partial_sums: tl.tensor,  # [split, row, WIDTH]
    out: tl.tensor,  # [row, WIDTH]
    num_splits: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds up BLOCK columns of one row. The order is fixed, so results repeat."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(num_splits):
        split_row = split * tl.num_programs(0) + row
        total += tl.load(partial_sums + split_row * WIDTH + columns, columns < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
