"""Embeddings, norms and matrix products on the CPU (native/linear.h and native/norm.h)."""

import torch
from torch import Tensor

from splitflash.kernels.composed import ComposedLinearOps
from splitflash.kernels.cpu.fields import address, native, norm_fields, optional_address
from splitflash.kernels.cpu.runtime import CpuRuntime, not_recordable
from splitflash.kernels.interface import Activation, Matrix, Norm, ResidualWeights
from splitflash.kernels.quantized import Weight


class CpuLinearOps(CpuRuntime, ComposedLinearOps):
    fuses_norm_and_residual = True

    @not_recordable
    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = True,
    ) -> Matrix:
        return self._packer.pack(weight, bias, activation=activation, exact=exact)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        matrix = self._packer.check(matrix)
        if matrix.gated or not matrix.exact:
            raise ValueError("a gated or inexact matrix is no embedding")
        num_tokens = token_ids.numel()
        out = torch.empty(num_tokens, matrix.inputs, dtype=matrix.dtype)
        self._recorder.launch(
            native.embed,
            matrix.dtype,
            *matrix.fields,
            address(token_ids, torch.int64, num_tokens),
            num_tokens,
            out.data_ptr(),
        )
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        num_tokens, width = x.shape
        dtype = x.dtype
        out = torch.empty(num_tokens, width, dtype=dtype)
        self._recorder.launch(
            native.normalize,
            dtype,
            *norm_fields(norm, dtype, width),
            address(x, dtype, num_tokens, width),
            num_tokens,
            width,
            out.data_ptr(),
        )
        return out

    add_norm = not_recordable(ComposedLinearOps.add_norm)

    def add_residual(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm | None = None,
        weights: ResidualWeights | None = None,
    ) -> Tensor:
        num_tokens, width = x.shape
        dtype = x.dtype
        residual_weights, branch_weights = weights or (None, None)
        out = torch.empty(num_tokens, width, dtype=dtype)
        self._recorder.launch(
            native.add_residual,
            dtype,
            *norm_fields(norm, dtype, width),
            address(x, dtype, num_tokens, width),
            address(residual, dtype, num_tokens, width),
            optional_address(residual_weights, torch.float32, width),
            optional_address(branch_weights, torch.float32, width),
            num_tokens,
            width,
            out.data_ptr(),
        )
        return out

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> Tensor:
        num_tokens, width = x.shape
        dtype = x.dtype
        out = torch.empty(num_tokens, width, dtype=dtype)
        self._recorder.launch(
            native.scale,
            dtype,
            address(x, dtype, num_tokens, width),
            num_tokens * width,
            factor,
            soft_cap or 0.0,
            out.data_ptr(),
        )
        return out

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._multiply(x, matrix, norm, residual, float_out=False)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, norm=None, residual=None, float_out=True)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        num_tokens, width = x.shape
        gate_width = 1 if gate.shape[-1] == 1 else width
        dtype = x.dtype
        out = torch.empty(num_tokens, width, dtype=dtype)
        self._recorder.launch(
            native.sigmoid_gate,
            dtype,
            address(x, dtype, num_tokens, width),
            address(gate, dtype, num_tokens, gate_width),
            optional_address(residual, dtype, num_tokens, width),
            num_tokens,
            width,
            gate_width,
            out.data_ptr(),
        )
        return out

    def _multiply(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, residual: Tensor | None, float_out: bool
    ) -> Tensor:
        matrix = self._packer.check(matrix)
        num_tokens = x.shape[0]
        dtype = matrix.dtype
        out = torch.empty(num_tokens, matrix.outputs, dtype=torch.float32 if float_out else dtype)
        self._recorder.launch(
            native.linear,
            dtype,
            *matrix.fields,
            *norm_fields(norm, dtype, matrix.inputs),
            address(x, dtype, num_tokens, matrix.inputs),
            optional_address(residual, dtype, num_tokens, matrix.outputs),
            num_tokens,
            out.data_ptr(),
            float_out,
        )
        return out
