"""The four encodings of a packed weight. Each has a header in native/ that reads it.

- Plain (panel.h) keeps the weight's own dtype.
- Compact (compact.h) holds a bfloat16 value in 12 bits, without loss.
- Small floats (small_floats.h) are a checkpoint's FP8, NVFP4 or MXFP4 codes.
- Integers (integer.h) are INT8 or INT4 codes.

Here `panels` is `[panel, 2, lane, input]`: each lane of a panel's two vectors is one row of the
weight. A run is a panel's data for four inputs.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.quantized import Quantized, WeightFormat

DEPTH_STEP = 16  # Inputs are padded with zeros to a multiple of this, as native/ops.h expects.
_BLOCK_STEPS = 32  # Those of an integer weight are padded to a multiple of this.

# A compact matrix may patch this share of its values. A patch costs as much as hundreds of values.
_MAX_PATCHED_SHARE = 0.01
_NUM_CODES = 16
_NO_CODE = _NUM_CODES
_VALUES_PER_SLAB = 1 << 17


class Layout(NamedTuple):
    """An encoded weight. The fields after `runs` are those of the native `Matrix`."""

    runs: Tensor  # [panel, run, ...], in the order of the inputs
    high_bytes: Tensor | None = None
    patches: Tensor | None = None
    first_patches: Tensor | None = None
    factors: Tensor | None = None
    group_scales: Tensor | None = None
    zero_points: Tensor | None = None


def pad_to_multiple(x: Tensor, dim: int, multiple: int) -> Tensor:
    num_missing = -x.shape[dim] % multiple
    if not num_missing:
        return x
    num_later_dims = x.dim() - 1 - dim
    return F.pad(x, (0, 0) * num_later_dims + (0, num_missing))


def to_panels(rows: Tensor, lanes: int, gated: bool) -> Tensor:
    """Turn `[row, input]` into panels. A gated panel has a vector of gate and a vector of up."""
    if gated:
        gate_and_up = pad_to_multiple(rows.unflatten(0, (2, -1)), dim=1, multiple=lanes)
        return gate_and_up.unflatten(1, (-1, lanes)).transpose(0, 1)
    return pad_to_multiple(rows, dim=0, multiple=2 * lanes).unflatten(0, (-1, 2, lanes))


def plain(panels: Tensor) -> Layout:
    # [panel, run, pair of inputs, 2, lane, input of the pair]
    runs = panels.unflatten(3, (-1, 2, 2)).permute(0, 3, 4, 1, 2, 5)
    if panels.dtype == torch.bfloat16:  # a lane holds a pair of inputs as one 32-bit word
        return Layout(runs)
    return Layout(runs.movedim(5, 3))


def quantized(weight: Quantized, lanes: int, gated: bool) -> Layout:
    num_rows, num_inputs = weight.shape
    expected_scales = (num_rows, -(-num_inputs // weight.group)) if weight.group else None
    actual_scales = None if weight.scales is None else weight.scales.shape
    if weight.factors.shape != (num_rows,) or actual_scales != expected_scales:
        raise ValueError(
            "a quantized weight needs a factor for each row, and a scale for each group"
        )
    encode = _integers if weight.format.is_integer else _small_floats
    return encode(weight, lanes, gated)


def _small_floats(weight: Quantized, lanes: int, gated: bool) -> Layout:
    # A lane holds 16 bits, which are two FP8 codes or four FP4 codes.
    codes = pad_to_multiple(weight.codes, dim=1, multiple=DEPTH_STEP * weight.bits // 8)
    words = to_panels(codes, lanes, gated).contiguous().view(torch.int16)
    runs = words.unflatten(3, (-1, weight.bits // 4)).permute(0, 3, 4, 1, 2)

    # The native decoding leaves an E4M3 value 2**8 too small, and an E2M1 value 2**14. NVFP4
    # multiplies one of each. The rows' factors make up for that.
    correction = 2**8 if weight.bits == 8 else 2**22
    if weight.format is WeightFormat.MXFP4:
        correction = 2**14
    factors = to_panels(weight.factors[:, None].float() * correction, lanes, gated)

    group_scales = None
    if weight.scales is not None:
        # FP8 has [panel, group, 2, lane], and FP4 has [panel, group, lane, 2].
        order = (0, 3, 1, 2) if weight.bits == 8 else (0, 3, 2, 1)
        group_scales = to_panels(weight.scales, lanes, gated).permute(order).contiguous()
    return Layout(runs, factors=factors.contiguous(), group_scales=group_scales)


def _integers(weight: Quantized, lanes: int, gated: bool) -> Layout:
    scales = weight.scales
    zero_points = weight.zero_points
    if scales is None or scales.dtype not in (torch.float16, torch.float32):
        raise ValueError("an integer weight needs scales in float16 or float32")
    if weight.group < _BLOCK_STEPS or weight.group.bit_count() != 1:
        raise ValueError(f"an integer weight cannot have groups of {weight.group}")
    if zero_points is not None and (zero_points.shape, zero_points.dtype) != (
        scales.shape,
        torch.uint8,
    ):
        raise ValueError("an integer weight needs a byte for each group's zero point")

    codes = pad_to_multiple(weight.codes, dim=1, multiple=_BLOCK_STEPS * weight.bits // 8)
    panels = to_panels(codes, lanes, gated).contiguous()
    if weight.bits == 8:
        words = panels.view(torch.int32)
    else:
        # A byte had two inputs of one row. It gets one input of a left row and of a right one.
        left, right = panels.unbind(dim=1)
        even_inputs = left & 15 | right << 4
        odd_inputs = left >> 4 | right & 0xF0
        pairs = even_inputs.to(torch.int16) | odd_inputs.to(torch.int16) << 8
        words = pairs[:, None].view(torch.int32)

    def by_group(values: Tensor) -> Tensor:
        return to_panels(values, lanes, gated).movedim(3, 1).contiguous()

    return Layout(
        runs=words.movedim(3, 1),
        factors=by_group(weight.factors[:, None].float()),
        group_scales=by_group(scales),
        zero_points=None if zero_points is None else by_group(zero_points),
    )


def compact(panels: Tensor) -> Layout | None:
    """Encode each value as its low byte, and a code for one of the 16 commonest high bytes.

    A 32-bit word with any other high byte gets a patch. This returns None if too many need one.
    """
    num_panels, _, lanes, depth = panels.shape
    words_per_panel = depth * lanes
    num_words = num_panels * words_per_panel
    if num_words >= 2**31:  # a patch has 32 bits for its place
        return None

    sampled_panels = panels[:: 1 + num_panels // 16].contiguous()
    sampled_high_bytes = sampled_panels.view(torch.uint8)[..., 1::2].flatten()
    counts = sampled_high_bytes.bincount(minlength=256)
    common_high_bytes = counts.topk(_NUM_CODES).indices.numpy().astype(np.uint8)
    code_by_high_byte = np.full(256, _NO_CODE, dtype=np.uint8)
    code_by_high_byte[common_high_bytes] = range(_NUM_CODES)

    # A run is two vectors of low bytes, and one of codes.
    runs = np.empty((num_panels, depth // 4, 3, 4 * lanes), dtype=np.uint8)
    patches_by_slab = []
    num_patches = 0
    first_panel = 0
    for slab in _slabs(panels):
        slab_runs = runs[first_panel : first_panel + len(slab)]
        slab_patches = _encode_compact(slab, code_by_high_byte.tobytes(), slab_runs)
        slab_patches[:, 0] += first_panel * words_per_panel
        patches_by_slab.append(slab_patches)
        num_patches += len(slab_patches)
        if num_patches > _MAX_PATCHED_SHARE * panels.numel():
            return None
        first_panel += len(slab)

    sentinel = [[num_words, 0]]  # It lies past the matrix, so a reader needs no count.
    patches = np.concatenate([*patches_by_slab, sentinel]).astype(np.int32)
    first_patches = np.searchsorted(patches[:, 0], np.arange(num_panels) * words_per_panel)
    return Layout(
        runs=torch.from_numpy(runs),
        high_bytes=torch.from_numpy(np.tile(common_high_bytes, lanes // 4)),
        patches=torch.from_numpy(patches),
        first_patches=torch.from_numpy(first_patches),
    )


def _encode_compact(
    panels: Tensor, code_by_high_byte: bytes, runs: NDArray[np.uint8]
) -> NDArray[np.int64]:
    """Fill `runs`, and return the place and the content of each word that needs a patch."""
    num_panels, _, lanes, _ = panels.shape
    # [panel, pair of inputs, 2 * lane], as a plain bfloat16 matrix has them
    words = panels.contiguous().view(torch.int32).flatten(1, 2).mT.contiguous()
    # Of each 16 bytes of a vector, eight go to the panel's left vector and eight to its right.
    values = words.view(torch.int16).view(-1, 2, lanes // 4, 8).transpose(1, 2).contiguous()
    low_bytes, high_bytes = values.view(torch.uint8).view(-1, 2).numpy().T
    codes = np.frombuffer(high_bytes.tobytes().translate(code_by_high_byte), dtype=np.uint8)

    by_run = (num_panels, -1, 2, 4 * lanes)
    first_codes, second_codes = (codes.reshape(by_run) & 15).transpose(2, 0, 1, 3)
    runs[:, :, :2] = low_bytes.reshape(by_run)
    runs[:, :, 2] = first_codes | second_codes << 4

    uncoded = np.flatnonzero(codes == _NO_CODE)
    pair, quarter, side, value = np.unravel_index(uncoded, values.shape)
    places = np.unique((pair * 2 + side) * lanes + quarter * 4 + value // 2)
    return np.stack([places, words.view(-1).numpy()[places]], axis=1)


def _slabs(panels: Tensor) -> tuple[Tensor, ...]:
    """Split into a few panels at a time, since encoding makes several copies of its input."""
    return panels.split(max(_VALUES_PER_SLAB // panels[0].numel(), 1))
