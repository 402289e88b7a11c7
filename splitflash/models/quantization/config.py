"""Holds what a checkpoint's quantization config tells the loader, whichever library wrote it.

The checks that several libraries' parsers share are here too.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeGuard

from splitflash.kernels.quantized import (
    MIN_ACTIVATION_GROUP,
    MIN_INTEGER_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Fp8Activations,
    WeightFormat,
)

log = logging.getLogger(__name__)

ActivationScheme = Fp8Activations | Literal["static"] | None
"""A dynamic scheme, or "static" if each module has a scale of its own, or None for weight-only."""

IntegerLayout = Literal["compressed-tensors", "gptq", "gptq_v2", "awq"]

INTEGER_FORMAT_BY_BITS = {4: WeightFormat.INT4, 8: WeightFormat.INT8}


@dataclass(frozen=True)
class IntegerConfig:
    """Lists the integer schemes in a checkpoint. A module's shapes tell which of them it has."""

    layout: IntegerLayout
    formats: frozenset[WeightFormat]
    group_sizes: frozenset[int]  # it is empty if every scale is by channel or by tensor
    requires_zero_points: bool = False  # every scheme of compressed-tensors is asymmetric
    # GPTQ and AWQ store zero points even for symmetric weights. `integer_survey.py` sets this.
    can_drop_zero_points: bool = False

    @property
    def group_size(self) -> int:
        """Return the fewest inputs that fill whole groups and whole bytes in every module."""
        codes_per_byte = 2 if WeightFormat.INT4 in self.formats else 1
        return max(self.group_sizes, default=codes_per_byte)


@dataclass(frozen=True)
class QuantizationConfig:
    fp8_block_shape: tuple[int, int] | None = None  # the outputs and inputs that share an FP8 scale
    has_nvfp4: bool = False
    has_mxfp4_experts: bool = False  # no rank splits an expert, so their groups do not count
    # How FP8 modules have their inputs quantized. The key is what a module's own tensors tell:
    # whether its weight is scaled by "tensor", "channel" or "block".
    fp8_activations: Mapping[str, ActivationScheme] = field(default_factory=dict)
    integers: IntegerConfig | None = None

    @property
    def group_size(self) -> int:
        """Return how many inputs share a scale. Ranks may split inputs only at its multiples."""
        sizes = [1]
        if self.fp8_block_shape:
            sizes.append(self.fp8_block_shape[1])
        if self.has_nvfp4:
            sizes.append(NVFP4_GROUP_SIZE)
        if self.integers:
            sizes.append(self.integers.group_size)
        return max(sizes)  # all are powers of two, so the largest is a multiple of the others


class UnsupportedSchemeError(Exception):
    """Carries the key and the value that we cannot follow."""


def require(key: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise UnsupportedSchemeError(f"{key} {value!r}")


def require_integer_group_size(key: str, size: object) -> None:
    if not _is_power_of_two(size, at_least=MIN_INTEGER_GROUP_SIZE):
        raise UnsupportedSchemeError(f"{key} {size!r}")


def dynamic_groups(size: object) -> Fp8Activations | None:
    if _is_power_of_two(size, at_least=MIN_ACTIVATION_GROUP):
        return Fp8Activations(group=size)
    log.warning("Activations are left unquantized, since no kernel has groups of %r", size)
    return None


def common_block_shape(shapes: list[list[int]]) -> tuple[int, int] | None:
    """Return the one shape of all FP8 blocks, or None if there are no blocks."""
    if not shapes:
        return None
    for shape in shapes:
        if not _kernels_support_block(shape) or shape != shapes[0]:
            raise UnsupportedSchemeError(f"blocks of {shape!r}")
    num_outputs, num_inputs = shapes[0]
    return num_outputs, num_inputs


def _kernels_support_block(shape: list[int]) -> bool:
    if [type(size) for size in shape] != [int, int]:
        return False
    num_outputs, num_inputs = shape
    return num_outputs > 0 and _is_power_of_two(num_inputs, at_least=16)


def _is_power_of_two(size: object, at_least: int) -> TypeGuard[int]:
    return isinstance(size, int) and size >= at_least and size.bit_count() == 1
