"""Makes tiny checkpoints of Muse, Gemma 4, gpt-oss and MiniMax-M2, which transformers saves.

Every norm, sink, gate and scalar is random, since its initial value would hide a mistake.
"""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import checkpoints
from tests.support.releases import set_quantization_config

WINDOW = 24
# Each model has three layers, as the `tiny` Llama has, so that the same drafters load for it.
_COMMON = checkpoints.SHAPE | {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": checkpoints.EOS,
    "pad_token_id": 0,
}
_SLIDING = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
_GEMMA = _SLIDING | {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 6.0,
}
_GEMMA_DENSE = _GEMMA | {"hidden_size_per_layer_input": 0}
_GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
_MUSE = _SLIDING | {"output_multiplier": 0.8, "final_logit_softcapping": 7.0, "post_norm_eps": 0.01}
_MUSE_EXPERTS = _EXPERTS | {
    "moe_hidden_size": 80,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160}
_GPT_OSS = _SLIDING | _EXPERTS | {"rope_parameters": _YARN | {"truncate": False}}

_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_MUSE_TOWERS = {"vision_config": _TOWER, "out_hidden_size": 64, "projector_hidden_size": 16}
# These are the keys of a wrapper, besides its `text_config`.
WRAPPER_KEYS = {
    "muse_glimmer": _MUSE_TOWERS,
    "muse_spark": _MUSE_TOWERS | {"audio_config": {"hidden_sizes": [8] * 4, "out_hidden_size": 64}},
    "gemma4": {
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}
    },
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
        "audio_config": {"audio_embed_dim": 16},
    },
}

# Each is a `model_type`, and the config keys of its language model.
VARIANTS = {
    "muse-glimmer": ("muse_glimmer", _MUSE),
    "muse-spark": ("muse_spark", _MUSE | _MUSE_EXPERTS),
    "gemma4": ("gemma4_text", _GEMMA_DENSE),
    "gemma4-experts": ("gemma4", _GEMMA_DENSE | _GEMMA_EXPERTS),
    "gemma4-unified": ("gemma4_unified", _GEMMA),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
    "gpt-oss-mxfp4": ("gpt_oss", _GPT_OSS),
    "minimax-m2": ("minimax_m2", _EXPERTS | {"rotary_dim": 8, "intermediate_size": 32}),
}


def make_config(variant, **overrides):
    model_type, keys = VARIANTS[variant]
    keys = copy.deepcopy(_COMMON | keys | overrides)
    if model_type not in WRAPPER_KEYS:
        return AutoConfig.for_model(model_type, **keys)
    wrapper_keys = copy.deepcopy(WRAPPER_KEYS[model_type])
    return AutoConfig.for_model(model_type, text_config=keys, **wrapper_keys)


def save(folder, variant, *, shard_size="1GB", **overrides):
    """Save a random model, and return transformers' module."""
    torch.manual_seed(0)
    config = make_config(variant, **overrides)
    is_wrapped = config.model_type in WRAPPER_KEYS
    auto_class = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    model = auto_class.from_config(config).eval().requires_grad_(False)
    _randomize(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    checkpoints.save_tokenizer(folder)
    if variant.endswith("mxfp4"):
        replace_experts_with_mxfp4(model, folder)
    return model


def _randomize(model):
    checkpoints.randomize(model)
    is_tied = model.config.get_text_config().tie_word_embeddings
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("sinks"):
            tensor.normal_(2, 2)
        elif name.endswith("residual_gate.gate"):
            tensor.normal_(0, 1)  # a few channels reach the lowest weight that the stream may have
        elif name.endswith("router.proj.weight"):
            tensor.normal_(0, 1)  # its input is divided by the square root of the width
        elif name.endswith("gate_up_proj_bias"):
            tensor.normal_(0, 4)  # some values are clamped
        elif name.endswith("embed_tokens.weight") and is_tied:
            tensor.normal_(0, 0.3)
        elif name.endswith("model.norm.weight") and is_tied:
            tensor.normal_(0, 1)  # with only positive weights, each token would predict itself
        elif name.endswith("experts.down_proj") and model.config.model_type == "gpt_oss":
            tensor.normal_(0, 0.01)  # its inputs are large


def replace_experts_with_mxfp4(model, folder):
    """Store random MXFP4 experts, and give the model what transformers unpacks from them."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name, parameter in model.named_parameters():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            continue
        num_experts, num_inputs, num_outputs = parameter.shape
        groups = (num_experts, num_outputs, num_inputs // 32)
        lowest_scale = 118 if name.endswith("gate_up_proj") else 114
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        scales = torch.randint(lowest_scale, lowest_scale + 5, groups, dtype=torch.uint8)
        parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        del tensors[name]
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    set_quantization_config(folder, {"quant_method": "mxfp4"})
