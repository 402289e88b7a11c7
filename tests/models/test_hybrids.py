"""Qwen3.5 and Qwen3-Next are served from their checkpoints, in every published layout."""

import json

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from tests.support import hybrids, oracles
from tests.support.checkpoints import DELTA_NET, SHAPE
from tests.support.logprobs import NUM_DRAFT_TOKENS, check_against_transformers, lookup_settings
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of

PROMPTS = [random_prompt(12), random_prompt(45)]


def assert_logits_match(folder, oracle):
    rig = Rig({"model": str(folder), "prefill.replicas": 0, "kv_cache.max_tokens": 256})
    oracles.assert_logits_close(logits_of(rig, PROMPTS[1]), oracles.logits(oracle, PROMPTS[1]))


def describe_wrapped(folder, inner, outer):
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": SHAPE | DELTA_NET | inner,
    }
    (folder / "config.json").write_text(json.dumps(config | outer))
    return describe_model(Checkpoint.find(str(folder)))


@pytest.mark.parametrize("variant", hybrids.VARIANTS)
def test_logprobs_match_transformers_at_every_accepted_count(tmp_path, variant):
    oracle = hybrids.save(tmp_path, variant)
    tensor_names = load_file(tmp_path / "model.safetensors")
    is_stacked = any(name.endswith("experts.gate_up_proj") for name in tensor_names)
    assert is_stacked == variant.endswith("stacked")
    rig = Rig(lookup_settings(tmp_path))
    accepted_counts = check_against_transformers(rig, oracle, PROMPTS)
    assert accepted_counts == set(range(1, NUM_DRAFT_TOKENS + 2))


def test_a_wrapped_model_may_tie_its_embeddings(tmp_path):
    oracle = hybrids.save(tmp_path, "wrapped-dense", tie_word_embeddings=True)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert_logits_match(tmp_path, oracle)


def test_a_language_model_that_was_saved_out_of_its_wrapper_is_served(tmp_path):
    """A fine-tune on text is saved so: with a flat config, but the wrapper's tensor names."""
    oracle = hybrids.save(tmp_path / "wrapped", "wrapped-dense")
    AutoModelForCausalLM.from_pretrained(tmp_path / "wrapped").save_pretrained(tmp_path)
    assert "text_config" not in json.loads((tmp_path / "config.json").read_text())
    assert "model.language_model.norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_logits_match(tmp_path, oracle)


def test_a_wrappers_own_keys_overrule_those_of_its_text_config(tmp_path):
    def described(outer):
        inner = {"dtype": "bfloat16", "eos_token_id": 7, "tie_word_embeddings": True}
        model = describe_wrapped(tmp_path, inner, outer)
        return model.dtype, model.eos_token_ids, model.tie_word_embeddings

    assert described({"dtype": None}) == ("bfloat16", {7}, True)
    outer = {"dtype": "float16", "eos_token_id": [8, 9], "tie_word_embeddings": False}
    assert described(outer) == ("float16", {8, 9}, False)


@pytest.mark.parametrize(
    ("inner", "named"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_a_nested_key_is_refused_by_name(tmp_path, inner, named):
    with pytest.raises(SetupError, match=named):
        describe_wrapped(tmp_path, inner, outer={})


@pytest.mark.parametrize("variant", ["next", "wrapped-dense"])
def test_a_hybrid_is_refused_as_a_small_draft_model(tiny, tmp_path, variant):
    name = type(hybrids.save(tmp_path, variant)).__name__
    with pytest.raises(SetupError, match=f"{name}, which cannot draft .* linear_attention"):
        Rig(tiny.settings | {"speculative.model": str(tmp_path)})
