"""Norms, gates and matrix products on a GPU. cuBLAS does the unquantized products."""

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.interface import Matrix, Norm
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.products import multiply_quantized

_GATE_BLOCK = 1024


class TritonLinearOps:
    fuses_norm_and_residual = False

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        _, normed = _add_and_normalize(x, None, norm)
        return normed

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return _add_and_normalize(x, residual, norm)

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm:
            x = self.norm(x, norm)
        y = _multiply(x, matrix, x.dtype)
        if matrix.gated:
            y = silu_and_mul(y)
        return y if residual is None else y.add_(residual)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _multiply(x, matrix, torch.float32)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        num_rows, width = x.shape
        out = torch.empty_like(x)
        launch(
            multiply_by_sigmoid,
            (ceil_div(num_rows * width, _GATE_BLOCK),),
            x,
            gate,
            x if residual is None else residual,  # a pointer that is not read must still be given
            out,
            num_rows,
            WIDTH=width,
            HAS_GATE_PER_ROW=gate.shape[1] == 1,
            HAS_RESIDUAL=residual is not None,
            BLOCK=_GATE_BLOCK,
        )
        return out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, from `[row, 2 * width]`."""
    num_rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    grid = (ceil_div(num_rows * width, _GATE_BLOCK),)
    launch(silu_gate, grid, gate_up, out, num_rows, WIDTH=width, BLOCK=_GATE_BLOCK)
    return out


def _multiply(x: Tensor, matrix: Matrix, out_dtype: torch.dtype) -> Tensor:
    """Return the product with its bias, before any gate."""
    if matrix.quantized:
        y = multiply_quantized(x, matrix, out_dtype)
    elif x.is_cuda and x.dtype != out_dtype:  # cuBLAS can write its float32 sums unrounded
        y = torch.mm(x, matrix.data.T, out_dtype=out_dtype)
    else:
        return F.linear(x, matrix.data, matrix.bias).to(out_dtype)
    return y if matrix.bias is None else y.add_(matrix.bias)


def _add_and_normalize(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the sum of `x` and any residual, and the norm of that sum."""
    num_tokens, width = x.shape
    normed = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    block = next_power_of_two(width)
    launch(
        add_rms_norm,
        (num_tokens,),
        x,
        x if residual is None else residual,  # a pointer that is not read must still be given
        norm.weight,
        total,
        normed,
        norm.eps,
        float(norm.is_centred),
        WIDTH=width,
        BLOCK=block,
        HAS_RESIDUAL=residual is not None,
        num_warps=max(1, min(16, block // 512)),
    )
    return total, normed


@kernel(aligned="x residual weight total normed")
def add_rms_norm(
    x: tl.tensor,  # [token, WIDTH], as `residual`, `total` and `normed` are
    residual: tl.tensor,
    weight: tl.tensor,  # [WIDTH]
    total: tl.tensor,
    normed: tl.tensor,
    eps: float,
    weight_offset: float,  # 1 for a centred norm, and otherwise 0
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
) -> None:
    """One program adds the residual to one token's row, and norms it."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    if HAS_RESIDUAL:
        values += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
        # The norm reads the rounded sum, as it would if it were a separate op.
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask)
        values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + columns, mask, other=0.0).to(tl.float32) + weight_offset
    tl.store(normed + offsets, values.to(normed.dtype.element_ty), mask)


@kernel(aligned="gate_up out")
def silu_gate(
    gate_up: tl.tensor,  # [row, 2 * WIDTH]
    out: tl.tensor,  # [row, WIDTH]
    num_rows: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes BLOCK consecutive values of the result, which may span rows."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = offsets // WIDTH
    gate_pointers = gate_up + offsets + rows * WIDTH
    mask = rows < num_rows
    gates = tl.load(gate_pointers, mask, other=0.0).to(tl.float32)
    ups = tl.load(gate_pointers + WIDTH, mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, (gates * tl.sigmoid(gates) * ups).to(out.dtype.element_ty), mask)


@kernel(aligned="x gate residual out")
def multiply_by_sigmoid(
    x: tl.tensor,  # [row, WIDTH], as `residual` and `out` are
    gate: tl.tensor,  # [row, WIDTH], or [row, 1] with HAS_GATE_PER_ROW
    residual: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    HAS_GATE_PER_ROW: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes BLOCK consecutive values of the result, which may span rows."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = offsets // WIDTH
    mask = rows < num_rows
    gates = tl.load(gate + (rows if HAS_GATE_PER_ROW else offsets), mask, other=0.0).to(tl.float32)
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32) * tl.sigmoid(gates)
    if HAS_RESIDUAL:
        values += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask)
