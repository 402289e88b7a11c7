"""Every family computes transformers' logits, or refuses a checkpoint by name."""

import copy

import pytest
from transformers import AutoModelForCausalLM

from splitflash.errors import SetupError
from splitflash.models.families import FAMILIES
from tests.support import model_variants, oracles
from tests.support.checkpoints import DELTA_NET, GLM, QWEN3_MOE, edited_copy, save_target
from tests.support.hybrids import HYBRID_MOE
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of

SLIDING = {"use_sliding_window": True, "sliding_window": 20}
SECOND_SLIDES = ["full_attention", "sliding_attention", "full_attention"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160}
# Each is a `model_type`, and what is passed to `save_target`.
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral-sliding": ("mistral", {"sliding_window": 20}),
    "mistral-layer-types": ("mistral", {"sliding_window": 20, "layer_types": SECOND_SLIDES}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3-sliding": ("smollm3", SLIDING | {"no_rope_layer_interval": 2}),
    "smollm3-window-off": ("smollm3", {"sliding_window": 20, "no_rope_layer_interval": 2}),
    "smollm3-listed": (
        "smollm3",
        SLIDING | {"no_rope_layers": [0, 1, 1], "layer_types": SECOND_SLIDES},
    ),
    "smollm3-yarn": ("smollm3", {"no_rope_layer_interval": 2, "rope_parameters": YARN_ROPE}),
    "qwen2": ("qwen2", {}),
    "qwen2-sliding": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-yarn": ("qwen3", {"head_dim": 24, "rope_parameters": YARN_ROPE}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE),
    "qwen3-moe-sliding": (
        "qwen3_moe",
        QWEN3_MOE | SLIDING | {"norm_topk_prob": False, "decoder_sparse_step": 3},
    ),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-yarn-biases": (
        "qwen3_5_text",
        DELTA_NET | {"rope_parameters": YARN_ROPE, "attention_bias": True, "head_dim": 32},
    ),
    "qwen3.5-other-layers": (
        "qwen3_5_text",
        DELTA_NET
        | {"full_attention_interval": 2, "linear_conv_kernel_dim": 3, "linear_num_value_heads": 2},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_MOE),
    "qwen3-next": ("qwen3_next", HYBRID_MOE),
    "qwen3-next-some-dense": (
        "qwen3_next",
        HYBRID_MOE | {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "glm": ("glm4_moe", GLM),
    "glm-grouped": ("glm4_moe", GLM | {"use_qk_norm": True, "n_group": 4, "topk_group": 2}),
}


def serve(folder, **settings):
    return Rig({"model": str(folder), "prefill.replicas": 0, "kv_cache.max_tokens": 512} | settings)


def test_every_family_is_compared_with_transformers():
    tested = {model_type for model_type, _ in VARIANTS.values()}
    # test_model_variants.py compares these.
    tested |= {
        model_variants.make_config(variant).get_text_config().model_type
        for variant in model_variants.VARIANTS
    }
    assert tested == {family.model_type for family in FAMILIES}


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant, backend):
    model_type, overrides = VARIANTS[variant]
    save_target(tmp_path, model_type, **copy.deepcopy(overrides))  # transformers edits RoPE's keys
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path)
    prompt = random_prompt(90)
    rig = serve(tmp_path, **{"kernels.backend": backend, "scheduler.prefill_chunk": 37})
    oracles.assert_logits_close(logits_of(rig, prompt), oracles.logits(oracle, prompt))


@pytest.mark.parametrize(("dtype", "margin"), [("bfloat16", 0.25), ("float16", 0.04)])
def test_half_precision_stays_near_float32(tiny, dtype, margin):
    prompt = random_prompt(60)
    error = logits_of(serve(tiny.model, dtype=dtype), prompt) - oracles.logits(tiny.target, prompt)
    assert error.abs().max() < margin


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("llama", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("llama", {"intermediate_size": 100}, "gate_proj.weight has the shape"),
        ("llama", {"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ("llama", {"hidden_size": "wide"}, "config.json is not valid"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 3}, "layer_types to 'chunked_attention'"),
        ("qwen2-sliding", {"sliding_window": 0}, "sliding_window to 0"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("smollm3-sliding", {"use_sliding_window": False}, "use_sliding_window to False"),
        ("smollm3-sliding", {"sliding_window": None}, "sliding_window to None"),
        ("qwen3-moe", {"num_experts_per_tok": 9}, "num_experts_per_tok to 9"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate to False"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type to 'sigmoid'"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "linear_num_value_heads to 3"),
        ("qwen3.5", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim to 1"),
        ("qwen3.5", {"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ("qwen3.5", {"layer_types": ["sliding_attention", "full_attention"] * 2}, "sliding"),
        ("qwen3.5", {"architectures": ["Qwen3_5ForConditionalGeneration"]}, "no text_config"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob to False"),
        ("qwen3.5-moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3-next", {"num_experts_per_tok": 9}, "num_experts_per_tok to 9"),
        ("qwen3-next", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size"),
        ("glm", {"n_group": 3}, "n_group to 3"),
        ("glm", {"n_group": 8}, "n_group to 8"),
        ("glm-grouped", {"topk_group": 5}, "topk_group to 5"),
        ("glm-grouped", {"topk_group": 1}, "num_experts_per_tok to 3"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_by_name(tmp_path, variant, changes, named):
    model_type, overrides = VARIANTS[variant]
    save_target(tmp_path / "valid", model_type, **overrides)
    with pytest.raises(SetupError, match=named):
        serve(edited_copy(tmp_path / "valid", tmp_path / "edited", **changes))


def test_missing_and_damaged_weights_are_named(tmp_path):
    save_target(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(SetupError, match=f"cannot read .*{shard.name}"):
        serve(tmp_path)
    shard.unlink()
    with pytest.raises(SetupError, match=f"lacks {shard.name}"):
        serve(tmp_path)
