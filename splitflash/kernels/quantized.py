"""Quantized weights, in the one form that every checkpoint layout is read into."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

NVFP4_GROUP_SIZE = 16
MXFP4_GROUP_SIZE = 32
MIN_INTEGER_GROUP_SIZE = 32
E4M3_MAX = 448.0
MIN_ACTIVATION_SCALE = 1e-20  # so that inputs that are all zero divide to zeros
MIN_ACTIVATION_GROUP = 32  # an FP8 matrix instruction sums so many inputs, under one scale
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class WeightFormat(IntEnum):
    """Says what a weight's codes and scales are. `cpu/native/ops.h` has the same numbers."""

    FP8 = 1  # E4M3 codes, with float32 scales or with none
    NVFP4 = 2  # E2M1 codes, with an E4M3 scale for every 16
    MXFP4 = 3  # E2M1 codes, with an E8M0 scale for every 32. That stands for 2**(byte - 127).
    INT8 = 4  # unsigned codes less a zero point, with float16 or float32 scales
    INT4 = 5  # the same in four bits

    @property
    def bits(self) -> int:
        return 8 if self in (WeightFormat.FP8, WeightFormat.INT8) else 4

    @property
    def is_integer(self) -> bool:
        return self in (WeightFormat.INT8, WeightFormat.INT4)

    @property
    def middle_code(self) -> int:
        """Return the zero point of an integer weight that is symmetric."""
        return 1 << (self.bits - 1)


class WeightKind(NamedTuple):
    """Holds what weights must share to be joined, or to be the experts of one layer."""

    format: WeightFormat
    group: int
    has_zero_points: bool


@dataclass(frozen=True, slots=True)
class Fp8Activations:
    """Says how a checkpoint has a matrix's inputs divided by a scale, and rounded to E4M3.

    A static scale comes with the checkpoint. A dynamic one takes the largest magnitude of a token's
    inputs, or of each group of them, to `E4M3_MAX`.
    """

    scale: float | None = None  # the static scale, or None for dynamic ones
    group: int = 0  # the inputs that share a dynamic scale: a power of two from 32 up, or 0 for all


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight's value is its code, times the scale of its group of inputs, times its row's factor.

    An integer code first has its group's zero point subtracted.
    Codes are held as uint8, and so are E4M3 and E8M0 scales.
    With 4 bits, a byte holds two codes, the first in its low half.

    An integer weight always has scales, and groups of at least `MIN_INTEGER_GROUP_SIZE`.
    If it is scaled by channel, it has one group that is at least as long as a row.
    """

    codes: Tensor  # [..., row, byte]
    factors: Tensor  # [..., row] float32
    scales: Tensor | None  # [..., row, group]. The last group may be short.
    group: int  # the inputs that share a scale: a power of two from 16 up, or 0 without scales
    format: WeightFormat
    dtype: torch.dtype  # of the activations
    # Only FP8 weights have this. A back end without FP8 arithmetic leaves its inputs as they are.
    activations: Fp8Activations | None = None
    # Only asymmetric integer weights have these, as uint8 `[..., row, group]`, one to a byte.
    zero_points: Tensor | None = None
    # If this is set, each 32 values of a row give its weights when `hadamard_matrix` multiplies
    # them. A back end gets such a weight only if it has `int8_activations`.
    is_rotated: bool = False

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape that the weight has when it is unpacked."""
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits)

    @property
    def kind(self) -> WeightKind:
        return WeightKind(self.format, self.group, self.zero_points is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Apply one change, such as a choice of rows, to each of the tensors."""
        return replace(
            self,
            codes=change(self.codes),
            factors=change(self.factors),
            scales=None if self.scales is None else change(self.scales),
            zero_points=None if self.zero_points is None else change(self.zero_points),
        )

    def unpacked(self) -> Tensor:
        """Return the dequantized weight, in float32."""
        values = self._decoded_codes()
        if self.scales is not None:
            values *= self._for_each_input(_decode_scales(self.scales, self.format))
        if self.is_rotated:
            blocks = values.unflatten(-1, (-1, MIN_INTEGER_GROUP_SIZE))
            values = (blocks @ hadamard_matrix(values.device)).flatten(-2)
        return values * self.factors[..., None]

    def _decoded_codes(self) -> Tensor:
        if self.format is WeightFormat.FP8:
            return _decode_e4m3(self.codes)
        codes = self.codes if self.bits == 8 else split_nibbles(self.codes)
        if not self.format.is_integer:
            return _decode_e2m1(codes)
        if self.zero_points is None:
            return codes.float() - self.format.middle_code
        return codes.float() - self._for_each_input(self.zero_points)

    def _for_each_input(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, dim=-1)[..., : self.shape[-1]]


Weight = Tensor | Quantized


def joined(weights: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    """Join weights of one kind. `join` is `torch.cat` or `torch.stack`."""
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    if not quantized:
        return join([weight for weight in weights if isinstance(weight, Tensor)])
    scales = [weight.scales for weight in quantized if weight.scales is not None]
    zero_points = [weight.zero_points for weight in quantized if weight.zero_points is not None]
    return replace(
        quantized[0],
        codes=join([weight.codes for weight in quantized]),
        factors=join([weight.factors for weight in quantized]),
        scales=join(scales) if scales else None,
        activations=_shared_activations({weight.activations for weight in quantized}),
        zero_points=join(zero_points) if zero_points else None,
    )


def split_nibbles(pairs: Tensor) -> Tensor:
    """Give each 4-bit code of the last dimension a byte of its own."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    """Put each two 4-bit codes of the last dimension into one byte."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


@functools.cache
def hadamard_matrix(device: torch.device) -> Tensor:
    """Return the symmetric matrix of 32 by 32 ones and minus ones, whose rows are orthogonal."""
    smallest = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device)
    matrix = smallest
    while len(matrix) < MIN_INTEGER_GROUP_SIZE:
        matrix = torch.kron(smallest, matrix)
    return matrix


def _shared_activations(schemes: set[Fp8Activations | None]) -> Fp8Activations | None:
    """Return the scheme for weights that read one input, which is quantized once for them all."""
    if len(schemes) == 1:
        return next(iter(schemes))
    static_scales = [scheme.scale for scheme in schemes if scheme and scheme.scale]
    if len(static_scales) < len(schemes):
        return None
    # The largest scale clips nothing that another would have kept.
    return Fp8Activations(scale=max(static_scales))


def _decode_scales(scales: Tensor, weight_format: WeightFormat) -> Tensor:
    if weight_format is WeightFormat.NVFP4:
        return _decode_e4m3(scales)
    if weight_format is WeightFormat.MXFP4:
        return torch.exp2(scales - 127.0)
    return scales.float()


def _decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _decode_e2m1(codes: Tensor) -> Tensor:
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=codes.device)
    value_by_code = torch.cat([magnitudes, -magnitudes])
    return value_by_code[codes.int()]
