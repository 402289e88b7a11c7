"""Weights in the order in which the native kernels read them (see native/panel.h)."""

import contextlib
import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.base import Matrix
from splitflash.kernels.quantized import Quantized, Weight

_DEPTH_STEP = 16
_STREAMS = 4
_MOST_PATCHES = 0.01  # of a compact matrix's values. Each costs as much as a few hundred others.
_NO_CODE = 16
_SLAB_VALUES = 1 << 17
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_REGION_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class PackedMatrix(Matrix):
    lanes: int
    dtype: torch.dtype
    exact: bool
    fields: tuple[int, ...]  # the native `Matrix`
    named: tuple[Tensor | None, ...]  # whose addresses are among them


@dataclass(frozen=True, slots=True)
class PackedExperts(Matrix):
    """Its `data` is an array of the native `Matrix`."""

    matrices: tuple[PackedMatrix, ...]


class _Layout(NamedTuple):
    runs: Tensor  # [panel, run, ...], in order of depth
    high_bytes: Tensor | None = None
    patches: Tensor | None = None
    first_patches: Tensor | None = None
    scales: Tensor | None = None
    group_scales: Tensor | None = None


class Packer:
    """Lays matrices end to end in huge pages, most of which a single matrix would not fill."""

    def __init__(self, lanes: int, *, compacts: bool) -> None:
        self._lanes, self._compacts = lanes, compacts
        self._free = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    def pack(self, weight: Weight, bias: Tensor | None, gated: bool, exact: bool) -> PackedMatrix:
        rows, inputs = weight.shape
        if not rows or not inputs or (bias is not None and bias.shape != (rows,)):
            raise ValueError("a weight must not be empty, and a bias needs a value for each row")
        if isinstance(weight, Quantized):
            bits, group = weight.kind
            runs, *tables = _quantized(weight, partial(self._by_panel, gated=gated))
        else:
            columns = self._by_panel(_pad(weight.detach(), 1, _DEPTH_STEP), gated)
            layout, bits, group = None if exact else _coarse(columns), 0, 0
            if exact and self._compacts and weight.dtype == torch.bfloat16:
                layout = _compact(columns)
            runs, *tables = layout or _plain(columns)
        runs = runs.unflatten(1, (-1, _STREAMS)).movedim(2, 0)
        data = self._allocate(runs.nbytes).view(runs.dtype).view(runs.shape).copy_(runs)
        if bias is not None:
            bias = self._by_panel(bias.detach().float()[:, None], gated).contiguous()
        shape = inputs, rows // 2 if gated else rows, gated
        start, *others = (0 if x is None else x.data_ptr() for x in (data, bias, *tables))
        fields = (start, others[0], *shape, *others[1:-1], bits, others[-1], group)
        return PackedMatrix(
            data, bias, *shape, self._lanes, weight.dtype, exact, fields, (*tables,)
        )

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


def _plain(columns: Tensor) -> _Layout:
    slices = columns.unflatten(3, (-1, 2, 2)).permute(
        0, 3, 4, 1, 2, 5
    )  # [.., slice, 2, lane, step]
    return _Layout(slices if columns.dtype == torch.bfloat16 else slices.movedim(5, 3))


def _quantized(weight: Quantized, by_panel: Callable[[Tensor], Tensor]) -> _Layout:
    """Decoding leaves an E4M3 code 2**8 too small, and an E2M1 code 2**14."""
    (rows, inputs), group = weight.shape, weight.group
    scale_shape = (rows, -(-inputs // group)) if group else None
    if weight.factors.shape != (rows,) or getattr(weight.scales, "shape", None) != scale_shape:
        raise ValueError(
            "a quantized weight needs a factor for each row, and a scale for each group"
        )
    shorts = by_panel(_pad(weight.codes, 1, _DEPTH_STEP * weight.bits // 8)).contiguous()
    runs = shorts.view(torch.int16).unflatten(3, (-1, weight.bits // 4)).permute(0, 3, 4, 1, 2)
    factors = by_panel(weight.factors[:, None].float() * 2 ** (8 if weight.bits == 8 else 22))
    scales = None
    if weight.scales is not None:  # [panel, 2, lane, group]
        order = (0, 3, 1, 2) if weight.bits == 8 else (0, 3, 2, 1)
        scales = by_panel(weight.scales).permute(order).contiguous()
    return _Layout(runs, scales=factors.contiguous(), group_scales=scales)


def _slabs(columns: Tensor) -> tuple[Tensor, ...]:
    """A few panels at a time, since converting them takes several copies."""
    return columns.split(max(_SLAB_VALUES // columns[0].numel(), 1))


def _coarse(columns: Tensor) -> _Layout:
    peaks = torch.cat([slab.abs().amax(dim=3, keepdim=True) for slab in _slabs(columns)])
    scales, slabs = peaks.float().clamp(min=1e-30).contiguous() / 127, _slabs(columns)
    pairs = zip(slabs, scales.split(len(slabs[0])), strict=True)
    steps = torch.cat([(slab / scale).round().to(torch.int8) for slab, scale in pairs])
    return _Layout(steps.unflatten(3, (-1, 4)).movedim(3, 1), scales=scales)


def _compact(columns: Tensor) -> _Layout | None:
    """None if the values' sizes are too spread out."""
    panels, _, lanes, depth = columns.shape
    sample = columns[:: 1 + panels // 16].contiguous().view(torch.uint8)[..., 1::2]
    common = sample.flatten().bincount(minlength=256).topk(16).indices.numpy().astype(np.uint8)
    code_of = np.full(256, _NO_CODE, dtype=np.uint8)
    code_of[common] = range(16)

    runs, found, done = np.empty((panels, depth // 4, 3, 4 * lanes), dtype=np.uint8), [], 0
    for slab in _slabs(columns):
        own = _encode(slab, code_of.tobytes(), runs[done : done + len(slab)])
        found.append(own + np.array([done * depth * lanes, 0]))
        done += len(slab)
        if sum(map(len, found)) > _MOST_PATCHES * columns.numel():
            return None
    if (end := panels * depth * lanes) >= 2**31:
        return None
    patches = np.concatenate([*found, [[end, 0]]]).astype(np.int32)
    first_patches = np.searchsorted(patches[:, 0], np.arange(panels) * depth * lanes)
    high_bytes = np.tile(common, lanes // 4)
    return _Layout(*map(torch.from_numpy, (runs, high_bytes, patches, first_patches)))


def _encode(columns: Tensor, code_of: bytes, runs: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Fills `runs`. Returns the place and the content of each word that needs a patch."""
    panels, _, lanes, _ = columns.shape
    words = columns.contiguous().view(torch.int32).flatten(1, 2).mT.contiguous()
    # Within each 16 bytes of a vector, eight go to the slice's left half and eight to its right.
    values = words.view(torch.int16).view(-1, 2, lanes // 4, 8).transpose(1, 2).contiguous()
    low, high = values.view(torch.uint8).view(-1, 2).numpy().T
    codes = np.frombuffer(high.tobytes().translate(code_of), dtype=np.uint8)
    first, second = (codes.reshape(panels, -1, 2, 4 * lanes) & 15).transpose(2, 0, 1, 3)
    runs[:, :, :2], runs[:, :, 2] = low.reshape(panels, -1, 2, 4 * lanes), first | second << 4

    slices, group, side, value = np.unravel_index(np.flatnonzero(codes == _NO_CODE), values.shape)
    places = np.unique((slices * 2 + side) * lanes + group * 4 + value // 2)
    return np.stack([places, words.view(-1).numpy()[places]], axis=1)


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
