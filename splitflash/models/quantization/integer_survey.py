"""Looks over all integer modules of a checkpoint, before the first is read.

Modules that share a matmul must all have zero points, or all have none. So no module decides that
alone: they are dropped only if every one in the checkpoint is the middle code.
The config's `sym` is not trusted for this, since some configs lack it.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.quantized import WeightFormat
from splitflash.models.quantization import bit_fields
from splitflash.models.quantization.config import IntegerConfig, QuantizationConfig
from splitflash.models.weight_file import WeightFile

_PACKED_STACK = re.compile(r"\.experts\.(gate_up_proj|down_proj).*(qweight|packed)$")


class IntegerSurvey(NamedTuple):
    config: QuantizationConfig  # with `can_drop_zero_points` settled
    # AutoGPTQ saves these for modules that have no bias. An expert's is never read.
    zero_biases: set[str]


def survey_integer_modules(
    config: QuantizationConfig, files: Mapping[str, WeightFile], checkpoint_name: str
) -> IntegerSurvey:
    """Raise a `SetupError` for packed stacks of experts. `files` is keyed by tensor name."""
    if config.integers is None:
        return IntegerSurvey(config, set())
    if stack := next(filter(_PACKED_STACK.search, files), None):
        raise SetupError(
            f"{checkpoint_name}: {stack} belongs to a stack of experts in INT8 or INT4, which is "
            "not supported. Each expert must have modules of its own, as in experts.0.down_proj."
        )
    can_drop = all(
        _is_symmetric(name, files, config.integers)
        for name in files
        if name.endswith((".qzeros", ".weight_zero_point"))
    )
    integers = replace(config.integers, can_drop_zero_points=can_drop)
    return IntegerSurvey(replace(config, integers=integers), _find_zero_biases(files))


def _is_symmetric(name: str, files: Mapping[str, WeightFile], config: IntegerConfig) -> bool:
    """Tell whether all zero points in a tensor are the middle code, without unpacking them."""
    stored = files[name].get_tensor(name)
    if config.layout == "compressed-tensors":
        # Older versions saved signed zeros for a symmetric weight. Packed ones are never symmetric.
        return stored.dtype == torch.int8 and not stored.any()

    scales_name = f"{name.removesuffix('.qzeros')}.scales"
    if scales_name not in files or stored.dtype != torch.int32:
        return False  # the reader names what is wrong with this module
    num_zero_points = files[scales_name].get_tensor(scales_name).numel()
    return any(
        _all_bytes_equal(stored, _symmetric_byte(weight_format, config))
        for weight_format in config.formats
        if stored.numel() == bit_fields.num_words(num_zero_points, weight_format.bits)
    )


def _symmetric_byte(weight_format: WeightFormat, config: IntegerConfig) -> int:
    code = weight_format.middle_code
    if config.layout == "gptq":  # the first version stores a zero point less one
        code -= 1
    return code if weight_format.bits == 8 else code << 4 | code


def _all_bytes_equal(words: Tensor, byte: int) -> bool:
    return bool((words.flatten().view(torch.uint8) == byte).all())


def _find_zero_biases(files: Mapping[str, WeightFile]) -> set[str]:
    modules = [name.removesuffix(".qweight") for name in files if name.endswith(".qweight")]
    biases = [f"{module}.bias" for module in modules if f"{module}.bias" in files]
    return {name for name in biases if not files[name].get_tensor(name).any()}
