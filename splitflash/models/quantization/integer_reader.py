"""Reads an INT8 or INT4 module from any of the layouts in which they are published.

                    codes                               scales          zero points
    GPTQ            qweight [input word, output]        scales          qzeros
    AWQ             qweight [input, output word]        scales          qzeros
    pack-quantized  weight_packed [output, input word]  weight_scale    weight_zero_point
    int-quantized   weight [output, input], signed      weight_scale    weight_zero_point

GPTQ and AWQ have scales as `[group, output]`, and zero points as `[group, output word]`.
The last two layouts are compressed-tensors', in which both are the other way round.
A module's shapes tell its bits and its group size, among those that the config lists.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.kernels.quantized import MIN_INTEGER_GROUP_SIZE, Quantized, WeightFormat
from splitflash.models.quantization import bit_fields
from splitflash.models.quantization.config import IntegerConfig
from splitflash.models.quantization.stored import StoredTensors, groups_of


class _Part(NamedTuple):
    """Names a module, its full size, and the slice of it that is wanted."""

    module: str
    num_outputs: int
    num_inputs: int
    outputs: slice
    inputs: slice


class _Codes(NamedTuple):
    """Holds a part's codes, with zero points for all groups of its outputs."""

    format: WeightFormat
    codes: Tensor  # [output, byte]
    zero_points: Tensor | None  # [output, group]


@dataclass(frozen=True)
class IntegerReader:
    config: IntegerConfig
    stored: StoredTensors
    dtype: torch.dtype  # of the activations

    def is_integer(self, module: str) -> bool:
        """Tell whether a quantized module has integers. A mixed checkpoint has floats too."""
        if self.config.layout != "compressed-tensors":
            return self.stored.has(module, "qweight")
        if self.stored.has(module, "weight_packed"):
            return self.stored.read(f"{module}.weight_packed", None).dtype == torch.int32
        return self.stored.read(f"{module}.weight", None).dtype == torch.int8

    def read(self, module: str, shape: tuple[int, int], outputs: slice, inputs: slice) -> Quantized:
        """Return a slice of a module's weight of this full shape. Its codes may view the file."""
        part = _Part(module, *shape, outputs, inputs)
        scales, group_size = self._read_scales(part)
        num_groups = scales.shape[1]
        self._check_input_order(part, group_size)

        if self.config.layout == "compressed-tensors":
            weight_format, codes, zero_points = self._read_compressed_tensors(part, num_groups)
        elif self.config.layout == "awq":
            weight_format, codes, zero_points = self._read_awq(part, num_groups)
        else:
            weight_format, codes, zero_points = self._read_gptq(part, num_groups)

        # A row's only scale serves any slice of its inputs.
        groups = groups_of(inputs, group_size) if num_groups > 1 else slice(None)
        scales = scales[outputs, groups]
        return Quantized(
            codes=codes,
            factors=torch.ones(len(codes)),
            scales=scales if scales.dtype == torch.float16 else scales.float(),
            group=group_size,
            format=weight_format,
            dtype=self.dtype,
            zero_points=None if zero_points is None else zero_points[:, groups],
        )

    def _read_scales(self, part: _Part) -> tuple[Tensor, int]:
        """Return all of a module's scales as `[output, group]`, and the size of a group."""
        is_compressed_tensors = self.config.layout == "compressed-tensors"
        name = f"{part.module}.weight_scale" if is_compressed_tensors else f"{part.module}.scales"
        scales = self.stored.scales(name)
        stored_shape = list(scales.shape)
        if is_compressed_tensors and scales.numel() == 1:
            scales = scales.reshape(1, 1).expand(part.num_outputs, 1)
        elif not is_compressed_tensors and scales.ndim == 2:
            scales = scales.T

        whole_row = max(MIN_INTEGER_GROUP_SIZE, 1 << (part.num_inputs - 1).bit_length())
        for group_size in (whole_row, *self.config.group_sizes):
            if scales.shape == (part.num_outputs, -(-part.num_inputs // group_size)):
                return scales, group_size
        raise self.stored.error(
            f"{name} has the shape {stored_shape}, which fits no group size that the config gives "
            f"a module of {part.num_outputs} outputs and {part.num_inputs} inputs"
        )

    def _check_input_order(self, part: _Part, group_size: int) -> None:
        """Refuse a module whose groups are not runs of adjacent inputs, whatever the config."""
        for suffix in ("g_idx", "weight_g_idx"):
            if not self.stored.has(part.module, suffix):
                continue
            name = f"{part.module}.{suffix}"
            group_by_input = self.stored.read(name, (part.num_inputs,))
            if (group_by_input != torch.arange(part.num_inputs) // group_size).any():
                raise self.stored.error(
                    f"{name} shuffles the inputs among the groups (activation order, as with "
                    "desc_act or actorder 'group'), which is not supported"
                )

    def _read_gptq(self, part: _Part, num_groups: int) -> _Codes:
        weight_format, words = self._read_words(
            part,
            "qweight",
            lambda bits: (bit_fields.num_words(part.num_inputs, bits), part.num_outputs),
        )
        bits = weight_format.bits
        codes = bit_fields.packed_codes(words.T[part.outputs], bits, part.inputs)

        zero_words = self._read_qzeros(part, num_groups, bits)
        if self.config.can_drop_zero_points:
            return _Codes(weight_format, codes, None)
        if self.config.layout == "gptq":
            # The first version stores zero points less one. That was subtracted from whole words,
            # so a zero point of 0 has borrowed from its neighbour.
            zero_words = zero_words + (0x11111111 if bits == 4 else 0x01010101)
        zero_points = bit_fields.unpacked_codes(zero_words, bits, part.outputs).T
        return _Codes(weight_format, codes, zero_points)

    def _read_awq(self, part: _Part, num_groups: int) -> _Codes:
        weight_format, words = self._read_words(
            part,
            "qweight",
            lambda bits: (part.num_inputs, bit_fields.num_words(part.num_outputs, bits)),
        )
        codes = bit_fields.awq_packed_codes(words, part.outputs, part.inputs)

        zero_words = self._read_qzeros(part, num_groups, weight_format.bits)
        if self.config.can_drop_zero_points:
            return _Codes(weight_format, codes, None)
        return _Codes(
            weight_format, codes, bit_fields.awq_unpacked_codes(zero_words, part.outputs).T
        )

    def _read_qzeros(self, part: _Part, num_groups: int, bits: int) -> Tensor:
        shape = (num_groups, bit_fields.num_words(part.num_outputs, bits))
        return self.stored.of_dtype(f"{part.module}.qzeros", shape, torch.int32)

    def _read_compressed_tensors(self, part: _Part, num_groups: int) -> _Codes:
        shape = (part.num_outputs, part.num_inputs)
        if self.stored.has(part.module, "weight_packed"):
            self._check_weight_shape(part)
            # The library adds the middle code as it packs, so these codes are unsigned already.
            weight_format, words = self._read_words(
                part,
                "weight_packed",
                lambda bits: (part.num_outputs, bit_fields.num_words(part.num_inputs, bits)),
            )
            codes = bit_fields.packed_codes(words[part.outputs], weight_format.bits, part.inputs)
        else:
            # A code has a byte of its own here, even if the config gives it only four bits.
            weight_format = WeightFormat.INT8
            signed = self.stored.of_dtype(f"{part.module}.weight", shape, torch.int8)
            codes = _as_unsigned(signed[part.outputs, part.inputs], weight_format)
        zero_points = self._read_weight_zero_point(part, num_groups, weight_format)
        return _Codes(weight_format, codes, zero_points)

    def _check_weight_shape(self, part: _Part) -> None:
        """Check the shape before packing, which the padded words tell only roughly."""
        if not self.stored.has(part.module, "weight_shape"):
            return
        name = f"{part.module}.weight_shape"
        shape = self.stored.read(name, None).tolist()
        expected = [part.num_outputs, part.num_inputs]
        if shape != expected:
            raise self.stored.error(f"{name} is {shape}, but config.json implies {expected}")

    def _read_weight_zero_point(
        self, part: _Part, num_groups: int, weight_format: WeightFormat
    ) -> Tensor | None:
        name = f"{part.module}.weight_zero_point"
        if not self.stored.has(part.module, "weight_zero_point"):
            if self.config.requires_zero_points:
                raise self.stored.error(f"the config is asymmetric, but there is no {name}")
            return None
        stored = self.stored.read(name, None)
        if self.config.can_drop_zero_points:
            return None
        if stored.dtype == torch.int32:
            shape = (bit_fields.num_words(part.num_outputs, weight_format.bits), num_groups)
            words = self.stored.read(name, shape)
            return bit_fields.unpacked_codes(words.T, weight_format.bits, part.outputs).T

        # They are not packed if the codes are not, or if there is one, or in older versions.
        if stored.numel() == 1:
            signed = self.stored.of_dtype(name, None, torch.int8)
            signed = signed.reshape(1, 1).expand(part.num_outputs, num_groups)
        else:
            signed = self.stored.of_dtype(name, (part.num_outputs, num_groups), torch.int8)
        return _as_unsigned(signed[part.outputs], weight_format)

    def _read_words(
        self, part: _Part, suffix: str, shape_for_bits: Callable[[int], tuple[int, int]]
    ) -> tuple[WeightFormat, Tensor]:
        """Return a module's packed codes, and the config's format that explains their shape."""
        name = f"{part.module}.{suffix}"
        words = self.stored.of_dtype(name, None, torch.int32)
        formats = sorted(self.config.formats)
        shapes = [shape_for_bits(weight_format.bits) for weight_format in formats]
        if words.shape not in shapes:
            expected = " or ".join(str(list(shape)) for shape in shapes)
            raise self.stored.error(
                f"{name} has the shape {list(words.shape)}, but config.json implies {expected}"
            )
        weight_format = formats[shapes.index(words.shape)]
        if weight_format is WeightFormat.INT4 and part.num_inputs % 2:
            raise self.stored.error(f"INT4 cannot hold the {part.num_inputs} inputs of {name}")
        return weight_format, words


def _as_unsigned(signed: Tensor, weight_format: WeightFormat) -> Tensor:
    """Add the middle code to int8 values. The sum wraps, as it must for the negative ones."""
    return signed.view(torch.uint8) + weight_format.middle_code
