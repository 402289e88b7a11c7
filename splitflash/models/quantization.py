"""Reads how a checkpoint says that it is quantized, and refuses by name what we cannot follow.

FP8 and NVFP4 are supported, as compressed-tensors, ModelOpt and transformers describe them, and so
is gpt-oss's MXFP4. Which modules are quantized is not taken from here: `quantized_reader.py` tells
that from their tensors.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from splitflash.errors import SetupError
from splitflash.kernels.quantized import MIN_ACTIVATION_GROUP, NVFP4_GROUP_SIZE, Fp8Activations
from splitflash.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

ActivationScheme = Fp8Activations | Literal["static"] | None
"""A dynamic scheme, or "static" if each module has a scale of its own, or None for weight-only."""

_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
# These are for FP8 and FP8_PER_CHANNEL_PER_TOKEN. FP8_PB_WO, which has blocks, is weight-only.
_MODELOPT_ACTIVATIONS: dict[str, ActivationScheme] = {
    "tensor": "static",
    "channel": Fp8Activations(),
}
_COMPRESSED_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_STRATEGIES_BY_NUM_BITS = {8: ("tensor", "channel", "block"), 4: ("tensor_group",)}


@dataclass(frozen=True)
class QuantizationConfig:
    fp8_block_shape: tuple[int, int] | None  # the outputs and inputs that share an FP8 scale
    has_nvfp4: bool
    has_mxfp4_experts: bool = False  # no rank splits an expert, so their groups do not count
    # How FP8 modules have their inputs quantized. The key is what a module's own tensors tell:
    # whether its weight is scaled by "tensor", "channel" or "block".
    fp8_activations: Mapping[str, ActivationScheme] = field(default_factory=dict)

    @property
    def group_size(self) -> int:
        """Return how many inputs share a scale. Ranks may split inputs only at its multiples."""
        if self.fp8_block_shape:
            return self.fp8_block_shape[1]
        return NVFP4_GROUP_SIZE if self.has_nvfp4 else 1


class _UnsupportedError(Exception):
    """Carries the key and the value that we cannot follow."""


def read_quantization_config(checkpoint: Checkpoint) -> QuantizationConfig | None:
    """Return None if no weight is quantized. Raise a `SetupError` for an unsupported scheme."""
    model_config = checkpoint.json("config.json")
    config = (
        model_config.get("quantization_config")
        or (model_config.get("text_config") or {}).get("quantization_config")
        or model_config.get("compression_config")  # from older versions of compressed-tensors
        or checkpoint.json("hf_quant_config.json")  # from older versions of ModelOpt
    )
    if not config:
        return None
    invalid = f"{checkpoint.name}: quantization_config is not valid"
    try:
        return _parse(config)
    except _UnsupportedError as error:
        raise SetupError(
            f"{checkpoint.name} is quantized with {error}, which is not supported. "
            "FP8 and NVFP4 are, from ModelOpt or compressed-tensors, and gpt-oss's MXFP4."
        ) from None
    except KeyError as error:
        raise SetupError(f"{invalid}: it lacks {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(f"{invalid}: {error}") from None


def _parse(config: Any) -> QuantizationConfig | None:
    config = config | config.get("quantization", {})  # ModelOpt may nest its keys
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    if str(method).startswith("modelopt"):
        return _parse_modelopt(config)
    _require("quant_method", method, ["compressed-tensors", "fp8", "mxfp4"])
    if method == "mxfp4":
        return QuantizationConfig(fp8_block_shape=None, has_nvfp4=False, has_mxfp4_experts=True)
    if method == "fp8":
        return _parse_transformers_fp8(config)
    return _parse_compressed_tensors(config)


def _parse_compressed_tensors(config: Any) -> QuantizationConfig:
    _require("format", config.get("format"), _COMPRESSED_FORMATS)
    transforms = (config.get("transform_config") or {}).get("config_groups", [])
    _require("transform_config", list(transforms), [[]])
    sparsity = (config.get("sparsity_config") or {}).get("format")
    _require("sparsity_config", sparsity, [None, "dense"])

    block_shapes = []
    has_nvfp4 = False
    activations = []
    for group in config["config_groups"].values():
        scheme = group.get("weights")
        if not scheme:
            continue
        num_bits = scheme["num_bits"]
        _require("weights of", f"{scheme['type']}{num_bits}", ["float8", "float4"])
        _require("strategy", scheme["strategy"], _STRATEGIES_BY_NUM_BITS[num_bits])
        _require("symmetric", scheme.get("symmetric", True), [True])
        _require("actorder", scheme.get("actorder"), [None, False, "weight", "static"])
        if num_bits == 4:
            _require("group_size", scheme["group_size"], [NVFP4_GROUP_SIZE])
            has_nvfp4 = True
        else:
            inputs = _parse_input_activations(group.get("input_activations"))
            activations.append((scheme["strategy"], inputs))
        if scheme["strategy"] == "block":
            shape = scheme["block_structure"]
            if isinstance(shape, str):  # as in "128x128"
                shape = [int(size) for size in shape.split("x")]
            block_shapes.append(shape)
    return QuantizationConfig(
        _common_block_shape(block_shapes), has_nvfp4, fp8_activations=_by_strategy(activations)
    )


def _parse_input_activations(scheme: Any) -> ActivationScheme:
    if not scheme:
        return None
    strategy = scheme.get("strategy")
    is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    if is_fp8 and scheme.get("symmetric", True):
        if not scheme.get("dynamic") and strategy == "tensor":
            return "static"
        # One dynamic scale for a whole batch would make a token's result depend on the others.
        if scheme.get("dynamic") and strategy in ("token", "tensor"):
            return Fp8Activations()
        if scheme.get("dynamic") and strategy == "group":
            return _dynamic_groups(scheme.get("group_size"))
    log.warning("Activations are left unquantized, since no kernel has their scheme: %s", scheme)
    return None


def _dynamic_groups(size: object) -> Fp8Activations | None:
    if isinstance(size, int) and size >= MIN_ACTIVATION_GROUP and size.bit_count() == 1:
        return Fp8Activations(group=size)
    log.warning("Activations are left unquantized, since no kernel has groups of %r", size)
    return None


def _by_strategy(schemes: list[tuple[str, ActivationScheme]]) -> dict[str, ActivationScheme]:
    """Map each way to scale an FP8 weight to the one scheme that such modules' inputs have."""
    by_strategy = dict(schemes)
    for strategy in {strategy for strategy, scheme in schemes if scheme != by_strategy[strategy]}:
        log.warning(
            "Modules with FP8 weights by %s have several schemes for their activations, "
            "which are therefore left unquantized",
            strategy,
        )
        by_strategy[strategy] = None
    return by_strategy


def _parse_modelopt(config: Any) -> QuantizationConfig | None:
    if config.get("quant_algo") is None:  # at most its KV is quantized
        return None
    is_mixed = config["quant_algo"] == "MIXED_PRECISION"
    schemes = config["quantized_layers"] if is_mixed else {None: config}

    block_shapes = []
    has_nvfp4 = False
    for module, scheme in schemes.items():
        algorithm = str(scheme.get("quant_algo")).upper()
        group_size = scheme.get("group_size")
        if algorithm not in _MODELOPT_ALGORITHMS:
            where = f" in {module}" if is_mixed else ""
            raise _UnsupportedError(f"quant_algo {algorithm!r}{where}")
        _require("pre_quant_scale", bool(scheme.get("pre_quant_scale")), [False])
        if "NVFP4" in algorithm:
            _require("group_size", group_size, [None, NVFP4_GROUP_SIZE])
            has_nvfp4 = True
        elif algorithm == "FP8_PB_WO":
            block_size = group_size or 128
            block_shapes.append([block_size, block_size])
    return QuantizationConfig(
        _common_block_shape(block_shapes), has_nvfp4, fp8_activations=_MODELOPT_ACTIVATIONS
    )


def _parse_transformers_fp8(config: Any) -> QuantizationConfig:
    _require("fmt", config.get("fmt"), [None, "e4m3", "float8_e4m3fn"])
    shape = config.get("weight_block_size")
    block_shape = _common_block_shape([shape] if shape else [])
    activations: dict[str, ActivationScheme]
    if config.get("activation_scheme") == "static":
        activations = dict.fromkeys(_STRATEGIES_BY_NUM_BITS[8], "static")
    else:
        activations = dict.fromkeys(("tensor", "channel"), Fp8Activations())
        if block_shape:
            activations["block"] = _dynamic_groups(block_shape[1])
    return QuantizationConfig(block_shape, has_nvfp4=False, fp8_activations=activations)


def _common_block_shape(shapes: list[list[int]]) -> tuple[int, int] | None:
    """Return the one shape of all FP8 blocks, or None if there are no blocks."""
    if not shapes:
        return None
    for shape in shapes:
        if not _kernels_support_block(shape) or shape != shapes[0]:
            raise _UnsupportedError(f"blocks of {shape!r}")
    num_outputs, num_inputs = shapes[0]
    return num_outputs, num_inputs


def _kernels_support_block(shape: list[int]) -> bool:
    if [type(size) for size in shape] != [int, int]:
        return False
    num_outputs, num_inputs = shape
    is_power_of_two = num_inputs.bit_count() == 1
    return num_outputs > 0 and num_inputs >= 16 and is_power_of_two


def _require(key: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise _UnsupportedError(f"{key} {value!r}")
