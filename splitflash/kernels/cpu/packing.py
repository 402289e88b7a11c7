"""Weights in the order in which the native kernels read them (see native/panel.h)."""

import contextlib
import mmap
import threading
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.base import Matrix

_DEPTH_STEP = 16
_STREAMS = 4
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_REGION_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class PackedMatrix(Matrix):
    lanes: int
    dtype: torch.dtype
    fields: tuple[int, ...]  # the native `Matrix`


class Packer:
    """Lays matrices end to end in huge pages, most of which a single matrix would not fill."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._free = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool) -> PackedMatrix:
        rows, inputs = weight.shape
        if not rows or not inputs or (bias is not None and bias.shape != (rows,)):
            raise ValueError("a weight must not be empty, and a bias needs a value for each row")
        columns = self._by_panel(_pad(weight.detach(), 1, _DEPTH_STEP), gated)
        # [stream, panel, slice, 2, lane, step]
        panels = columns.unflatten(3, (-1, _STREAMS, 2)).permute(4, 0, 3, 1, 2, 5)
        if weight.dtype != torch.bfloat16:
            panels = panels.movedim(5, 3)
        data = self._allocate(panels.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)
        if bias is not None:
            bias = self._by_panel(bias.detach().float()[:, None], gated).contiguous()
        outputs = rows // 2 if gated else rows
        fields = (data.data_ptr(), 0 if bias is None else bias.data_ptr(), inputs, outputs, gated)
        return PackedMatrix(data, bias, inputs, outputs, gated, self._lanes, data.dtype, fields)

    def _by_panel(self, rows: Tensor, gated: bool) -> Tensor:
        """`[row, input]` as `[panel, 2, lane, input]`. If gated, the 2 are gate and up."""
        lanes = self._lanes
        if gated:
            halves = _pad(rows.unflatten(0, (2, -1)), 1, lanes)
            return halves.unflatten(1, (-1, lanes)).transpose(0, 1)
        return _pad(rows, 0, 2 * lanes).unflatten(0, (-1, 2, lanes))

    def _allocate(self, size: int) -> Tensor:
        with self._lock:
            if len(self._free) < size:
                self._free = _map_region(max(size, _REGION_BYTES))
            block, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return block


def _pad(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x


def _map_region(size: int) -> Tensor:
    """Bytes that start at a huge page. They take memory once touched, until no view is left."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    return memory[-memory.data_ptr() % _HUGE_PAGE :]
