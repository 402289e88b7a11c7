"""Reads a quantized module from any of the layouts in which they are published.

Which tensors a module has tells how it is stored:

    FP8, all libraries                weight, and weight_scale or weight_scale_inv
    NVFP4, compressed-tensors         weight_packed, weight_scale and weight_global_scale
    NVFP4, ModelOpt                   weight, weight_scale and weight_scale_2
    NVFP4, all of a layer's experts   NAME, NAME_weight_scale and NAME_weight_scale_2
    MXFP4, all of a layer's experts   NAME_blocks and NAME_scales
    INT8 and INT4                     see `integer_reader.py`

An FP8 module whose inputs have a static scale also has input_scale, or activation_scale.
"""

import logging
import math
from dataclasses import dataclass

import torch

from splitflash.kernels.quantized import (
    MIN_ACTIVATION_GROUP,
    MXFP4_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Fp8Activations,
    Quantized,
    WeightFormat,
)
from splitflash.models.quantization.config import QuantizationConfig
from splitflash.models.quantization.integer_reader import IntegerReader
from splitflash.models.quantization.stored import StoredTensors, groups_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizedReader:
    config: QuantizationConfig
    stored: StoredTensors
    dtype: torch.dtype  # of the activations

    def is_quantized(self, module: str) -> bool:
        suffixes = ("weight_scale", "weight_scale_inv", "qweight")
        return any(self.stored.has(module, suffix) for suffix in suffixes)

    def read(self, module: str, shape: tuple[int, int], outputs: slice, inputs: slice) -> Quantized:
        """Return a slice of a module's weight of this full shape. Its codes may view the file."""
        if self.config.integers:
            integer_reader = IntegerReader(self.config.integers, self.stored, self.dtype)
            if integer_reader.is_integer(module):
                return integer_reader.read(module, shape, outputs, inputs)
        if self.stored.has(module, "qweight"):
            raise self.stored.error(
                f"{module} has a qweight, but the config is not GPTQ's or AWQ's"
            )
        if self.stored.has(module, "weight_packed") or self.stored.has(module, "weight_scale_2"):
            return self._read_nvfp4(module, shape, outputs, inputs)
        return self._read_fp8(module, shape, outputs, inputs)

    def read_mxfp4_experts(self, name: str, shape: tuple[int, int, int]) -> Quantized:
        """Return a stack of `[expert, outputs, inputs]`. Its codes still view the file."""
        num_experts, num_outputs, num_inputs = shape
        if num_inputs % MXFP4_GROUP_SIZE:
            raise self.stored.error(f"MXFP4 cannot hold the {num_inputs} inputs of {name}")
        groups = (num_experts, num_outputs, num_inputs // MXFP4_GROUP_SIZE)
        blocks = self.stored.as_bytes(
            f"{name}_blocks", (*groups, MXFP4_GROUP_SIZE // 2), torch.uint8
        )
        scales = self.stored.as_bytes(f"{name}_scales", groups, torch.uint8)
        factors = torch.ones(num_experts, num_outputs)
        return Quantized(
            blocks.flatten(2), factors, scales, MXFP4_GROUP_SIZE, WeightFormat.MXFP4, self.dtype
        )

    def read_nvfp4_experts(self, name: str, shape: tuple[int, int, int]) -> Quantized:
        """Return a stack of `[expert, outputs, inputs]`. Its codes still view the file."""
        num_experts, num_outputs, num_inputs = shape
        if num_inputs % NVFP4_GROUP_SIZE:
            raise self.stored.error(f"NVFP4 cannot hold the {num_inputs} inputs of {name}")
        codes = self.stored.as_bytes(name, (num_experts, num_outputs, num_inputs // 2), torch.uint8)
        groups = (num_experts, num_outputs, num_inputs // NVFP4_GROUP_SIZE)
        group_scales = self.stored.as_bytes(f"{name}_weight_scale", groups, torch.float8_e4m3fn)

        # There is one scale for all experts, one for each, or one each for its gate and its up.
        scales = self.stored.scales(f"{name}_weight_scale_2").float()
        if scales.numel() == 1:
            scales = scales.reshape(1).expand(num_experts)
        if scales.shape not in [(num_experts,), (num_experts, 1), (num_experts, 2)]:
            raise self.stored.error(
                f"{name}_weight_scale_2 does not have one or two scales an expert"
            )
        scales = scales.reshape(num_experts, -1)
        factors = scales.repeat_interleave(num_outputs // scales.shape[1], dim=1)
        return Quantized(
            codes, factors, group_scales, NVFP4_GROUP_SIZE, WeightFormat.NVFP4, self.dtype
        )

    def _read_fp8(
        self, module: str, shape: tuple[int, int], outputs: slice, inputs: slice
    ) -> Quantized:
        num_outputs, num_inputs = shape
        codes = self.stored.as_bytes(f"{module}.weight", shape, torch.float8_e4m3fn)
        codes = codes[outputs, inputs]
        # In spite of its name, `weight_scale_inv` also multiplies the codes.
        suffix = "weight_scale" if self.stored.has(module, "weight_scale") else "weight_scale_inv"
        scales = self.stored.scales(f"{module}.{suffix}").float()

        if self.config.fp8_block_shape:
            block_outputs, block_inputs = self.config.fp8_block_shape
            grid = (math.ceil(num_outputs / block_outputs), math.ceil(num_inputs / block_inputs))
            if scales.numel() == math.prod(grid):
                block_of_output = torch.arange(num_outputs)[outputs] // block_outputs
                blocks = groups_of(inputs, block_inputs)
                group_scales = scales.view(grid)[block_of_output][:, blocks]
                output_scales = torch.ones(len(codes))
                activations = None
                if block_inputs >= MIN_ACTIVATION_GROUP:
                    activations = self._read_activations(module, "block")
                return Quantized(
                    codes,
                    output_scales,
                    group_scales,
                    block_inputs,
                    WeightFormat.FP8,
                    self.dtype,
                    activations,
                )

        if scales.numel() not in (1, num_outputs):
            raise self.stored.error(f"{module}.{suffix} is by neither tensor, channel nor block")
        output_scales = scales.flatten().expand(num_outputs)[outputs]
        activations = self._read_activations(module, "tensor" if scales.numel() == 1 else "channel")
        return Quantized(codes, output_scales, None, 0, WeightFormat.FP8, self.dtype, activations)

    def _read_activations(self, module: str, weight_strategy: str) -> Fp8Activations | None:
        """Return how an FP8 module's inputs are quantized, or None if it is weight-only."""
        scheme = self.config.fp8_activations.get(weight_strategy)
        if scheme is None or isinstance(scheme, Fp8Activations):
            return scheme
        suffix = "input_scale" if self.stored.has(module, "input_scale") else "activation_scale"
        # ModelOpt's config says FP8 for weight-only modules too.
        if not self.stored.has(module, suffix):
            return None
        scale = self.stored.read(f"{module}.{suffix}", None).float()
        if scale.numel() != 1 or not 0 < float(scale) < math.inf:
            log.warning("%s.%s is not one positive number, so it is not used", module, suffix)
            return None
        return Fp8Activations(scale=float(scale))

    def _read_nvfp4(
        self, module: str, shape: tuple[int, int], outputs: slice, inputs: slice
    ) -> Quantized:
        num_outputs, num_inputs = shape
        is_modelopt = not self.stored.has(module, "weight_packed")
        codes_name = f"{module}.weight" if is_modelopt else f"{module}.weight_packed"
        codes = self.stored.as_bytes(codes_name, (num_outputs, num_inputs // 2), torch.uint8)
        codes = codes[outputs, groups_of(inputs, 2)]  # a byte holds two codes

        scales_shape = (num_outputs, num_inputs // NVFP4_GROUP_SIZE)
        group_scales = self.stored.as_bytes(
            f"{module}.weight_scale", scales_shape, torch.float8_e4m3fn
        )
        group_scales = group_scales[outputs, groups_of(inputs, NVFP4_GROUP_SIZE)]

        # ModelOpt multiplies by the scale of the whole tensor, and compressed-tensors divides.
        name = f"{module}.weight_scale_2" if is_modelopt else f"{module}.weight_global_scale"
        scale = self.stored.scales(name).float()
        if scale.numel() != 1 or not scale.isfinite() or (not is_modelopt and scale == 0):
            raise self.stored.error(f"{name} is not one number that can be a scale")
        multiplier = float(scale) if is_modelopt else 1 / float(scale)
        output_scales = torch.full([len(codes)], multiplier)
        return Quantized(
            codes, output_scales, group_scales, NVFP4_GROUP_SIZE, WeightFormat.NVFP4, self.dtype
        )
