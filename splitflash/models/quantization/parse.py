"""Reads how a checkpoint says that it is quantized, and refuses by name what we cannot follow.

Which modules are quantized is not taken from here: `reader.py` tells that from their tensors.
"""

from typing import Any

from splitflash.errors import SetupError
from splitflash.kernels.quantized import MIN_INTEGER_GROUP_SIZE, NVFP4_GROUP_SIZE, Fp8Activations
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.quantization.config import (
    ActivationScheme,
    QuantizationConfig,
    UnsupportedSchemeError,
    common_block_shape,
    dynamic_groups,
    require,
)
from splitflash.models.quantization.parse_compressed_tensors import parse_compressed_tensors
from splitflash.models.quantization.parse_gptq_awq import parse_auto_round, parse_awq, parse_gptq

_SUPPORTED = (
    "These are: FP8 and NVFP4 from ModelOpt or compressed-tensors; gpt-oss's MXFP4; INT8 and INT4 "
    "from compressed-tensors, GPTQ or auto-round; and AWQ's INT4 in its gemm packing. A group of "
    "integers must be a run of adjacent inputs, and its size a power of two "
    f"from {MIN_INTEGER_GROUP_SIZE} up."
)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
# These are for FP8 and FP8_PER_CHANNEL_PER_TOKEN. FP8_PB_WO, which has blocks, is weight-only.
_MODELOPT_ACTIVATIONS: dict[str, ActivationScheme] = {
    "tensor": "static",
    "channel": Fp8Activations(),
}


def read_quantization_config(checkpoint: Checkpoint) -> QuantizationConfig | None:
    """Return None if no weight is quantized. Raise a `SetupError` for an unsupported scheme."""
    config, source = find_raw_config(checkpoint)
    if not config:
        return None
    invalid = f"{checkpoint.name}: {source} is not valid"
    try:
        return _parse(config)
    except UnsupportedSchemeError as error:
        raise SetupError(
            f"{checkpoint.name} is quantized with {error}, which is not supported. "
            f"Its {source} says so. {_SUPPORTED}"
        ) from None
    except KeyError as error:
        raise SetupError(f"{invalid}: it lacks {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(f"{invalid}: {error}") from None


def find_raw_config(checkpoint: Checkpoint) -> tuple[Any, str]:
    """Return the checkpoint's description of its quantization, and the key or file that has it."""
    model_config = checkpoint.json("config.json")
    if config := (
        model_config.get("quantization_config")
        or (model_config.get("text_config") or {}).get("quantization_config")
        or model_config.get("compression_config")  # from older versions of compressed-tensors
    ):
        return config, "quantization_config"
    if config := checkpoint.json("hf_quant_config.json"):  # from older versions of ModelOpt
        return config, "hf_quant_config.json"
    # Older versions of AutoGPTQ and AutoAWQ wrote these. Other tools use the same names.
    for file_name in ("quantize_config.json", "quant_config.json"):
        config = checkpoint.json(file_name)
        if _find_method(config):
            return config, file_name
    return None, ""


def _parse(config: Any) -> QuantizationConfig | None:
    config = config | config.get("quantization", {})  # ModelOpt may nest its keys
    method = _find_method(config)
    if str(method).startswith("modelopt"):
        return _parse_modelopt(config)
    match method:
        case "compressed-tensors":
            return parse_compressed_tensors(config)
        case "fp8":
            return _parse_transformers_fp8(config)
        case "mxfp4":
            return QuantizationConfig(has_mxfp4_experts=True)
        case "gptq":
            return QuantizationConfig(integers=parse_gptq(config))
        case "awq":
            return QuantizationConfig(integers=parse_awq(config))
        case "auto-round":
            return QuantizationConfig(integers=parse_auto_round(config))
    raise UnsupportedSchemeError(f"quant_method {method!r}")


def _find_method(config: Any) -> object:
    """Return `quant_method`. Older configs lack it, and are known by a key that only they have."""
    if "quant_method" in config:
        return config["quant_method"]
    if "quant_algo" in config:
        return "modelopt"
    if "w_bit" in config:
        return "awq"
    if "desc_act" in config or "damp_percent" in config:
        return "gptq"
    return None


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
            raise UnsupportedSchemeError(f"quant_algo {algorithm!r}{where}")
        require("pre_quant_scale", bool(scheme.get("pre_quant_scale")), [False])
        if "NVFP4" in algorithm:
            require("group_size", group_size, [None, NVFP4_GROUP_SIZE])
            has_nvfp4 = True
        elif algorithm == "FP8_PB_WO":
            block_size = group_size or 128
            block_shapes.append([block_size, block_size])
    return QuantizationConfig(
        common_block_shape(block_shapes), has_nvfp4, fp8_activations=_MODELOPT_ACTIVATIONS
    )


def _parse_transformers_fp8(config: Any) -> QuantizationConfig:
    require("fmt", config.get("fmt"), [None, "e4m3", "float8_e4m3fn"])
    shape = config.get("weight_block_size")
    block_shape = common_block_shape([shape] if shape else [])
    activations: dict[str, ActivationScheme]
    if config.get("activation_scheme") == "static":
        activations = dict.fromkeys(("tensor", "channel", "block"), "static")
    else:
        activations = dict.fromkeys(("tensor", "channel"), Fp8Activations())
        if block_shape:
            activations["block"] = dynamic_groups(block_shape[1])
    return QuantizationConfig(block_shape, has_nvfp4=False, fp8_activations=activations)
