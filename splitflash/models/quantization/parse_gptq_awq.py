"""Reads the configs of GPTQ, AWQ and auto-round, which all store a module as a `qweight`.

Each has one scheme, and may override it for some modules. Every scheme is checked here, but the
patterns that say where it applies are not matched, since a module's shapes tell its scheme.
"""

from collections.abc import Mapping
from typing import Any

from splitflash.models.quantization.config import (
    INTEGER_FORMAT_BY_BITS,
    IntegerConfig,
    IntegerLayout,
    UnsupportedSchemeError,
    require,
    require_integer_group_size,
)

_BY_CHANNEL = -1  # as a `group_size`
_UNQUANTIZED_BITS = (16, 32)  # auto-round's way to leave a module out
_LAYOUT_BY_PACKING_FORMAT: dict[str, IntegerLayout] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def parse_gptq(config: Any) -> IntegerConfig:
    layout: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
    require("GPTQ's checkpoint_format", layout, ["gptq", "gptq_v2"])
    require("GPTQ's is_marlin_format", bool(config.get("is_marlin_format")), [False])

    schemes = _with_dynamic_overrides("GPTQ", config)
    for owner, scheme in schemes.items():
        # Static groups are formed before the inputs are reordered, and one group has no order.
        is_in_order = scheme.get("static_groups") or scheme["group_size"] == _BY_CHANNEL
        if scheme.get("desc_act") and not is_in_order:
            raise UnsupportedSchemeError(f"{owner} desc_act (activation order across groups)")
    return _integer_config(layout, schemes)


def parse_awq(config: Any) -> IntegerConfig:
    if "w_bit" in config:  # AutoAWQ's own file has other names than transformers' config
        config = config | {"bits": config["w_bit"], "group_size": config["q_group_size"]}
    for key in ("version", "format", "checkpoint_format"):
        require(f"AWQ's {key}", str(config.get(key) or "gemm").lower(), ["gemm"])
    # Any other back end is only a choice of kernel, but this one has a packing of its own.
    if config.get("backend") == "llm-awq":
        raise UnsupportedSchemeError("AWQ's backend 'llm-awq'")
    return _integer_config("awq", _with_dynamic_overrides("AWQ", config))


def parse_auto_round(config: Any) -> IntegerConfig:
    packing_format = config.get("packing_format", "auto_round:auto_gptq")
    require("auto-round's packing_format", packing_format, list(_LAYOUT_BY_PACKING_FORMAT))

    schemes = {"auto-round's": config}
    for pattern, override in (config.get("extra_config") or {}).items():
        if override.get("bits") not in _UNQUANTIZED_BITS:
            changes = {key: value for key, value in override.items() if value is not None}
            schemes[f"auto-round, in {pattern}, with"] = config | changes
    for owner, scheme in schemes.items():
        require(f"{owner} data_type", scheme.get("data_type", "int"), ["int"])
        # With fewer bits, it packs its weights in another way.
        require(f"{owner} act_bits", scheme.get("act_bits"), [None, *_UNQUANTIZED_BITS])
    return _integer_config(_LAYOUT_BY_PACKING_FORMAT[packing_format], schemes)


def _with_dynamic_overrides(method: str, config: Any) -> dict[str, Any]:
    """Return the main scheme and those of GPTQModel's `dynamic`, by how an error names them."""
    schemes = {f"{method}'s": config}
    for pattern, override in (config.get("dynamic") or {}).items():
        if not pattern.startswith("-:"):  # such a pattern leaves its modules unquantized
            schemes[f"{method}, in {pattern}, with"] = config | override
    return schemes


def _integer_config(layout: IntegerLayout, schemes: Mapping[str, Any]) -> IntegerConfig:
    formats = set()
    group_sizes = set()
    for owner, scheme in schemes.items():
        require(f"{owner} bits", scheme["bits"], [4] if layout == "awq" else [4, 8])
        require(f"{owner} pack_dtype", scheme.get("pack_dtype"), [None, "int32"])
        # Each of these adds maths around the product, such as a rotation of its inputs.
        for key in ("adapter", "rotation", "rotation_config", "spinquant_config"):
            if scheme.get(key):
                raise UnsupportedSchemeError(f"{owner} {key}")
        formats.add(INTEGER_FORMAT_BY_BITS[scheme["bits"]])
        if scheme["group_size"] != _BY_CHANNEL:
            require_integer_group_size(f"{owner} group_size", scheme["group_size"])
            group_sizes.add(scheme["group_size"])
    return IntegerConfig(layout, frozenset(formats), frozenset(group_sizes))
