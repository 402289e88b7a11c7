"""Quantizes a checkpoint with each format's own library, which also unpacks it again.

Run as a program, with the checkpoint, a folder, and any of the formats: ModelOpt patches
transformers as it is imported. Each format gets the folders NAME and NAME-unpacked.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

COMPRESSED_TENSORS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"]
MODELOPT = {
    "modelopt-tensor": "FP8_DEFAULT_CFG",
    "modelopt-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "modelopt-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "modelopt-nvfp4": "NVFP4_DEFAULT_CFG",
}
FORMATS = [*COMPRESSED_TENSORS, *MODELOPT]


def _save(source, folder, tensors, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((source / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(settings))


def _compressed_tensors(source, folder, preset):
    from compressed_tensors import compressors, quantization
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import helpers

    scheme, nvfp4 = quantization.preset_name_to_scheme(preset, ["Linear"]), preset == "NVFP4"
    compressor = (
        compressors.NVFP4PackedCompressor if nvfp4 else compressors.FloatQuantizationCompressor
    )
    tensors, unpacked, kind = load_file(source / "model.safetensors"), {}, scheme.weights
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, own = tensors.pop(name).float(), {}
        if nvfp4:
            own["weight_global_scale"] = helpers.generate_gparam(weight.min(), weight.max())
            sets = weight.unflatten(1, (-1, kind.group_size))
        elif kind.strategy == "block":
            padded = helpers.maybe_pad_tensor_for_block_quant(weight, tuple(kind.block_structure))
            sets = padded.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
        else:
            sets = weight[:, None] if kind.strategy == "channel" else weight.view(1, -1)
        whole = own.get("weight_global_scale")
        own["weight_scale"], _ = helpers.calculate_qparams(*sets.aminmax(dim=-1), kind, whole)
        own = compressor.compress(own | {"weight": weight}, scheme)
        tensors |= {name.removesuffix("weight") + key: value for key, value in own.items()}
        # `decompress` does just this, but rounds NVFP4 to bfloat16 on the way.
        codes = own.get("weight")
        if nvfp4:
            codes = unpack_fp4_from_uint8(own["weight_packed"], *weight.shape, torch.float32)
        scales = own["weight_scale"].float()
        unpacked[name] = quantization.dequantize(codes, scales, None, kind, global_scale=whole)
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme},
        format="nvfp4-pack-quantized" if nvfp4 else "float-quantized",
        quantization_status="compressed",
    )
    _save(source, folder, tensors, quantization_config=json.loads(config.model_dump_json()))
    return unpacked


def _modelopt(source, folder, name):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, getattr(mtq, MODELOPT[name]), lambda own: own(torch.arange(200)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors, unpacked = load_file(folder / "model.safetensors"), {}
    for key, plain in load_file(source / "model.safetensors").items():
        if (scale := tensors.get(f"{key}_scale")) is None:
            unpacked[key] = tensors[key]
            continue
        kind, options = FP8QTensor, {"scale": scale.view(-1, 1)}
        if "nvfp4" in name:
            options = {"scale": scale, "double_scale": tensors[f"{key}_scale_2"]}
            kind, options["block_sizes"] = NVFP4QTensor, {-1: 16}
        elif "block" in name:
            options = {"scale": scale.squeeze(1, 3), "block_sizes": {-1: 128, -2: 128}}
        unpacked[key] = kind(plain.shape, torch.float32, tensors[key]).dequantize(**options)
    return unpacked


if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:3])
    for name in sys.argv[3:] or FORMATS:
        values = (_modelopt if name in MODELOPT else _compressed_tensors)(source, out / name, name)
        _save(source, out / f"{name}-unpacked", load_file(source / "model.safetensors") | values)
