"""FP8 and NVFP4 weights, in the one form that every checkpoint layout is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True, slots=True)
class Quantized:
    """A value is its code, times the scale of its group of inputs, times its row's factor.

    With 8 bits, codes are E4M3 and scales float32. With 4, a byte has two E2M1 codes, the first in
    its low half, and scales are E4M3. Both kinds of code are held as uint8.
    """

    codes: Tensor  # [..., row, byte]
    factors: Tensor  # [..., row] float32
    scales: Tensor | None  # [..., row, group]. The last group may be short.
    group: int  # inputs that share a scale: a power of two from 16 up, or 0 without scales
    bits: int
    dtype: torch.dtype  # of the activations

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits)

    @property
    def kind(self) -> tuple[int, int]:
        return self.bits, self.group

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        scales = None if self.scales is None else change(self.scales)
        return replace(self, codes=change(self.codes), factors=change(self.factors), scales=scales)

    def unpacked(self) -> Tensor:
        """In float32."""
        scales = self.scales
        if self.bits == 8:
            values = _e4m3(self.codes)
        else:
            codes = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)
            sizes = torch.tensor(_E2M1, device=codes.device)
            values, scales = torch.cat([sizes, -sizes])[codes.int()], _e4m3(self.scales)
        if scales is not None:
            values *= scales.repeat_interleave(self.group, dim=-1)[..., : values.shape[-1]]
        return values * self.factors[..., None]


Weight = Tensor | Quantized


def joined(weights: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    """`torch.cat` or `torch.stack`, for weights of one kind."""
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    if not quantized:
        return join([weight for weight in weights if isinstance(weight, Tensor)])
    scales = [weight.scales for weight in quantized if weight.scales is not None]
    return replace(
        quantized[0],
        codes=join([weight.codes for weight in quantized]),
        factors=join([weight.factors for weight in quantized]),
        scales=join(scales) if scales else None,
    )


def _e4m3(codes: Tensor | None) -> Tensor:
    assert codes is not None
    return codes.view(torch.float8_e4m3fn).float()
