"""The layouts in which FP8 and NVFP4 checkpoints are published.

The config says whether we can follow a checkpoint. Each module's tensors say how it is stored.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.quantized import Quantized
from splitflash.models.checkpoint import Checkpoint

_NVFP4_GROUP = 16
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
_FORMATS = ("float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision")
_STRATEGIES = {8: ("tensor", "channel", "block"), 4: ("tensor_group",)}

Read = Callable[[str, tuple[int, ...] | None], Tensor]
"""A tensor as stored, by its name and the shape that it must have, if that is known."""


@dataclass(frozen=True)
class Scheme:
    block: tuple[int, int] | None = None  # the rows and inputs that share an FP8 scale
    has_nvfp4: bool = False

    @property
    def group(self) -> int:
        """Inputs may be cut among ranks only at multiples of this."""
        return self.block[1] if self.block else _NVFP4_GROUP if self.has_nvfp4 else 1


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """None if nothing is quantized. Refuses any other scheme by name."""

    def expect(key: str, value: object, *allowed: object) -> None:
        if value not in allowed:
            raise SetupError(
                f"{checkpoint.name} is quantized with {key} {value!r}, which is not supported. "
                "FP8 and NVFP4 are, from ModelOpt or compressed-tensors."
            )

    raw = checkpoint.json("config.json")
    config = raw.get("quantization_config") or raw.get("compression_config")
    if not (config := config or checkpoint.json("hf_quant_config.json")):
        return None
    try:
        config = config | config.get("quantization", {})
        method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
        if str(method).startswith("modelopt"):
            if config.get("quant_algo") is None:  # at most its KV was quantized
                return None
            method = "modelopt"
        expect("quant_method", method, "compressed-tensors", "modelopt", "fp8")
        readers = {"compressed-tensors": _compressed_tensors, "modelopt": _modelopt, "fp8": _fp8}
        blocks, has_nvfp4 = readers[method](config, expect)
        for block in blocks:
            whole = [type(edge) for edge in block] == [int, int] and block[0] > 0
            fits = whole and block[1] >= 16 and block[1].bit_count() == 1
            expect("blocks of", block, fits and blocks[0])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(
            f"{checkpoint.name}: quantization_config is not valid: {problem}"
        ) from None
    return Scheme((blocks[0][0], blocks[0][1]) if blocks else None, has_nvfp4)


def _compressed_tensors(config: Any, expect: Callable[..., None]) -> tuple[list[list[int]], bool]:
    expect("format", config.get("format"), *_FORMATS)
    expect(
        "transform_config",
        list((config.get("transform_config") or {}).get("config_groups", [])),
        [],
    )
    expect("sparsity_config", (config.get("sparsity_config") or {}).get("format"), None, "dense")
    kinds = [group["weights"] for group in config["config_groups"].values() if group.get("weights")]
    for kind in kinds:
        expect("weights of", f"{kind['type']}{kind['num_bits']}", "float8", "float4")
        expect("strategy", kind["strategy"], *_STRATEGIES[kind["num_bits"]])
        expect("symmetric", kind.get("symmetric", True), True)
        expect("actorder", kind.get("actorder"), None, False, "weight", "static")
        if kind["num_bits"] == 4:
            expect("group_size", kind["group_size"], _NVFP4_GROUP)
    blocks = [kind["block_structure"] for kind in kinds if kind["strategy"] == "block"]
    blocks = [list(map(int, b.split("x"))) if isinstance(b, str) else b for b in blocks]
    return blocks, any(kind["num_bits"] == 4 for kind in kinds)


def _modelopt(config: Any, expect: Callable[..., None]) -> tuple[list[list[int]], bool]:
    mixed = config.get("quant_algo") == "MIXED_PRECISION"
    blocks, has_nvfp4 = [], False
    for kind in config["quantized_layers"].values() if mixed else [config]:
        algorithm, size = str(kind.get("quant_algo")).upper(), kind.get("group_size")
        expect("quant_algo", algorithm, *_MODELOPT)
        expect("pre_quant_scale", bool(kind.get("pre_quant_scale")), False)
        if "NVFP4" in algorithm:
            expect("group_size", size, None, _NVFP4_GROUP)
            has_nvfp4 = True
        elif algorithm == "FP8_PB_WO":
            blocks.append([size or 128] * 2)
    return blocks, has_nvfp4


def _fp8(config: Any, expect: Callable[..., None]) -> tuple[list[list[int]], bool]:
    expect("fmt", config.get("fmt"), None, "e4m3")
    return [block] if (block := config.get("weight_block_size")) else [], False


@dataclass(frozen=True)
class QuantizedReader:
    scheme: Scheme
    names: Container[str]
    read: Read
    owner: str
    dtype: torch.dtype

    def holds(self, module: str) -> bool:
        return any(f"{module}.weight_scale{end}" in self.names for end in ("", "_inv"))

    def part(self, module: str, shape: tuple[int, int], rows: slice, inputs: slice) -> Quantized:
        """The codes are still a view of the file."""
        packed = f"{module}.weight_packed" in self.names
        if packed or f"{module}.weight_scale_2" in self.names:
            return self._nvfp4(module, shape, rows, inputs, packed)
        codes = self._bytes(f"{module}.weight", shape, torch.float8_e4m3fn)[rows, inputs]
        name = f"{module}.weight_scale"
        scales = self._floats(name := name if name in self.names else f"{name}_inv")
        block = self.scheme.block
        grid = [math.ceil(size / edge) for size, edge in zip(shape, block or (1, 1), strict=True)]
        if block and scales.numel() == math.prod(grid):
            by_row = scales.view(grid)[torch.arange(shape[0])[rows] // block[0]]
            own = by_row[:, _groups(inputs, block[1])]
            return Quantized(codes, torch.ones(len(codes)), own, block[1], 8, self.dtype)
        if scales.numel() not in (1, shape[0]):
            raise SetupError(f"{self.owner}: {name} is by neither tensor, channel nor block")
        return Quantized(codes, scales.flatten().expand(shape[0])[rows], None, 0, 8, self.dtype)

    def _nvfp4(
        self, module: str, shape: tuple[int, int], rows: slice, inputs: slice, packed: bool
    ) -> Quantized:
        name = f"{module}.weight_packed" if packed else f"{module}.weight"
        codes = self._bytes(name, (shape[0], shape[1] // 2), torch.uint8)[rows, _groups(inputs, 2)]
        scale_shape = shape[0], shape[1] // _NVFP4_GROUP
        scales = self._bytes(f"{module}.weight_scale", scale_shape, torch.float8_e4m3fn)
        # compressed-tensors divides by the tensor's scale, and ModelOpt multiplies.
        scale = self._floats(name := f"{module}.weight_{'global_scale' if packed else 'scale_2'}")
        if scale.numel() != 1 or not scale.isfinite() or (packed and scale == 0):
            raise SetupError(f"{self.owner}: {name} is not one number that can be a scale")
        factors = torch.full([len(codes)], 1 / float(scale) if packed else float(scale))
        own = scales[rows, _groups(inputs, _NVFP4_GROUP)]
        return Quantized(codes, factors, own, _NVFP4_GROUP, 4, self.dtype)

    def _floats(self, name: str) -> Tensor:
        if not (tensor := self.read(name, None)).is_floating_point():
            raise SetupError(f"{self.owner}: {name} is {tensor.dtype}, which is not supported")
        return tensor.float()

    def _bytes(self, name: str, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        if (tensor := self.read(name, shape)).dtype != dtype:
            raise SetupError(f"{self.owner}: {name} is {tensor.dtype}, which is not supported")
        return tensor.view(torch.uint8)


def _groups(inputs: slice, size: int) -> slice:
    assert inputs.start % size == 0
    return slice(inputs.start // size, -(-inputs.stop // size))
