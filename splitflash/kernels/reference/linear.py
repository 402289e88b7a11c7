"""Embeddings, norms and matrix products in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.composed import ComposedLinearOps
from splitflash.kernels.interface import Matrix, Norm
from splitflash.kernels.quantized import Quantized, Weight


class ReferenceLinearOps(ComposedLinearOps):
    fuses_norm_and_residual = False

    def pack(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = True
    ) -> Matrix:
        return as_matrix(weight, bias, gated)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        return dense_weight(matrix, token_ids)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x.float(), norm).to(x.dtype)

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm:
            x = self.norm(x, norm)
        y = F.linear(x, dense_weight(matrix), matrix.bias)
        if matrix.gated:
            y = silu_and_mul(y)
        return y if residual is None else residual + y

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return float_product(x, matrix)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        y = (x * gate.float().sigmoid()).to(x.dtype)
        return y if residual is None else residual + y


def as_matrix(weight: Weight, bias: Tensor | None, gated: bool) -> Matrix:
    """Wrap a `[..., row, input]` weight without changing its layout."""
    *_, num_rows, num_inputs = weight.shape
    num_outputs = num_rows // 2 if gated else num_rows
    if isinstance(weight, Quantized):
        return Matrix(weight.codes, bias, num_inputs, num_outputs, gated, quantized=weight)
    return Matrix(weight, bias, num_inputs, num_outputs, gated)


def dense_weight(matrix: Matrix, index: Tensor | int | slice = slice(None)) -> Tensor:
    """Return `weight[index]`, dequantized to the dtype of the activations."""
    quantized = matrix.quantized
    if quantized is None:
        return matrix.data[index]
    return quantized.map(lambda tensor: tensor[index]).unpacked().to(quantized.dtype)


def float_product(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x, dense_weight(matrix), matrix.bias).float()


def silu_and_mul(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[1] // 2
    return F.silu(gate_up[:, :width]) * gate_up[:, width:]


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    weight = 1 + norm.weight.float() if norm.is_centred else norm.weight
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * weight
