"""FP8, NVFP4 and MXFP4 weights, in the one form that every checkpoint layout is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

NVFP4_GROUP_SIZE = 16
MXFP4_GROUP_SIZE = 32
E4M3_MAX = 448.0
MIN_ACTIVATION_SCALE = 1e-20  # so that inputs that are all zero divide to zeros
MIN_ACTIVATION_GROUP = 32  # an FP8 matrix instruction sums so many inputs, under one scale
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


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

    With 8 bits, codes are E4M3 and scales are float32.
    With 4 bits, a byte holds two E2M1 codes, the first in its low half. The group's size tells the
    two formats apart: NVFP4's scales are E4M3, and MXFP4's are E8M0, which is 2**(byte - 127).
    E4M3, E2M1 and E8M0 are all held as uint8.
    """

    codes: Tensor  # [..., row, byte]
    factors: Tensor  # [..., row] float32
    scales: Tensor | None  # [..., row, group]. The last group may be short.
    group: int  # the inputs that share a scale: a power of two from 16 up, or 0 without scales
    bits: int
    dtype: torch.dtype  # of the activations
    # Only FP8 weights have this. A back end without FP8 arithmetic leaves its inputs as they are.
    activations: Fp8Activations | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape that the weight has when it is unpacked."""
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits)

    @property
    def kind(self) -> tuple[int, int]:
        """Return the format. Only weights of one format can be joined."""
        return self.bits, self.group

    @property
    def is_mxfp4(self) -> bool:
        return self.kind == (4, MXFP4_GROUP_SIZE)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Apply one change, such as a choice of rows, to the codes, factors and scales."""
        scales = None if self.scales is None else change(self.scales)
        return replace(self, codes=change(self.codes), factors=change(self.factors), scales=scales)

    def unpacked(self) -> Tensor:
        """Return the dequantized weight, in float32."""
        scales = self.scales
        if self.bits == 8:
            values = _decode_e4m3(self.codes)
        else:
            assert scales is not None
            values = _decode_e2m1_pairs(self.codes)
            scales = torch.exp2(scales - 127.0) if self.is_mxfp4 else _decode_e4m3(scales)
        if scales is not None:
            num_inputs = values.shape[-1]
            values *= scales.repeat_interleave(self.group, dim=-1)[..., :num_inputs]
        return values * self.factors[..., None]


Weight = Tensor | Quantized


def joined(weights: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    """Join weights of one format. `join` is `torch.cat` or `torch.stack`."""
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    if not quantized:
        return join([weight for weight in weights if isinstance(weight, Tensor)])
    scales = [weight.scales for weight in quantized if weight.scales is not None]
    return replace(
        quantized[0],
        codes=join([weight.codes for weight in quantized]),
        factors=join([weight.factors for weight in quantized]),
        scales=join(scales) if scales else None,
        activations=_shared_activations({weight.activations for weight in quantized}),
    )


def _shared_activations(schemes: set[Fp8Activations | None]) -> Fp8Activations | None:
    """Return the scheme for weights that read one input, which is quantized once for them all."""
    if len(schemes) == 1:
        return next(iter(schemes))
    static_scales = [scheme.scale for scheme in schemes if scheme and scheme.scale]
    if len(static_scales) < len(schemes):
        return None
    # The largest scale clips nothing that another would have kept.
    return Fp8Activations(scale=max(static_scales))


def _decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _decode_e2m1_pairs(pairs: Tensor) -> Tensor:
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=codes.device)
    value_by_code = torch.cat([magnitudes, -magnitudes])
    return value_by_code[codes.int()]
