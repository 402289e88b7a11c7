"""Sends each matrix product to torch where that serves, and else to our own kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.interface import Matrix
from splitflash.kernels.quantized import Fp8Activations, WeightFormat
from splitflash.kernels.triton.fp8 import Fp8Rows, quantize
from splitflash.kernels.triton.launching import Gpu, ceil_div, next_power_of_two
from splitflash.kernels.triton.product_kernel import ExpertRows, Load, launch_product
from splitflash.kernels.triton.scaled_mm import fits_scaled_mm, scaled_mm
from splitflash.kernels.triton.tiling import MAX_ROWS_TO_SPLIT
from splitflash.kernels.triton.unpacking import dequantize

# Our kernel decodes a weight again for each tile of rows. With more rows than this, it should cost
# less to write the decoded matrix out once, for cuBLAS.
_MAX_ROWS_TO_KEEP_PACKED = 256


@dataclass(frozen=True)
class Products:
    """Multiplies by packed matrices. A result has its bias, and no activation."""

    gpu: Gpu
    fp8_activations: bool

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        weight = matrix.quantized
        if weight is None:
            return F.linear(x, matrix.data, matrix.bias)
        if self._activations(matrix):
            # A small batch gains from split-K, which not all of torch's kernels have.
            if len(x) > MAX_ROWS_TO_SPLIT and fits_scaled_mm(weight, self.gpu):
                return scaled_mm(x, weight, matrix.bias)
        elif len(x) > _MAX_ROWS_TO_KEEP_PACKED:
            return F.linear(x, dequantize(weight, self.gpu), matrix.bias)
        out = x.new_empty(len(x), len(matrix.data))
        num_rows = next_power_of_two(len(x))
        launch_product(self.gpu, self._inputs(x, matrix), matrix, out, Load(num_rows, num_rows))
        return out

    def multiply_to_float32(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiply by an LM head, which is never decoded whole, since that may take gigabytes."""
        if matrix.quantized:
            out = x.new_empty((len(x), len(matrix.data)), dtype=torch.float32)
            # The warm-up gives a head only its fewest and its most rows, so it has two tilings.
            num_rows = 16 if len(x) <= 16 else 128
            rows = self._inputs(x, matrix)
            launch_product(self.gpu, rows, matrix, out, Load(num_rows, num_rows))
            return out
        if x.is_cuda and x.dtype != torch.float32:  # cuBLAS can write its float32 sums unrounded
            y = torch.mm(x, matrix.data.T, out_dtype=torch.float32)
            return y if matrix.bias is None else y.add_(matrix.bias)
        return F.linear(x, matrix.data, matrix.bias).float()

    def multiply_by_expert(
        self, x: Tensor, matrix: Matrix, expert_rows: ExpertRows, top_k: int, num_experts: int
    ) -> Tensor:
        """Return `[token * top_k, weight row]`, of which only the listed rows mean anything.

        `x` has a row for each token, or a row for each choice of each token.
        `num_experts` counts those of all ranks.
        """
        num_local_experts, num_tokens = expert_rows.rows.shape
        out = x.new_empty(num_tokens * top_k, matrix.data.shape[1])
        num_tokens = next_power_of_two(num_tokens)
        num_choices = num_tokens * top_k
        load = Load(
            num_tokens=num_tokens,
            # Routing is uneven, so the tiles suit an expert that gets twice its share.
            rows_per_matrix=min(num_tokens, ceil_div(2 * num_choices, num_experts)),
            num_matrices=ceil_div(num_local_experts * min(num_choices, num_experts), num_experts),
        )
        launch_product(self.gpu, self._inputs(x, matrix), matrix, out, load, expert_rows)
        return out

    def _activations(self, matrix: Matrix) -> Fp8Activations | None:
        """Return None if this product is to leave its inputs as they are."""
        weight = matrix.quantized
        if weight is None or weight.format is not WeightFormat.FP8 or not self.fp8_activations:
            return None
        return weight.activations

    def _inputs(self, x: Tensor, matrix: Matrix) -> Tensor | Fp8Rows:
        activations = self._activations(matrix)
        return quantize(x, activations) if activations else x
