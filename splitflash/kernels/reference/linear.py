"""Embeddings, norms and matrix products in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.composed import ComposedLinearOps
from splitflash.kernels.interface import (
    CLAMPED_SILU_ALPHA,
    CLAMPED_SILU_LIMIT,
    Activation,
    Matrix,
    Norm,
    ResidualWeights,
)
from splitflash.kernels.quantized import (
    E4M3_MAX,
    MIN_ACTIVATION_SCALE,
    Fp8Activations,
    Quantized,
    Weight,
)


class ReferenceLinearOps(ComposedLinearOps):
    fuses_norm_and_residual = False
    fp8_activations = False
    int8_activations = False

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = True,
    ) -> Matrix:
        return as_matrix(weight, bias, activation)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        return dense_weight(matrix, token_ids)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x.float(), norm).to(x.dtype)

    def add_residual(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm | None = None,
        weights: ResidualWeights | None = None,
    ) -> Tensor:
        if norm:
            x = self.norm(x, norm)
        if weights is None:
            return residual + x
        return (weights.residual * residual + weights.branch * x).to(x.dtype)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> Tensor:
        y = x.float() * factor
        if soft_cap:
            y = soft_cap * torch.tanh(y / soft_cap)
        return y.to(x.dtype)

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm:
            x = self.norm(x, norm)
        y = multiply(x, matrix, self.fp8_activations)
        if matrix.activation:
            y = activate(y, matrix.activation)
        return y if residual is None else residual + y

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return multiply(x, matrix, self.fp8_activations).float()

    def sigmoid_gate(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        y = (x * gate.float().sigmoid()).to(x.dtype)
        return y if residual is None else residual + y


def as_matrix(weight: Weight, bias: Tensor | None, activation: Activation | None) -> Matrix:
    """Wrap a `[..., row, input]` weight without changing its layout."""
    *_, num_rows, num_inputs = weight.shape
    num_outputs = num_rows // 2 if activation else num_rows
    if isinstance(weight, Quantized):
        return Matrix(weight.codes, bias, num_inputs, num_outputs, activation, quantized=weight)
    return Matrix(weight, bias, num_inputs, num_outputs, activation)


def dense_weight(matrix: Matrix, index: Tensor | int | slice = slice(None)) -> Tensor:
    """Return `weight[index]`, dequantized to the dtype of the activations."""
    quantized = matrix.quantized
    if quantized is None:
        return matrix.data[index]
    return quantized.map(lambda tensor: tensor[index]).unpacked().to(quantized.dtype)


def float_product(x: Tensor, matrix: Matrix) -> Tensor:
    return multiply(x, matrix, fp8_activations=False).float()


def multiply(
    x: Tensor, matrix: Matrix, fp8_activations: bool, index: int | slice = slice(None)
) -> Tensor:
    """Return the product with its bias, before any activation. `index` picks an expert."""
    quantized = matrix.quantized
    bias = None if matrix.bias is None else matrix.bias[index]
    if not (fp8_activations and quantized and quantized.activations):
        return F.linear(x, dense_weight(matrix, index), bias)
    weight = quantized.map(lambda tensor: tensor[index]).unpacked()
    y = F.linear(round_to_fp8(x, quantized.activations), weight)
    return (y if bias is None else y + bias).to(x.dtype)


def round_to_fp8(x: Tensor, activations: Fp8Activations) -> Tensor:
    """Return, in float32, what `[token, input]` stands for once it is quantized."""
    width = x.shape[1]
    group = activations.group or width
    by_group = F.pad(x.float(), (0, -width % group)).unflatten(1, (-1, group))
    largest = by_group.abs().amax(dim=2, keepdim=True)
    if activations.scale:
        scales = torch.full_like(largest, activations.scale)
    else:
        # On a GPU, torch divides by a plain number less exactly than by a tensor.
        scales = (largest / torch.full_like(largest, E4M3_MAX)).clamp(min=MIN_ACTIVATION_SCALE)
    codes = (by_group / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return (codes.float() * scales).flatten(1)[:, :width]


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.tensor_split(2, dim=1)
    match activation:
        case Activation.SILU:
            return F.silu(gate) * up
        case Activation.GELU_TANH:
            return F.gelu(gate, approximate="tanh") * up
        case Activation.CLAMPED_SILU:
            gate = gate.clamp(max=CLAMPED_SILU_LIMIT)
            up = up.clamp(-CLAMPED_SILU_LIMIT, CLAMPED_SILU_LIMIT)
            return gate * torch.sigmoid(CLAMPED_SILU_ALPHA * gate) * (up + 1)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    weight = 1 + norm.weight.float() if norm.is_centred else norm.weight
    if norm.scales_input:
        return _normalize(x * weight, norm.eps)
    return _normalize(x, norm.eps) * weight


def _normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)
