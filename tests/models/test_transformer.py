import pytest
import torch

from splitflash.errors import SetupError
from tests.support.checkpoints import GLM, QWEN3_MOE, edited_copy, save_target
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "qwen2": ("qwen2", {}),
    "qwen2-sliding": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE),
    "qwen3-moe-sliding": (
        "qwen3_moe",
        QWEN3_MOE
        | {"norm_topk_prob": False, "decoder_sparse_step": 3}
        | {"use_sliding_window": True, "sliding_window": 20},
    ),
    "glm": ("glm4_moe", GLM),
    "glm-grouped": ("glm4_moe", GLM | {"use_qk_norm": True, "n_group": 4, "topk_group": 2}),
    "qwen3-yarn": (
        "qwen3",
        {
            "head_dim": 24,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 160,
            },
        },
    ),
}


def serve(folder, **settings):
    return Rig({"model": str(folder), "prefill.replicas": 0, "kv_cache.max_tokens": 512} | settings)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant, backend):
    family, overrides = VARIANTS[variant]
    oracle, prompt = save_target(tmp_path, family, **overrides), random_prompt(90)
    rig = serve(tmp_path, **{"kernels.backend": backend, "scheduler.prefill_chunk": 37})
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(logits_of(rig, prompt), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "margin"), [("bfloat16", 0.25), ("float16", 0.04)])
def test_half_precision_stays_near_float32(tiny, dtype, margin):
    prompt = random_prompt(60)
    with torch.no_grad():
        expected = tiny.target(torch.tensor([prompt])).logits[0]
    assert (logits_of(serve(tiny.model, dtype=dtype), prompt) - expected).abs().max() < margin


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"intermediate_size": 100}, "gate_proj.weight has the shape"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_by_name(tiny, tmp_path, changes, named):
    with pytest.raises(SetupError, match=named):
        serve(edited_copy(tiny.model, tmp_path, **changes))


def test_missing_and_damaged_weights_are_named(tmp_path):
    save_target(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(SetupError, match=f"cannot read .*{shard.name}"):
        serve(tmp_path)
    shard.unlink()
    with pytest.raises(SetupError, match=f"lacks {shard.name}"):
        serve(tmp_path)
