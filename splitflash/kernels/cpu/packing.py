"""Packs weights into the order in which the native kernels read them (see native/panel.h).

A weight's rows are cut into panels that are two vectors wide. `layouts` encodes the panels, and
this module places the result in memory.
"""

import contextlib
import mmap
import threading
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from splitflash.kernels.cpu import layouts
from splitflash.kernels.cpu.fields import NATIVE_DTYPES, NULL
from splitflash.kernels.interface import Activation, Matrix
from splitflash.kernels.quantized import Quantized, Weight, WeightFormat
from splitflash.kernels.rounding import quantize

_NUM_STREAMS = 4  # A product reads a matrix as so many prefetched streams of memory.
_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_REGION_BYTES = 64 << 20


class Arithmetic(IntEnum):
    """Says how a matrix is multiplied, as in native/ops.h."""

    FLOATS = 0
    INTEGERS = 1
    INTEGERS_BY_DOT_INSTRUCTION = 2


@dataclass(frozen=True, slots=True)
class PackedMatrix(Matrix):
    lanes: int  # of the instruction-set level that can read it
    dtype: torch.dtype  # of the activations
    exact: bool
    arithmetic: Arithmetic
    fields: tuple[int, ...]  # those of the native `Matrix`
    tables: tuple[Tensor | None, ...]  # `fields` holds their addresses, so they must be kept


@dataclass(frozen=True, slots=True)
class PackedExperts(Matrix):
    """Its `data` is an array with the native `Matrix` of each expert."""

    matrices: tuple[PackedMatrix, ...]


class Packer:
    """Packs matrices end to end into huge pages, which most single matrices would not fill."""

    def __init__(
        self,
        lanes: int,
        *,
        use_compact: bool,
        int8_activations: bool = False,
        has_dot_instruction: bool = False,
    ) -> None:
        self.lanes = lanes
        self._use_compact = use_compact
        self._int8_activations = int8_activations
        self.integer_arithmetic = Arithmetic.INTEGERS
        if has_dot_instruction:
            self.integer_arithmetic = Arithmetic.INTEGERS_BY_DOT_INSTRUCTION
        self._free_bytes = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = True,
    ) -> PackedMatrix:
        if weight.dtype not in NATIVE_DTYPES:
            raise ValueError(f"the native kernels do not support {weight.dtype}")
        num_rows, num_inputs = weight.shape
        if not num_rows or not num_inputs or (bias is not None and bias.shape != (num_rows,)):
            raise ValueError("a weight must not be empty, and a bias needs a value for each row")
        gated = activation is not None
        num_outputs = num_rows // 2 if gated else num_rows
        if not exact and isinstance(weight, Tensor):
            weight = quantize(weight, WeightFormat.INT8, for_int8_inputs=self._int8_activations)

        arithmetic = self._arithmetic(weight)
        layout = self._encode(weight, gated)
        # A panel's runs are dealt to the streams in turn: [stream, panel, run, ...].
        streams = layout.runs.unflatten(1, (-1, _NUM_STREAMS)).movedim(2, 0)
        data = self._allocate(streams.nbytes).view(streams.dtype).view(streams.shape)
        data.copy_(streams)
        if bias is not None:
            bias = layouts.to_panels(bias.detach().float()[:, None], self.lanes, gated).contiguous()

        fields = (
            data.data_ptr(),
            _address_or_null(bias),
            num_inputs,
            num_outputs,
            activation or 0,
            _address_or_null(layout.high_bytes),
            _address_or_null(layout.patches),
            _address_or_null(layout.first_patches),
            *_quantized_fields(weight, layout),
            arithmetic,
        )
        return PackedMatrix(
            data=data,
            bias=bias,
            inputs=num_inputs,
            outputs=num_outputs,
            activation=activation,
            lanes=self.lanes,
            dtype=weight.dtype,
            exact=exact,
            arithmetic=arithmetic,
            fields=fields,
            tables=layout[1:],  # all but the runs, which `data` has copied
        )

    def check(self, matrix: Matrix) -> PackedMatrix:
        """Return the matrix if this packer's instruction-set level can read it."""
        if isinstance(matrix, PackedMatrix) and matrix.lanes == self.lanes:
            return matrix
        raise ValueError("this matrix was packed by another back end or level")

    def _arithmetic(self, weight: Weight) -> Arithmetic:
        if not isinstance(weight, Quantized):
            return Arithmetic.FLOATS
        # An 8-bit code less its zero point would need nine bits.
        fits_a_byte = weight.bits == 4 or weight.zero_points is None
        if not (self._int8_activations and weight.format.is_integer and fits_a_byte):
            if weight.is_rotated:
                raise ValueError("a rotated weight can only be multiplied as integers")
            return Arithmetic.FLOATS
        return self.integer_arithmetic

    def _encode(self, weight: Weight, gated: bool) -> layouts.Layout:
        """Choose the smallest layout that suits the weight."""
        if isinstance(weight, Quantized):
            return layouts.quantized(weight, self.lanes, gated)
        padded = layouts.pad_to_multiple(weight.detach(), dim=1, multiple=layouts.DEPTH_STEP)
        panels = layouts.to_panels(padded, self.lanes, gated)
        if self._use_compact and weight.dtype == torch.bfloat16:
            return layouts.compact(panels) or layouts.plain(panels)
        return layouts.plain(panels)

    def _allocate(self, num_bytes: int) -> Tensor:
        """Return bytes that start at a cache line."""
        padding = -num_bytes % _CACHE_LINE_BYTES
        with self._lock:
            if len(self._free_bytes) < num_bytes:
                self._free_bytes = _map_region(max(num_bytes, _REGION_BYTES))
            allocated = self._free_bytes[:num_bytes]
            self._free_bytes = self._free_bytes[num_bytes + padding :]
        return allocated


def _quantized_fields(weight: Weight, layout: layouts.Layout) -> tuple[int, ...]:
    """Return the fields of the native `Matrix` from `format` to `is_rotated`."""
    if not isinstance(weight, Quantized):
        return (0,) * 7
    return (
        weight.format,
        _address_or_null(layout.factors),
        _address_or_null(layout.group_scales),
        weight.group,
        _address_or_null(layout.zero_points),
        weight.scales is not None and weight.scales.dtype == torch.float16,
        weight.is_rotated,
    )


def _address_or_null(tensor: Tensor | None) -> int:
    return NULL if tensor is None else tensor.data_ptr()


def _map_region(num_bytes: int) -> Tensor:
    """Return bytes that start at a huge page. They take memory only once they are touched."""
    region = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    first_aligned = -memory.data_ptr() % _HUGE_PAGE_BYTES
    return memory[first_aligned:]
