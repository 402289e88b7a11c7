"""Stores weights as INT8 or INT4, with other people's code, which also unpacks them again.

compressed-tensors packs its own layouts. auto-round packs those of GPTQ, in both versions, and AWQ.
Scales and zero points come from each group's range, since calibration changes nothing in a layout.
"""

import functools
import importlib
import importlib.util
import json
import re
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from compressed_tensors import compressors
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support.quantize import compress

BY_CHANNEL = -1
BY_TENSOR = 0


@dataclass(frozen=True)
class CompressedTensors:
    bits: int
    group_size: int
    symmetric: bool = True
    packed: bool = True
    scale_dtype: torch.dtype = torch.bfloat16
    static_inputs: bool = False

    @property
    def scheme(self):
        strategy = {BY_CHANNEL: "channel", BY_TENSOR: "tensor"}.get(self.group_size, "group")
        weights = QuantizationArgs(
            num_bits=self.bits,
            strategy=strategy,
            group_size=self.group_size if strategy == "group" else None,
            symmetric=self.symmetric,
        )
        inputs = None
        if self.static_inputs:
            inputs = QuantizationArgs(num_bits=8, strategy="tensor", symmetric=False)
        elif not self.packed:
            inputs = QuantizationArgs(num_bits=8, strategy="token", dynamic=True)
        return QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)

    @property
    def config(self):
        return compressed_config("pack-quantized" if self.packed else "int-quantized", self)

    def store(self, weight):
        """Return a module's tensors by their suffixes, and the float32 weight that they mean."""
        scheme = self.scheme
        minima, maxima = _groups(weight, self.group_size).aminmax(dim=-1)
        scales, zero_points = calculate_qparams(minima, maxima, scheme.weights)
        scales = scales.to(self.scale_dtype)
        module = {
            "weight": weight,
            "weight_scale": scales.float(),
            "weight_zero_point": zero_points,
        }
        compressor = compressors.IntQuantizationCompressor
        if self.packed:
            compressor = compressors.PackedQuantizationCompressor
        stored = compressor.compress(module, scheme)
        unpacked = compressor.decompress(stored, scheme)["weight"]

        stored["weight_scale"] = scales
        if self.static_inputs:
            stored["input_scale"] = torch.ones(1)
            stored["input_zero_point"] = torch.ones(1, dtype=torch.int8)
        return stored, unpacked


@dataclass(frozen=True)
class CompressedFloats:
    """Is FP8 or NVFP4, for a checkpoint that mixes them with integers."""

    preset: str

    @property
    def scheme(self):
        return preset_name_to_scheme(self.preset, ["Linear"])

    def store(self, weight):
        return compress(weight, self.scheme)


@dataclass(frozen=True)
class Gptq:
    bits: int
    group_size: int
    symmetric: bool = True
    version: str = "gptq"

    @property
    def config(self):
        return {
            "quant_method": "gptq",
            "checkpoint_format": self.version,
            "bits": self.bits,
            "group_size": self.group_size,
            "sym": self.symmetric,
            "desc_act": False,
        }

    def store(self, weight):
        """As from AutoGPTQ, the tensors include a `g_idx`, and a bias of zeros."""
        num_outputs, num_inputs = weight.shape
        linear_class = _auto_round().gptq if self.version == "gptq" else _auto_round().gptq_v2
        module = linear_class(
            self.bits, self.group_size, num_inputs, num_outputs, bias=True, g_idx=True
        )
        module.device = "cpu"
        scales, zero_points = _scales_and_zero_points(weight, self)
        module.pack(SimpleNamespace(weight=weight, bias=None), scales, zero_points)
        stored = dict(module.state_dict())
        if num_outputs > num_inputs:
            del module.g_idx  # with one, its forward pass drops the outputs past `num_inputs`
        return stored, module.float()(torch.eye(num_inputs)).T


@dataclass(frozen=True)
class Awq:
    group_size: int
    symmetric: bool = False
    bits = 4

    @property
    def config(self):
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": self.group_size,
            "zero_point": not self.symmetric,
        }

    def store(self, weight):
        num_outputs, num_inputs = weight.shape
        awq = _auto_round().awq
        linear = SimpleNamespace(
            weight=weight, bias=None, in_features=num_inputs, out_features=num_outputs
        )
        scales, zero_points = _scales_and_zero_points(weight, self)
        module = awq.WQLinear_GEMM.from_linear(
            linear, 4, self.group_size, scales=scales.T, zeros=zero_points.T.contiguous()
        )
        unpacked = awq.dequantize_gemm(
            module.qweight, module.qzeros, module.scales.float(), 4, module.group_size
        )
        return dict(module.state_dict()), unpacked.T


def compressed_config(format_name, *formats):
    groups = {f"group_{index}": each.scheme for index, each in enumerate(formats)}
    config = QuantizationConfig(
        config_groups=groups, format=format_name, quantization_status="compressed"
    )
    return json.loads(config.model_dump_json())


def quantize_in_place(weights, format_by_pattern):
    """Round the weights to what their codes mean, and return the tensors to store.

    A module has the format of the first pattern that is in its name, or else stays as it is.
    """
    tensors = {}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        formats = [each for key, each in format_by_pattern.items() if re.search(key, module)]
        if not formats or not name.endswith(".weight"):
            tensors[name] = weight.clone()  # a module's own bias replaces AutoGPTQ's zeros
            continue
        stored, unpacked = formats[0].store(weight.clone())
        weight.copy_(unpacked)
        for suffix, tensor in stored.items():
            tensors.setdefault(f"{module}.{suffix}", tensor.contiguous())
    return tensors


def _groups(weight, group_size):
    """Return a view whose last dimension has the weights that share a scale."""
    if group_size == BY_TENSOR:
        return weight.view(1, -1)
    if group_size == BY_CHANNEL:
        return weight[:, None]
    num_padding = -weight.shape[1] % group_size
    return torch.nn.functional.pad(weight, (0, num_padding)).unflatten(1, (-1, group_size))


def _scales_and_zero_points(weight, scheme):
    """Return both as `[output, group]`. The scales are floats that float16 can hold."""
    max_code = 2**scheme.bits - 1
    minima, maxima = _groups(weight, scheme.group_size).aminmax(dim=-1)
    if scheme.symmetric:
        scales = 2 * torch.maximum(-minima, maxima) / max_code
        zero_points = torch.full_like(scales, (max_code + 1) // 2)
    else:
        scales = (maxima - minima) / max_code
        zero_points = (-minima / scales).round().clamp(0, max_code)
    return scales.half().float(), zero_points


@functools.cache
def _auto_round():
    """Import only auto-round's packing modules.

    Its packages' `__init__` files patch transformers and need libraries that we do not install.
    So each package is registered without being run, and the choice of a device is supplied here.
    """
    for suffix in ("", ".utils", ".export", ".export.export_to_awq"):
        spec = importlib.util.find_spec(f"auto_round{suffix}")
        assert spec, "auto-round is not installed. `make test` installs it."
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules["auto_round.utils"].get_packing_device = lambda device: torch.device("cpu")
    return SimpleNamespace(
        gptq=importlib.import_module("auto_round_extension.torch.qlinear_torch_zp").QuantLinear,
        gptq_v2=importlib.import_module("auto_round_extension.torch.qlinear_torch").QuantLinear,
        awq=importlib.import_module("auto_round.export.export_to_awq.utils"),
    )
