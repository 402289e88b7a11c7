"""Rounds a plain weight to INT8 or INT4, with no calibration data.

Each 32 inputs of a row share a float16 scale, so a weight takes 8.5 or 4.5 bits.
"""

import torch
from torch import Tensor

from splitflash.kernels.quantized import (
    MIN_INTEGER_GROUP_SIZE,
    Quantized,
    WeightFormat,
    hadamard_matrix,
    join_nibbles,
    joined,
)

GROUP_SIZE = MIN_INTEGER_GROUP_SIZE
# A group's largest weight is tried at each of these distances below the middle code. At 7 nothing
# is clipped, and beyond 8 the largest is clipped so that all the others get finer steps.
_INT4_PEAK_CODES = (7.0, 7.5, 8.0, 8.4, 8.8)
_SMALLEST_PEAK = 1e-20  # so that a group of zeros divides to zeros
# A CPU makes its many passes over a slab while that is in the cache. A GPU wants few launches.
_VALUES_PER_SLAB = {"cpu": 1 << 17}
_VALUES_PER_DEVICE_SLAB = 1 << 24


def quantize(weight: Tensor, weight_format: WeightFormat, *, for_int8_inputs: bool) -> Quantized:
    """Round an `[outputs, inputs]` weight. INT4 needs an even number of inputs.

    If its inputs will be rounded too, an INT8 weight is rotated, which takes two thirds off the
    product's error. The error of INT4 lies in the weights, and would only grow.
    """
    num_inputs = weight.shape[1]
    is_int8 = weight_format is WeightFormat.INT8
    is_rotated = is_int8 and for_int8_inputs and num_inputs % GROUP_SIZE == 0
    slab_size = _VALUES_PER_SLAB.get(weight.device.type, _VALUES_PER_DEVICE_SLAB)
    slabs = weight.detach().split(max(slab_size // num_inputs, 1))
    quantized = joined(
        [_quantize_slab(slab, weight_format, is_rotated) for slab in slabs], torch.cat
    )
    assert isinstance(quantized, Quantized)
    return quantized


def _quantize_slab(weight: Tensor, weight_format: WeightFormat, is_rotated: bool) -> Quantized:
    num_rows, num_inputs = weight.shape
    groups = weight.float()
    if num_missing := -num_inputs % GROUP_SIZE:
        groups = torch.nn.functional.pad(groups, (0, num_missing))
    groups = groups.reshape(-1, GROUP_SIZE)
    if is_rotated:
        groups = groups @ hadamard_matrix(weight.device) / GROUP_SIZE

    is_int8 = weight_format is WeightFormat.INT8
    exact_scales = (_int8_scales(groups) if is_int8 else _int4_scales(groups)).view(num_rows, -1)
    # A power of two brings a row's scales into float16's range, and changes none of their digits.
    factors = exact_scales.abs().amax(dim=1, keepdim=True).log2().ceil().exp2()
    scales = (exact_scales / factors).half()

    middle = weight_format.middle_code
    steps = (scales * factors).view(-1, 1)
    steps = torch.where(steps == 0, 1, steps)  # such a group is zero, whatever its codes are
    codes = (groups / steps).round_().clamp_(-middle, middle - 1).add_(middle)
    codes = codes.to(torch.int16).to(torch.uint8).view(num_rows, -1)[:, :num_inputs]
    return Quantized(
        codes=codes if is_int8 else join_nibbles(codes),
        factors=factors[:, 0],
        scales=scales,
        group=GROUP_SIZE,
        format=weight_format,
        dtype=weight.dtype,
        is_rotated=is_rotated,
    )


def _int8_scales(groups: Tensor) -> Tensor:
    return groups.abs().amax(dim=1).clamp(min=_SMALLEST_PEAK) / 127


def _int4_scales(groups: Tensor) -> Tensor:
    """Return the scale with the least squared error, among a few for each group.

    Codes reach one step further down than up, so a scale has the sign that makes the largest
    weight negative.
    """
    values = groups.T.contiguous()  # [input of the group, group], whose sums torch takes faster
    lowest = values.amin(dim=0).clamp(max=-_SMALLEST_PEAK)
    highest = values.amax(dim=0)
    peaks = torch.where(highest > -lowest, highest, lowest)
    values = values / peaks

    best_scales = -1 / torch.full_like(peaks, _INT4_PEAK_CODES[0])
    best_gains = torch.zeros_like(peaks)
    for peak_code in _INT4_PEAK_CODES:
        codes = (values * -peak_code).round_().clamp_(-8, 7)
        overlaps = (codes * values).sum(dim=0)
        # Least squares gives the best scale for these codes, and how much that takes off the error.
        scales = overlaps / codes.square_().sum(dim=0)
        gains = scales * overlaps
        is_better = gains > best_gains
        best_scales = torch.where(is_better, scales, best_scales)
        best_gains = torch.where(is_better, gains, best_gains)
    return best_scales * peaks
