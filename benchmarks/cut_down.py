"""Saves a published model with random weights and two layers, and serves it over a hand-off.

Run it from the project's root: python -m benchmarks.cut_down CONFIG FOLDER
CONFIG is a hub id or a folder with a config.json, or a `model_type` for transformers' defaults.
Every width stays as published. `splitflash bench kernels --model FOLDER` then times the result.
"""

import argparse
import json
from pathlib import Path

import torch
from dflash.model import DFlash2DraftModel
from safetensors.torch import save_file
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    Qwen3Config,
)

from tests.support import checkpoints, model_variants, oracles, releases
from tests.support.rig import random_prompt
from tests.support.server import Server, ids, trace

NUM_LAYERS = 2  # the last two, of which one slides where any does
NUM_EXPERTS = 10
NUM_NEW_TOKENS = 8
PROMPT = random_prompt(40)
SPECIAL_IDS = {"bos_token_id": 1, "eos_token_id": checkpoints.EOS, "pad_token_id": 0}
MINIMAX_NAMES = {
    ".mlp.": ".block_sparse_moe.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def read_config(name):
    if name in CONFIG_MAPPING:
        return AutoConfig.for_model(name).to_dict()
    return PreTrainedConfig.get_config_dict(name)[0]


def cut(config):
    """Cut a config in place. The vocabulary shrinks as the layers do, and so keeps its share."""
    text = config.get("text_config", config)
    num_layers = text["num_hidden_layers"]
    for key, value in text.items():
        if isinstance(value, list) and len(value) == num_layers:
            text[key] = value[-NUM_LAYERS:]
        elif key in ("num_experts", "num_local_experts") and value:
            text[key] = NUM_EXPERTS
    text["num_hidden_layers"] = NUM_LAYERS
    text["vocab_size"] = text["vocab_size"] * NUM_LAYERS // num_layers
    text.update(SPECIAL_IDS)
    config.update(SPECIAL_IDS, dtype="bfloat16")
    config.update(model_variants.WRAPPER_KEYS.get(config["model_type"], {}))  # small towers
    if config["model_type"] == "muse_spark":
        config["audio_config"] = config["audio_config"] | {"out_hidden_size": text["hidden_size"]}


@torch.no_grad()
def randomize(model):
    """Give every weight a value that bfloat16 can hold."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, 0.02)
        elif name.endswith("model.norm.weight"):
            tensor.normal_(0, 1)  # with only positive weights, a tied head would repeat each token
        elif "norm" in name or "scal" in name:
            tensor += torch.empty_like(tensor).uniform_(-0.3, 0.3)
        else:
            tensor.normal_(0, 0.1)
        tensor.copy_(tensor.bfloat16())


def save_target(config, folder, nvfp4_modules):
    """Save the model quantized as its config says, and return transformers' float32 model."""
    keys = config | {"dtype": "float32"}
    quantization = keys.pop("quantization_config", {})
    keys.pop("use_mtp", None)  # transformers would look for layers that it does not have
    auto_class = AutoModelForImageTextToText if "text_config" in keys else AutoModelForCausalLM
    model = auto_class.from_config(AutoConfig.for_model(**keys), dtype=torch.float32).eval()
    model.requires_grad_(False)
    randomize(model)

    algorithms = {}
    if nvfp4_modules:
        algorithms = {nvfp4_modules: "NVFP4"}
        config.setdefault("quantization_config", releases.NVFP4_CONFIG)
    elif quantization.get("quant_method") == "fp8":
        algorithms = {r"layers.*_proj$": "FP8_BLOCK"}
    tensors = model.state_dict()
    if algorithms or config["model_type"] == "minimax_m2":  # its experts are always single
        tensors, _ = releases.quantize(tensors, algorithms)
    if algorithms and config["model_type"] == "muse_spark":
        tensors = releases.with_stacked_experts(tensors)
    if config["model_type"] == "minimax_m2":
        tensors = {published_minimax_name(name): tensor for name, tensor in tensors.items()}

    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: to_stored_dtype(name, tensor) for name, tensor in tensors.items()},
        folder / "model.safetensors",
    )
    config["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config))
    checkpoints.save_tokenizer(folder)
    if quantization.get("quant_method") == "mxfp4":
        model_variants.replace_experts_with_mxfp4(model, folder)
    return model


def published_minimax_name(name):
    for ours, published in MINIMAX_NAMES.items():
        name = name.replace(ours, published)
    return name


def to_stored_dtype(name, tensor):
    return tensor if tensor.itemsize == 1 or "weight_scale" in name else tensor.bfloat16()


def save_dflash2(config_path, folder, vocab_size):
    """Save a random DFlash 2 with one layer of a published config."""
    config = json.loads(config_path.read_text()) | SPECIAL_IDS
    config.update(
        num_hidden_layers=1,
        layer_types=config["layer_types"][:1],
        num_target_layers=NUM_LAYERS,
        vocab_size=vocab_size,
    )
    config["dflash_config"].update(
        mask_token_id=checkpoints.MASK, target_layer_ids=list(range(NUM_LAYERS))
    )
    drafter = DFlash2DraftModel(Qwen3Config(**config))
    randomize(drafter)
    drafter.bfloat16().save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nvfp4", metavar="PATTERN", help="the modules to store in NVFP4")
    parser.add_argument("--unquantized", action="store_true", help="whatever the config says")
    parser.add_argument("--dflash2", metavar="CONFIG", type=Path, help="draft with this shape")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = read_config(arguments.config)
    cut(config)
    if arguments.unquantized:
        config.pop("quantization_config", None)
    oracle = save_target(config, arguments.folder, arguments.nvfp4)
    answer = oracles.greedy(oracle, PROMPT, NUM_NEW_TOKENS)
    logits = oracles.logits(oracle, PROMPT + answer[:-1])[-NUM_NEW_TOKENS:]
    expected = logits.log_softmax(dim=1)[range(NUM_NEW_TOKENS), answer]
    del oracle

    settings = {
        "model": str(arguments.folder),
        "dtype": "float32",
        "kv_cache.max_tokens": 256,
        "speculative.model": "ngram",
        "speculative.adaptive": False,
    }
    if arguments.dflash2:
        save_dflash2(arguments.dflash2, arguments.folder / "drafter", vocab_size=logits.shape[1])
        settings["speculative.model"] = str(arguments.folder / "drafter")
    with Server(settings, prints_log=False) as server:
        reply = server.generate(PROMPT, NUM_NEW_TOKENS, logprobs=0, ignore_eos=True)
        server.assert_clean()
        assert "nothing reads" not in server.log, server.log

    actual = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])
    meta_info = reply["meta_info"]
    print(f"the route was {meta_info['route']}, and moved {meta_info['transfer']}")
    print(f"the same tokens as transformers: {ids(reply) == answer}, in steps of {trace(reply)}")
    print(f"the largest difference in a logprob: {(actual - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
