"""Quantizes a checkpoint with each format's own library, which also dequantizes it again.

    python -m tests.support.quantize CHECKPOINT OUT [FORMAT...]

Each format gets the folders OUT/FORMAT and OUT/FORMAT-unpacked. This runs as a program of its own,
because importing ModelOpt patches transformers.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

COMPRESSED_TENSORS_PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"]
MODELOPT_CONFIGS = {
    "modelopt-tensor": "FP8_DEFAULT_CFG",
    "modelopt-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "modelopt-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "modelopt-nvfp4": "NVFP4_DEFAULT_CFG",
}
FORMATS = [*COMPRESSED_TENSORS_PRESETS, *MODELOPT_CONFIGS]


def _save_copy(source, folder, tensors, **config_changes):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | config_changes
    (folder / "config.json").write_text(json.dumps(config))


def quantize_with_compressed_tensors(source, folder, preset):
    """Save the quantized checkpoint, and return its dequantized weights by name."""
    from compressed_tensors import quantization

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    tensors = {}
    dequantized = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if not name.endswith("_proj.weight"):
            tensors[name] = tensor
            continue
        compressed, dequantized[name] = compress(tensor.float(), scheme)
        module = name.removesuffix(".weight")
        tensors |= {f"{module}.{suffix}": value for suffix, value in compressed.items()}

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme},
        format="nvfp4-pack-quantized" if preset == "NVFP4" else "float-quantized",
        quantization_status="compressed",
    )
    _save_copy(source, folder, tensors, quantization_config=json.loads(config.model_dump_json()))
    return dequantized


def compress(weight, scheme):
    """Return one module's tensors as compressed-tensors stores them, and the weight they mean."""
    from compressed_tensors import compressors, quantization
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import helpers

    args = scheme.weights
    is_nvfp4 = args.num_bits == 4
    module = {"weight": weight}
    global_scale = None
    # The last dimension of `groups` has the weights that share a scale.
    if is_nvfp4:
        global_scale = helpers.generate_gparam(weight.min(), weight.max())
        module["weight_global_scale"] = global_scale
        groups = weight.unflatten(1, (-1, args.group_size))
    elif args.strategy == "block":
        padded = helpers.maybe_pad_tensor_for_block_quant(weight, tuple(args.block_structure))
        groups = padded.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
    elif args.strategy == "channel":
        groups = weight[:, None]
    else:
        groups = weight.view(1, -1)
    minima, maxima = groups.aminmax(dim=-1)
    module["weight_scale"], _ = helpers.calculate_qparams(minima, maxima, args, global_scale)

    # The library's `decompress` takes the same steps, but rounds NVFP4 to bfloat16 on the way.
    if is_nvfp4:
        compressed = compressors.NVFP4PackedCompressor.compress(module, scheme)
        codes = unpack_fp4_from_uint8(compressed["weight_packed"], *weight.shape, torch.float32)
    else:
        compressed = compressors.FloatQuantizationCompressor.compress(module, scheme)
        codes = compressed["weight"]
    scales = compressed["weight_scale"].float()
    return compressed, quantization.dequantize(codes, scales, None, args, global_scale=global_scale)


def _quantize_with_modelopt(source, folder, format_name):
    """Save the quantized checkpoint, and return its dequantized weights by name."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from transformers import AutoModelForCausalLM

    def calibrate(model):
        model(torch.arange(200)[None])

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, getattr(mtq, MODELOPT_CONFIGS[format_name]), calibrate)
    export_hf_checkpoint(model, export_dir=folder)

    tensors = load_file(folder / "model.safetensors")
    dequantized = {}
    for name, original in load_file(source / "model.safetensors").items():
        scale = tensors.get(f"{name}_scale")
        if scale is None:
            dequantized[name] = tensors[name]
            continue
        tensor_class = FP8QTensor
        if format_name == "modelopt-nvfp4":
            tensor_class = NVFP4QTensor
            global_scale = tensors[f"{name}_scale_2"]
            options = {"scale": scale, "double_scale": global_scale, "block_sizes": {-1: 16}}
        elif format_name == "modelopt-block":
            options = {"scale": scale.squeeze(1, 3), "block_sizes": {-1: 128, -2: 128}}
        else:
            options = {"scale": scale.view(-1, 1)}
        quantized = tensor_class(original.shape, torch.float32, tensors[name])
        dequantized[name] = quantized.dequantize(**options)
    return dequantized


def main(source, out, format_names):
    for name in format_names:
        if name in MODELOPT_CONFIGS:
            dequantized = _quantize_with_modelopt(source, out / name, name)
        else:
            dequantized = quantize_with_compressed_tensors(source, out / name, name)
        tensors = load_file(source / "model.safetensors") | dequantized
        _save_copy(source, out / f"{name}-unpacked", tensors)


if __name__ == "__main__":
    main(source=Path(sys.argv[1]), out=Path(sys.argv[2]), format_names=sys.argv[3:] or FORMATS)
