"""The layers that the GPU check writes out are those that the real families make."""

from dataclasses import fields, is_dataclass

import pytest
from transformers import AutoConfig

from splitflash.bench.gpu.sizes import TARGET_SHAPES
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.models.families import FAMILIES, find_family
from tests.support.checkpoints import EXPERTS, GLM, SHAPE
from tests.support.hybrids import HYBRID_MOE
from tests.support.model_variants import make_config

TINY_VARIANTS = {
    "Muse Glimmer": "muse-glimmer",
    "Muse Spark": "muse-spark",
    "Gemma-4-31B": "gemma4",
    "Gemma-4-26B-A4B": "gemma4-experts",
    "gpt-oss-120b": "gpt-oss",
    "MiniMax-M2.7": "minimax-m2",
}
# Each of these is a `model_type`, and the config keys that give it the published model's parts.
TINY_CONFIGS = {
    "Llama-3.1-8B": ("llama", {}),
    "Mistral-7B": ("mistral", {"sliding_window": 24}),
    "SmolLM3-3B": ("smollm3", {}),
    "Qwen2.5-7B": ("qwen2", {}),
    "Qwen3-30B-A3B": ("qwen3_moe", EXPERTS | {"num_experts": 8, "norm_topk_prob": True}),
    "Qwen3-Next-80B-A3B": ("qwen3_next", HYBRID_MOE),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", HYBRID_MOE),
    "GLM-4.5": ("glm4_moe", GLM | {"use_qk_norm": True}),
}


def tiny_config(name):
    if name in TINY_VARIANTS:
        return make_config(TINY_VARIANTS[name])
    model_type, keys = TINY_CONFIGS[name]
    return AutoConfig.for_model(model_type, **SHAPE | {"num_hidden_layers": 4} | keys)


def without_numbers(spec):
    """Keep a spec's names, flags and activation, and which of its parts and options are set."""
    if is_dataclass(spec):
        return {field.name: without_numbers(getattr(spec, field.name)) for field in fields(spec)}
    return "numbers" if type(spec) in (int, float, tuple) else spec


@pytest.mark.parametrize("name", TARGET_SHAPES)
def test_a_checked_model_has_the_parts_of_its_family(name, tmp_path):
    tiny_config(name).save_pretrained(tmp_path)
    real = describe_model(Checkpoint.find(str(tmp_path))).architecture
    checked = TARGET_SHAPES[name].architecture

    assert without_numbers(checked) == without_numbers(real)
    for layer_id in (0, -1):  # in a family that has windows, only the first of these slides
        assert without_numbers(checked.layers[layer_id]) == without_numbers(real.layers[layer_id])


def test_every_family_of_targets_is_checked():
    checked = {find_family(tiny_config(name).model_type) for name in TARGET_SHAPES}
    # `steps` has the first two. The third has the layers of Gemma 4.
    elsewhere = map(find_family, ("qwen3", "qwen3_5_text", "gemma4_unified"))
    assert {*checked, *elsewhere} == set(FAMILIES)
