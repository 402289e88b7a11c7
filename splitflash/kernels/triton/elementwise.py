"""The kernels that treat each value on its own: activations, sigmoid gates and scales.

One program computes BLOCK consecutive values of the result, which may span rows.
Triton's interpreter has no tanh, so it is written as `2 * sigmoid(2x) - 1`.
"""

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import CLAMPED_SILU_ALPHA, CLAMPED_SILU_LIMIT, Activation
from splitflash.kernels.triton.launching import ceil_div, kernel, launch

_BLOCK = 1024


def activate(gate_up: Tensor, activation: Activation | None) -> Tensor:
    """Return `[row, width]` from `[row, 2 * width]`, or else the product of an ungated matrix."""
    if activation is None:
        return gate_up
    num_rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    launch(
        gated_activation,
        (ceil_div(num_rows * width, _BLOCK),),
        gate_up,
        out,
        num_rows,
        WIDTH=width,
        ACTIVATION=activation.name,
        CLAMPED_ALPHA=CLAMPED_SILU_ALPHA,
        CLAMPED_LIMIT=CLAMPED_SILU_LIMIT,
        BLOCK=_BLOCK,
    )
    return out


def apply_sigmoid_gate(x: Tensor, gate: Tensor, residual: Tensor | None) -> Tensor:
    num_rows, width = x.shape
    out = torch.empty_like(x)
    launch(
        multiply_by_sigmoid,
        (ceil_div(num_rows * width, _BLOCK),),
        x,
        gate,
        x if residual is None else residual,  # a pointer that is not read must still be given
        out,
        num_rows,
        WIDTH=width,
        HAS_GATE_PER_ROW=gate.shape[1] == 1,
        HAS_RESIDUAL=residual is not None,
        BLOCK=_BLOCK,
    )
    return out


def apply_scale(x: Tensor, factor: float, soft_cap: float | None) -> Tensor:
    num_rows, width = x.shape
    out = torch.empty_like(x)
    launch(
        scale_and_cap,
        (ceil_div(num_rows * width, _BLOCK),),
        x,
        out,
        float(factor),  # a config may give an integer, for which Triton would compile a variant
        float(soft_cap or 0),
        num_rows,
        WIDTH=width,
        HAS_SOFT_CAP=bool(soft_cap),
        BLOCK=_BLOCK,
    )
    return out


@kernel(aligned="gate_up out")
def gated_activation(
    gate_up: tl.tensor,  # [row, 2 * WIDTH]
    out: tl.tensor,  # [row, WIDTH]
    num_rows: int,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,  # the name of an `Activation`
    CLAMPED_ALPHA: tl.constexpr,
    CLAMPED_LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = offsets // WIDTH
    gate_pointers = gate_up + offsets + rows * WIDTH
    mask = rows < num_rows
    gates = tl.load(gate_pointers, mask, other=0.0).to(tl.float32)
    ups = tl.load(gate_pointers + WIDTH, mask, other=0.0).to(tl.float32)
    # Every activation has the form `gate * sigmoid(logit) * up`.
    if ACTIVATION == "GELU_TANH":
        logits = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)  # 2 * sqrt(2 / pi)
    elif ACTIVATION == "CLAMPED_SILU":
        gates = tl.minimum(gates, CLAMPED_LIMIT)
        ups = tl.clamp(ups, -CLAMPED_LIMIT, CLAMPED_LIMIT) + 1
        logits = gates * CLAMPED_ALPHA
    else:
        tl.static_assert(ACTIVATION == "SILU")
        logits = gates
    tl.store(out + offsets, (gates * tl.sigmoid(logits) * ups).to(out.dtype.element_ty), mask)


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
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = offsets // WIDTH
    mask = rows < num_rows
    gates = tl.load(gate + (rows if HAS_GATE_PER_ROW else offsets), mask, other=0.0).to(tl.float32)
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32) * tl.sigmoid(gates)
    if HAS_RESIDUAL:
        values += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask)


@kernel(aligned="x out")
def scale_and_cap(
    x: tl.tensor,  # [row, WIDTH], as `out` is
    out: tl.tensor,
    factor: float,
    soft_cap: float,
    num_rows: int,
    WIDTH: tl.constexpr,
    HAS_SOFT_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets // WIDTH < num_rows
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32) * factor
    if HAS_SOFT_CAP:
        values = (2 * tl.sigmoid(values * (2 / soft_cap)) - 1) * soft_cap
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask)
