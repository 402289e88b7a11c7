"""Norms, gates and matrix products on a GPU."""

from torch import Tensor

from splitflash.kernels.interface import Matrix, Norm, ResidualWeights
from splitflash.kernels.triton.elementwise import activate, apply_scale, apply_sigmoid_gate
from splitflash.kernels.triton.norms import add_and_normalize, normalize_and_add
from splitflash.kernels.triton.products import Products


class TritonLinearOps:
    fuses_norm_and_residual = False
    _products: Products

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
        y = activate(self._products.multiply(x, matrix), matrix.activation)
        return y if residual is None else y.add_(residual)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._products.multiply_to_float32(x, matrix)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        return apply_sigmoid_gate(x, gate, residual)
