"""Reads the config of compressed-tensors, in which each group of modules has its own scheme."""

import logging
from typing import Any

from splitflash.kernels.quantized import NVFP4_GROUP_SIZE, Fp8Activations
from splitflash.models.quantization.config import (
    INTEGER_FORMAT_BY_BITS,
    ActivationScheme,
    IntegerConfig,
    QuantizationConfig,
    common_block_shape,
    dynamic_groups,
    require,
    require_integer_group_size,
)

log = logging.getLogger(__name__)

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_STRATEGIES_BY_TYPE = {
    "float8": ("tensor", "channel", "block"),
    "float4": ("tensor_group",),
    "int8": ("tensor", "channel", "group"),
    "int4": ("tensor", "channel", "group"),
}


def parse_compressed_tensors(config: Any) -> QuantizationConfig:
    require("format", config.get("format"), _FORMATS)
    transforms = (config.get("transform_config") or {}).get("config_groups", [])
    require("transform_config", list(transforms), [[]])
    sparsity = (config.get("sparsity_config") or {}).get("format")
    require("sparsity_config", sparsity, [None, "dense"])

    block_shapes = []
    has_nvfp4 = False
    activations = []
    integer_groups = []
    for group in config["config_groups"].values():
        scheme = group.get("weights")
        if not scheme:
            continue
        weight_type = f"{scheme['type']}{scheme['num_bits']}"
        require("weights of", weight_type, list(_STRATEGIES_BY_TYPE))
        require("strategy", scheme["strategy"], _STRATEGIES_BY_TYPE[weight_type])
        # These orders matter only in calibration. The others shuffle inputs among the groups.
        require("actorder", scheme.get("actorder"), [None, False, "weight", "static"])
        if scheme["type"] == "int":
            integer_groups.append(group)
            continue
        require("symmetric", scheme.get("symmetric", True), [True])
        if weight_type == "float4":
            require("group_size", scheme["group_size"], [NVFP4_GROUP_SIZE])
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
        fp8_block_shape=common_block_shape(block_shapes),
        has_nvfp4=has_nvfp4,
        fp8_activations=_by_strategy(activations),
        integers=_parse_integer_groups(integer_groups) if integer_groups else None,
    )


def _parse_integer_groups(groups: list[Any]) -> IntegerConfig:
    """Read only the weights' schemes. A back end that rounds inputs takes scales of its own."""
    formats = set()
    group_sizes = set()
    for group in groups:
        require("format", group.get("format"), [None, *_FORMATS])
        scheme = group["weights"]
        formats.add(INTEGER_FORMAT_BY_BITS[scheme["num_bits"]])
        if scheme["strategy"] == "group":
            require_integer_group_size("group_size", scheme["group_size"])
            group_sizes.add(scheme["group_size"])
    return IntegerConfig(
        layout="compressed-tensors",
        formats=frozenset(formats),
        group_sizes=frozenset(group_sizes),
        requires_zero_points=not any(group["weights"].get("symmetric", True) for group in groups),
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
            return dynamic_groups(scheme.get("group_size"))
    log.warning("Activations are left unquantized, since no kernel has their scheme: %s", scheme)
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
