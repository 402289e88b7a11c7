"""Stores a model's weights as Qwen's and MiniMax's FP8 releases do, or as NVIDIA's do.

compressed-tensors quantizes each module, and its tensors are renamed as each release has them.
`test_quantized.py` compares those layouts with ModelOpt's own.
"""

import json
import re
from collections import defaultdict

import torch
from compressed_tensors.quantization import preset_name_to_scheme

from tests.support.quantize import compress

NVFP4_CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def quantize(weights, algorithms):
    """Round `weights` in place. Return the tensors to store, and each quantized module's scheme.

    `algorithms` maps patterns of module names to FP8, FP8_BLOCK, NVFP4 or W4A16_NVFP4.
    """
    tensors = {}
    schemes = {}
    for name, weight in by_single_experts(weights).items():
        module = name.removesuffix(".weight")
        matches = [value for pattern, value in algorithms.items() if re.search(pattern, module)]
        if not matches:
            tensors[name] = weight.clone()
            continue
        (algorithm,) = matches
        stored = _quantize_in_place(weight, algorithm)
        tensors |= {f"{module}.{suffix}": t.contiguous() for suffix, t in stored.items()}
        schemes[module] = {"quant_algo": algorithm}
    return tensors, schemes


def with_stacked_experts(tensors):
    """Return the same tensors with each layer's experts stacked, as in Muse Spark's release."""
    stacked = {}
    parts_by_name = defaultdict(lambda: defaultdict(list))  # by stack, and then by expert
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(\w+)", name)
        if not match:
            stacked[name] = tensor
            continue
        prefix, expert_id, kind, suffix = match.groups()
        stack = f"{prefix}.down_proj" if kind == "down" else f"{prefix}.gate_up_proj"
        stacked_name = stack if suffix == "weight" else f"{stack}_{suffix}"
        parts_by_name[stacked_name][expert_id].append(torch.atleast_1d(tensor))
    for name, parts_by_expert in parts_by_name.items():
        stacked[name] = torch.stack([torch.cat(parts) for parts in parts_by_expert.values()])
        if name.endswith("_weight_scale_2"):
            stacked[name] = stacked[name].squeeze(1)  # a down projection has only one
            stacked[name.replace("_weight_scale_2", "_input_scale")] = torch.ones(1)
    return stacked


def set_quantization_config(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def by_single_experts(tensors):
    """Return views of the same tensors, with a module for each expert."""
    modules_by_stack = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    views = {}
    for name, tensor in tensors.items():
        prefix, _, stack = name.partition(".experts.")
        if stack not in modules_by_stack:
            views[name] = tensor
            continue
        modules = modules_by_stack[stack]
        for expert_id, stacked in enumerate(tensor):
            for module, weight in zip(modules, stacked.chunk(len(modules)), strict=True):
                views[f"{prefix}.experts.{expert_id}.{module}.weight"] = weight
    return views


def _quantize_in_place(weight, algorithm):
    """Round a weight to what its codes mean, and return its stored tensors by their suffixes."""
    scheme = preset_name_to_scheme(algorithm.removeprefix("W4A16_"), ["Linear"])
    stored, dequantized = compress(weight.clone(), scheme)
    weight.copy_(dequantized)
    if algorithm == "FP8_BLOCK":
        return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}
    if algorithm == "FP8":
        scale = stored["weight_scale"].squeeze()
        return {"weight": stored["weight"], "weight_scale": scale, "input_scale": torch.ones(())}
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"].squeeze(),
    }
