"""Norms, gates and matrix products on a GPU. cuBLAS does the unquantized products."""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.interface import Matrix, Norm, ResidualWeights
from splitflash.kernels.triton.elementwise import activate, apply_scale, apply_sigmoid_gate
from splitflash.kernels.triton.norms import add_and_normalize, normalize_and_add
from splitflash.kernels.triton.products import multiply_quantized


class TritonLinearOps:
    fuses_norm_and_residual = False

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        _, normed = add_and_normalize(x, None, norm)
        return normed

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return add_and_normalize(x, residual, norm)

    def add_residual(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm | None = None,
        weights: ResidualWeights | None = None,
    ) -> Tensor:
        return normalize_and_add(x, residual, norm, weights)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> Tensor:
        return apply_scale(x, factor, soft_cap)

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm:
            x = self.norm(x, norm)
        y = activate(_multiply(x, matrix, x.dtype), matrix.activation)
        return y if residual is None else y.add_(residual)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _multiply(x, matrix, torch.float32)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        return apply_sigmoid_gate(x, gate, residual)


def _multiply(x: Tensor, matrix: Matrix, out_dtype: torch.dtype) -> Tensor:
    """Return the product with its bias, before any activation."""
    if matrix.quantized:
        return multiply_quantized(x, matrix, out_dtype)
    if x.is_cuda and x.dtype != out_dtype:  # cuBLAS can write its float32 sums unrounded
        y = torch.mm(x, matrix.data.T, out_dtype=out_dtype)
        return y if matrix.bias is None else y.add_(matrix.bias)
    return F.linear(x, matrix.data, matrix.bias).to(out_dtype)
