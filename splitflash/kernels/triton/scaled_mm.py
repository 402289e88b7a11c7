"""Multiplies FP8 by FP8 with torch's scaled product, which calls cuBLAS or CUTLASS.

It reads its scales on the device, so a CUDA graph can hold it.
"""

import torch
from torch import Tensor

from splitflash.kernels.quantized import Quantized
from splitflash.kernels.triton.fp8 import quantize
from splitflash.kernels.triton.launching import Gpu

_ALIGNMENT = 16  # of each dimension of the weight
_GROUP = 128  # the only size of group that cuBLAS takes
_GROUPED_ROW_ALIGNMENT = 4  # each group's scales must start at a multiple of 16 bytes


def fits_scaled_mm(weight: Quantized, gpu: Gpu) -> bool:
    """Tell whether torch can multiply by this weight, with its activations in FP8."""
    num_outputs, num_inputs = weight.shape
    # Which other types a result may have depends on the GPU and on torch's release.
    if weight.activations is None or weight.dtype != torch.bfloat16:
        return False
    if num_outputs % _ALIGNMENT or num_inputs % _ALIGNMENT:
        return False
    groups = (weight.activations.group, weight.group)
    if groups == (_GROUP, _GROUP):
        return gpu.capability == 90 and _cuda_version() >= (12, 9) and num_inputs % _GROUP == 0
    return groups == (0, 0)


def scaled_mm(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`, for a weight that `fits_scaled_mm`."""
    assert weight.activations
    codes = weight.codes.view(torch.float8_e4m3fn).T
    if weight.scales is None:
        rows = quantize(x, weight.activations)
        row_scales = rows.scales.view(-1, 1)
        return torch._scaled_mm(
            rows.codes, codes, row_scales, weight.factors[None], bias, out_dtype=x.dtype
        )

    # Both sides' scales have to lie in memory as [group, row].
    rows = quantize(x, weight.activations, _GROUPED_ROW_ALIGNMENT)
    weight_scales = weight.scales.new_empty(weight.scales.T.shape)
    torch.mul(weight.scales.T, weight.factors, out=weight_scales)
    y = torch._scaled_mm(rows.codes, codes, rows.scales.T, weight_scales, out_dtype=x.dtype)
    y = y[: len(x)]
    return y if bias is None else y.add_(bias)


def _cuda_version() -> tuple[int, ...]:
    """Return the version of CUDA that torch was built for. Its wheel pins the matching cuBLAS."""
    return tuple(int(part) for part in (torch.version.cuda or "0").split("."))
