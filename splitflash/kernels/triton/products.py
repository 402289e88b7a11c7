"""The products that cuBLAS cannot do: with quantized weights, and with each row's own expert."""

import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.base import Matrix
from splitflash.kernels.triton.launching import blocks, kernel, launch


def multiply(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    """Into `[row, weight's row]`, without the bias and the gate."""
    tiling = _tiling(len(x), x.itemsize)
    _launch(x, matrix, out, None, len(x), 1, blocks(len(x), tiling["ROWS"]), tiling)
    return out


def multiply_by_expert(
    x: Tensor, matrix: Matrix, places: Tensor, counts: Tensor, chosen: int
) -> Tensor:
    """`[token * chosen, weight's row]`, of which only the `places` are written.

    `x` has a row for each token, or for each place. Only the device knows how many rows an expert
    has, so one program loops over them all.
    """
    (experts, tokens), rows = places.shape, matrix.data.shape[1]
    out = x.new_empty(tokens * chosen, rows)
    tiling = _tiling(min(tokens, blocks(2 * tokens * chosen, experts)), x.itemsize)
    _launch(x, matrix, out, (places, counts), tokens, len(out) // max(len(x), 1), 1, tiling)
    return out


def _tiling(rows: int, itemsize: int) -> dict[str, int]:
    """Few rows wait for memory, and narrow tiles put more multiprocessors to work on that."""
    if rows <= 16:
        return {"ROWS": 16, "COLUMNS": 32, "DEPTH": 256 // itemsize, "num_stages": 4}
    return {"ROWS": 64, "COLUMNS": 64, "DEPTH": 128 // itemsize, "num_stages": 3}


def _launch(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    routing: tuple[Tensor, Tensor] | None,
    rows: int,
    sharing: int,
    row_programs: int,
    tiling: dict[str, int],
) -> None:
    weight, outputs = matrix.quantized, out.shape[1]
    bits, group = weight.kind if weight else (0, 0)
    if bits == 8 and group:  # a step of depth then has one scale
        tiling["DEPTH"] = min(tiling["DEPTH"], group)
    scales = x if weight is None or weight.scales is None else weight.scales
    launch(
        product,
        (blocks(outputs, tiling["COLUMNS"]), row_programs, len(matrix.data) if routing else 1),
        *(x, matrix.data, weight.factors if weight else x, scales, out),
        *(*(routing or (x, x)), rows, sharing),
        INPUTS=matrix.inputs,
        OUTPUTS=outputs,
        BITS=bits,
        GROUP=group,
        ROUTED=routing is not None,
        **tiling,
    )


@triton.jit
def _decode(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E4M3 or E2M1 as float16, whose own bits they are but for a power of two. sm80 has no FP8."""
    codes = codes.to(tl.uint16)
    size, sign = codes & ((1 << (BITS - 1)) - 1), (codes >> (BITS - 1)) << 15
    bits = (sign | size << (7 if BITS == 8 else 9)).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) * (256.0 if BITS == 8 else 16384.0)


@triton.jit
def _weights(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    start: int,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`[COLUMNS, DEPTH]`. An NVFP4 code times its scale has six bits, so no dtype rounds it."""
    if BITS == 4:
        pairs = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        groups = start // 16 + tl.arange(0, DEPTH // 16)[None, :]
        both = tl.load(codes + rows * (INPUTS // 2) + pairs, pairs < INPUTS // 2, other=0)
        scale = tl.load(scales + rows * (INPUTS // 16) + groups, groups < INPUTS // 16, other=0)
        values = tl.interleave(_decode(both & 15, 4), _decode(both >> 4, 4))
        values = tl.reshape(values, [COLUMNS, DEPTH // 16, 16]) * _decode(scale, 8)[:, :, None]
        weights = tl.reshape(values, [COLUMNS, DEPTH])
    else:
        depths = start + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(codes + rows * INPUTS + depths, depths < INPUTS, other=0)
        if BITS == 8:
            weights = _decode(weights, 8)
    return weights


@kernel(aligned="x codes factors scales out")
def product(
    x: tl.tensor,
    codes: tl.tensor,  # [expert, output, input]. With no BITS, they are plain values.
    factors: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,  # [expert, row]: the rows of `out` that are each one's
    counts: tl.tensor,
    rows: int,
    sharing: int,  # so many rows of `out` are made from one of `x`
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROUTED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, columns = (
        tl.program_id(2).to(tl.int64),
        tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS),
    )
    count = tl.load(counts + expert) if ROUTED else rows
    weight_rows = expert * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
    for first in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        wanted = first + tl.arange(0, ROWS)
        to = tl.minimum(wanted, count - 1)
        if ROUTED:
            to = tl.load(places + expert * rows + to)
        inputs = x + (to // sharing).to(tl.int64)[:, None] * INPUTS

        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            depths = start + tl.arange(0, DEPTH)[None, :]
            left = tl.load(inputs + depths, depths < INPUTS, other=0.0)
            right = _weights(
                codes, scales, weight_rows[:, None], start, INPUTS, BITS, COLUMNS, DEPTH
            )
            right = tl.trans(right.to(left.dtype))
            if BITS == 8 and GROUP > 0:
                scale = tl.load(scales + weight_rows * ((INPUTS - 1) // GROUP + 1) + start // GROUP)
                sums += tl.dot(left, right, input_precision="ieee") * scale[None, :]
            else:
                sums = tl.dot(left, right, sums, input_precision="ieee")
        if BITS > 0:
            sums *= tl.load(factors + weight_rows)[None, :]
        results = out + to.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
        inside = (wanted < count)[:, None] & (columns < OUTPUTS)[None, :]
        tl.store(results, sums.to(out.dtype.element_ty), inside)
