"""The products that cuBLAS cannot do: with quantized weights, and with each row's own expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import Matrix
from splitflash.kernels.quantized import Quantized
from splitflash.kernels.triton.launching import ceil_div, kernel, launch


class ExpertRows(NamedTuple):
    """Lists the rows that chose each expert. Row `token * top_k + choice` is one token's choice."""

    rows: Tensor  # [expert, token] int32. Only the first `counts[expert]` entries are set.
    counts: Tensor  # [expert] int32


def multiply_quantized(x: Tensor, matrix: Matrix, out_dtype: torch.dtype) -> Tensor:
    """Return `x @ weight.T + bias`, without the activation."""
    num_rows = len(x)
    out = x.new_empty((num_rows, len(matrix.data)), dtype=out_dtype)
    _launch_product(x, matrix, out, _choose_tiling(num_rows, x.itemsize), expert_rows=None)
    return out


def multiply_by_expert(x: Tensor, matrix: Matrix, expert_rows: ExpertRows, top_k: int) -> Tensor:
    """Return `[token * top_k, weight row]`, of which only the listed rows are written.

    The result has the expert's bias, and no activation.
    `x` has a row for each token, or a row for each choice of each token.
    """
    num_experts, num_tokens = expert_rows.rows.shape
    out = x.new_empty(num_tokens * top_k, matrix.data.shape[1])
    # The tiles suit an expert that gets twice its even share of the rows.
    expected_rows = min(num_tokens, ceil_div(2 * num_tokens * top_k, num_experts))
    _launch_product(x, matrix, out, _choose_tiling(expected_rows, x.itemsize), expert_rows)
    return out


def _choose_tiling(num_rows: int, itemsize: int) -> dict[str, int]:
    # A product of few rows waits for memory, and narrow tiles put more multiprocessors on that.
    if num_rows <= 16:
        return {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 256 // itemsize, "num_stages": 4}
    return {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 128 // itemsize, "num_stages": 3}


def _scales_apply_to_sums(quantized: Quantized | None, dtype: torch.dtype) -> bool:
    """Tell whether the groups' scales multiply the float32 sums, and not the weights.

    Scaling the weights allows longer steps, but is right only if `dtype` holds them exactly.
    It does not for FP8, whose scales are float32, and float16 lacks the range for MXFP4.
    """
    if quantized is None or quantized.scales is None:
        return False
    return quantized.bits == 8 or (quantized.is_mxfp4 and dtype == torch.float16)


def _launch_product(
    x: Tensor, matrix: Matrix, out: Tensor, tiling: dict[str, int], expert_rows: ExpertRows | None
) -> None:
    quantized = matrix.quantized
    bits, group = quantized.kind if quantized else (0, 0)
    scales_sums = _scales_apply_to_sums(quantized, x.dtype)
    if scales_sums:  # each step along the inputs must lie within one scale's group
        tiling["BLOCK_K"] = min(tiling["BLOCK_K"], group)
    # `x` stands in for each pointer that the kernel does not read.
    factors = quantized.factors if quantized else x
    scales = x if quantized is None or quantized.scales is None else quantized.scales

    num_outputs = out.shape[1]
    num_column_tiles = ceil_div(num_outputs, tiling["BLOCK_N"])
    if expert_rows is None:
        row_lists = row_counts = x
        max_rows = len(x)
        fan_out = 1
        grid = (num_column_tiles, ceil_div(max_rows, tiling["BLOCK_M"]), 1)
    else:
        row_lists, row_counts = expert_rows
        max_rows = row_lists.shape[1]
        fan_out = len(out) // max(len(x), 1)
        # Only the device knows how many rows an expert has, so one program loops over them all.
        grid = (num_column_tiles, 1, len(matrix.data))
    launch(
        product,
        grid,
        x,
        matrix.data,
        factors,
        scales,
        x if matrix.bias is None else matrix.bias,
        out,
        row_lists,
        row_counts,
        max_rows,
        fan_out,
        NUM_INPUTS=matrix.inputs,
        NUM_OUTPUTS=num_outputs,
        BITS=bits,
        GROUP=group,
        SCALES_SUMS=scales_sums,
        HAS_BIAS=matrix.bias is not None,
        HAS_EXPERTS=expert_rows is not None,
        **tiling,
    )


@triton.jit
def _decode(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Convert E4M3 or E2M1 codes to float16 without an FP8 unit, which sm80 lacks.

    A code's bits, shifted into place, are those of a float16 that is too small by a power of two.
    """
    codes = codes.to(tl.uint16)
    magnitude = codes & ((1 << (BITS - 1)) - 1)
    sign = (codes >> (BITS - 1)) << 15
    bits = (sign | magnitude << (7 if BITS == 8 else 9)).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) * (256.0 if BITS == 8 else 16384.0)


@triton.jit
def _decode_scales(scales: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Convert NVFP4's scales to float16, and MXFP4's to float32. FP8's are float32 already."""
    if BITS == 8:
        decoded = scales
    elif GROUP == 16:
        decoded = _decode(scales, 8)
    else:
        # An E8M0 byte is a float32's exponent. The byte 0 is 2**-127, which is subnormal there.
        decoded = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return decoded


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    weight_rows: tl.tensor,  # [BLOCK_N, 1]
    first_input: int,
    NUM_INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALES_SUMS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return a decoded `[BLOCK_N, BLOCK_K]` tile, with its scales unless those apply to sums."""
    if BITS == 4:
        NUM_BYTES: tl.constexpr = NUM_INPUTS // 2
        pairs = first_input // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        packed = tl.load(codes + weight_rows * NUM_BYTES + pairs, pairs < NUM_BYTES, other=0)
        weights = tl.interleave(_decode(packed & 15, 4), _decode(packed >> 4, 4))
        if not SCALES_SUMS:
            NUM_GROUPS: tl.constexpr = (NUM_INPUTS - 1) // GROUP + 1
            groups = first_input // GROUP + tl.arange(0, BLOCK_K // GROUP)[None, :]
            scale_pointers = scales + weight_rows * NUM_GROUPS + groups
            scale_codes = tl.load(scale_pointers, groups < NUM_GROUPS, other=0)
            # A code times its scale has at most six significant bits, so no dtype rounds it.
            by_group = tl.reshape(weights, [BLOCK_N, BLOCK_K // GROUP, GROUP])
            scaled = by_group * _decode_scales(scale_codes, BITS, GROUP)[:, :, None]
            weights = tl.reshape(scaled, [BLOCK_N, BLOCK_K])
    else:
        inputs = first_input + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(codes + weight_rows * NUM_INPUTS + inputs, inputs < NUM_INPUTS, other=0)
        if BITS == 8:
            weights = _decode(weights, 8)
    return weights


@kernel(aligned="x codes factors scales out")
def product(
    x: tl.tensor,  # [row, input]
    codes: tl.tensor,  # [expert, output, input]. If BITS is 0, they are plain values.
    factors: tl.tensor,  # [expert, output]
    scales: tl.tensor,  # [expert, output, group]
    bias: tl.tensor,  # [expert, output]
    out: tl.tensor,  # [row, output]
    row_lists: tl.tensor,  # [expert, max_rows]: the rows of `out` that each expert computes
    row_counts: tl.tensor,  # [expert]
    max_rows: int,  # Without experts, this is the number of rows.
    fan_out: int,  # So many consecutive rows of `out` are computed from one row of `x`.
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALES_SUMS: tl.constexpr,  # a group's scale multiplies its sums, and not its weights
    HAS_BIAS: tl.constexpr,
    HAS_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # rows
    BLOCK_N: tl.constexpr,  # outputs
    BLOCK_K: tl.constexpr,  # inputs
) -> None:
    """One program computes BLOCK_N outputs, for BLOCK_M rows or for all of one expert's rows."""
    expert = tl.program_id(2).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    num_rows = tl.load(row_counts + expert) if HAS_EXPERTS else max_rows
    # Rows and columns past the end repeat the last one, and are not stored.
    weight_rows = expert * NUM_OUTPUTS + tl.minimum(columns, NUM_OUTPUTS - 1)
    for first_row in range(tl.program_id(1) * BLOCK_M, num_rows, tl.num_programs(1) * BLOCK_M):
        tile_rows = first_row + tl.arange(0, BLOCK_M)
        out_rows = tl.minimum(tile_rows, num_rows - 1)
        if HAS_EXPERTS:
            out_rows = tl.load(row_lists + expert * max_rows + out_rows)
        x_pointers = x + (out_rows // fan_out).to(tl.int64)[:, None] * NUM_INPUTS

        sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first_input in range(0, NUM_INPUTS, BLOCK_K):
            inputs = first_input + tl.arange(0, BLOCK_K)[None, :]
            x_tile = tl.load(x_pointers + inputs, inputs < NUM_INPUTS, other=0.0)
            weights = _load_weights(
                codes,
                scales,
                weight_rows[:, None],
                first_input,
                NUM_INPUTS,
                BITS,
                GROUP,
                SCALES_SUMS,
                BLOCK_N,
                BLOCK_K,
            )
            weights = tl.trans(weights.to(x_tile.dtype))
            if SCALES_SUMS:
                row_scales = scales + weight_rows * ((NUM_INPUTS - 1) // GROUP + 1)
                scale = _decode_scales(tl.load(row_scales + first_input // GROUP), BITS, GROUP)
                sums += tl.dot(x_tile, weights, input_precision="ieee") * scale[None, :]
            else:
                sums = tl.dot(x_tile, weights, sums, input_precision="ieee")
        if BITS > 0:
            sums *= tl.load(factors + weight_rows)[None, :]
        if HAS_BIAS:
            sums += tl.load(bias + weight_rows).to(tl.float32)[None, :]
        out_pointers = out + out_rows.to(tl.int64)[:, None] * NUM_OUTPUTS + columns[None, :]
        mask = (tile_rows < num_rows)[:, None] & (columns < NUM_OUTPUTS)[None, :]
        tl.store(out_pointers, sums.to(out.dtype.element_ty), mask)
