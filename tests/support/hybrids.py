"""Makes tiny Qwen3.5 and Qwen3-Next checkpoints, in each of the layouts that are published."""

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import checkpoints
from tests.support.checkpoints import DELTA_NET

HYBRID_MOE = DELTA_NET | checkpoints.EXPERTS
HYBRID_MOE |= {"num_experts": 8, "shared_expert_intermediate_size": 40}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
# Each is a `model_type`, and the config keys of its language model.
VARIANTS = {
    "dense": ("qwen3_5_text", DELTA_NET),
    "moe": ("qwen3_5_moe_text", HYBRID_MOE),
    "next": ("qwen3_next", HYBRID_MOE),
    "wrapped-dense": ("qwen3_5", DELTA_NET),
    "wrapped-moe-stacked": ("qwen3_5_moe", HYBRID_MOE),
}


def save(folder, variant, **overrides):
    """Save a random model, and return transformers' module."""
    model_type, keys = VARIANTS[variant]
    if not variant.startswith("wrapped"):
        return checkpoints.save_target(folder, model_type, **keys | overrides)

    torch.manual_seed(0)
    text_config = checkpoints.SHAPE | {"eos_token_id": checkpoints.EOS} | keys | overrides
    config = AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=dict(VISION),
        tie_word_embeddings=text_config.get("tie_word_embeddings", False),
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    checkpoints.randomize(model)
    model.save_pretrained(folder)
    checkpoints.save_tokenizer(folder)
    if variant.endswith("stacked"):  # transformers holds experts stacked, but may save them singly
        save_file(model.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
    return model
