"""Muse, Gemma 4, gpt-oss and MiniMax-M2 compute what transformers does, or are refused by name."""

import json

import pytest
import torch

from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from tests.support import model_variants, muse_spark, oracles
from tests.support.checkpoints import add_tensors, edited_copy
from tests.support.logprobs import NUM_DRAFT_TOKENS, check_against_transformers, lookup_settings
from tests.support.model_variants import VARIANTS, WINDOW
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of

# The first answer crosses the window's edge, and the second prompt is four windows long.
PROMPTS = [random_prompt(WINDOW - 10), random_prompt(4 * WINDOW + 3)]
AGGREGATED = {"prefill.replicas": 0, "kv_cache.max_tokens": 512}


def describe(folder, variant, **changes):
    """Describe a folder that has only a config, in which the language model's keys are changed."""
    config = model_variants.make_config(variant).to_dict()
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return describe_model(Checkpoint.find(str(folder)))


def assert_logits_match(folder, oracle, **settings):
    rig = Rig({"model": str(folder), "scheduler.prefill_chunk": 37} | AGGREGATED | settings)
    oracles.assert_logits_close(logits_of(rig, PROMPTS[1]), oracles.logits(oracle, PROMPTS[1]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_all_logits_match_transformers(tmp_path, variant, backend):
    oracle = model_variants.save(tmp_path, variant)
    assert_logits_match(tmp_path, oracle, **{"kernels.backend": backend})


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_over_a_hand_off_match_transformers_at_every_accepted_count(tmp_path, variant):
    oracle = model_variants.save(tmp_path, variant)
    rig = Rig(lookup_settings(tmp_path))
    accepted_counts = check_against_transformers(rig, oracle, PROMPTS)
    assert accepted_counts == set(range(1, NUM_DRAFT_TOKENS + 2))


@pytest.mark.parametrize(
    ("variant", "overrides"),
    [
        ("muse-glimmer", {"attention_bias": True, "layer_rope_theta": [10000.0, 0, 10000.0]}),
        ("muse-spark", {"mlp_layer_types": ["dense", "sparse", "dense"]}),
        ("gemma4", {"attention_k_eq_v": False, "final_logit_softcapping": None}),
        ("gemma4", {"head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": False}),
    ],
    ids=["biases and other layers without RoPE", "dense layers", "own values", "heads of 512"],
)
def test_other_config_keys_are_followed(tmp_path, variant, overrides):
    assert_logits_match(tmp_path, model_variants.save(tmp_path, variant, **overrides))


def test_gemmas_published_keys_mean_what_those_that_transformers_saves_do(tmp_path):
    oracle = model_variants.save(tmp_path / "saved", "gemma4")
    published = {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1}
    assert_logits_match(edited_copy(tmp_path / "saved", tmp_path / "edited", **published), oracle)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16_has_the_same_bits_under_any_load_chunking_and_drafter(tiny, tmp_path, variant):
    def serve(settings, prompt_batches):
        rig = Rig({"model": str(tmp_path), "dtype": "bfloat16"} | settings)
        for prompts in prompt_batches:
            rig.finish(*(rig.submit(prompt, 20, logprobs=3) for prompt in prompts))
        rig.assert_clean()
        return [
            [entry for output in result.outputs for entry in output.logprobs]
            for result in rig.results.values()
        ]

    model_variants.save(tmp_path, variant)
    prompts = [*PROMPTS, random_prompt(1), random_prompt(WINDOW + 1)]
    alone = serve(AGGREGATED, [[prompt] for prompt in prompts])
    speculating = {"speculative.model": tiny.draft, "scheduler.prefill_chunk": 7}
    # The second batch finds the first one's pages in the prefix cache.
    assert serve(speculating | {"kv_cache.max_tokens": 1024}, [prompts, prompts]) == alone * 2


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_mxfp4_experts_stay_packed(tmp_path, backend):
    model_variants.save(tmp_path, "gpt-oss-mxfp4")
    rig = Rig({"model": str(tmp_path), "kernels.backend": backend} | AGGREGATED)
    down_proj = rig.decode.engine.runner.model.layers[0].feed_forward.down_proj
    matrices = getattr(down_proj, "matrices", [down_proj])
    num_weights = 8 * down_proj.inputs * down_proj.outputs
    assert sum(matrix.data.nbytes for matrix in matrices) == num_weights // 2


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_stacked_nvfp4_experts_match_their_dequantized_weights(tmp_path, backend):
    oracle = muse_spark.save_nvfp4(tmp_path)
    assert_logits_match(tmp_path, oracle, **{"kernels.backend": backend})


def test_quantized_stacks_that_we_cannot_read_are_refused_by_their_cause(tmp_path):
    model_variants.save(tmp_path / "mxfp4", "gpt-oss-mxfp4")
    bare = edited_copy(tmp_path / "mxfp4", tmp_path / "bare", quantization_config=None)
    with pytest.raises(SetupError, match=r"is quantized, but .* no quantization_config"):
        Rig({"model": bare} | AGGREGATED)

    muse_spark.save_nvfp4(tmp_path / "nvfp4")
    stack = "model.language_model.layers.{}.mlp.experts.gate_up_proj"
    add_tensors(tmp_path / "nvfp4", {f"{stack.format(1)}_weight_scale_2": torch.ones(8, 3)})
    with pytest.raises(SetupError, match="does not have one or two scales an expert"):
        Rig({"model": str(tmp_path / "nvfp4")} | AGGREGATED)
    add_tensors(tmp_path / "nvfp4", {f"{stack.format(0)}_weight_scale": torch.ones(8)})
    with pytest.raises(SetupError, match="a stack of experts in FP8"):
        Rig({"model": str(tmp_path / "nvfp4")} | AGGREGATED)


def test_a_float32_router_is_not_rounded_to_the_models_dtype(tmp_path):
    """bfloat16 cannot tell these experts' rows apart, and the last three score highest."""
    model_variants.save(tmp_path, "muse-spark")
    router = "model.language_model.layers.0.mlp.gate"
    rows = 1 + 2**-12 * torch.arange(8.0)[:, None].expand(8, 64)
    bias = torch.zeros(8)
    add_tensors(tmp_path, {f"{router}.weight": rows, f"{router}.e_score_correction_bias": bias})
    rig = Rig({"model": str(tmp_path), "dtype": "bfloat16"} | AGGREGATED)
    moe = rig.decode.engine.runner.model.layers[0].feed_forward
    choices = moe._route(torch.full((1, 64), 1 / 64, dtype=torch.bfloat16))
    assert sorted(choices.ids[0].tolist()) == [5, 6, 7]


def test_shards_that_hold_only_towers_are_not_needed(tmp_path):
    oracle = model_variants.save(tmp_path, "muse-spark", shard_size="20KB")
    weight_map = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    text_modules = ("model.language_model.", "lm_head.")
    text_shards = {shard for name, shard in weight_map.items() if name.startswith(text_modules)}
    tower_shards = set(weight_map.values()) - text_shards
    assert tower_shards
    for shard in tower_shards:
        (tmp_path / shard).unlink()
    assert_logits_match(tmp_path, oracle)


def test_gpt_oss_runs_in_bfloat16_although_its_config_names_no_dtype(tmp_path):
    assert describe(tmp_path, "gpt-oss", dtype=None).dtype == "bfloat16"


def test_gemmas_embedding_scale_is_rounded_as_in_transformers(tmp_path):
    """The square root of 96 is 9.798, and 9.8125 in bfloat16."""
    oracle = model_variants.save(tmp_path, "gemma4", hidden_size=96).bfloat16()
    rig = Rig({"model": str(tmp_path), "dtype": "bfloat16"} | AGGREGATED)
    token_ids = torch.tensor(PROMPTS[0])
    embeddings = rig.decode.engine.runner.model.embed(token_ids)
    assert torch.equal(embeddings, oracle.get_input_embeddings()(token_ids))


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("muse-glimmer", {"layer_rope_theta": [7.0, 0, 0]}, "layer_rope_theta to 7.0"),
        ("muse-glimmer", {"qk_scale_factor": -1.0}, "qk_scale_factor to -1.0"),
        ("muse-glimmer", {"hidden_activation": "relu"}, "hidden_activation to 'relu'"),
        ("muse-glimmer", {"layer_rope_theta": [0]}, "layer_rope_theta"),
        ("muse-spark", {"num_shared_experts": 1}, "num_shared_experts to 1"),
        ("gemma4-experts", {"num_experts": None}, "num_experts to None"),
        ("muse-spark", {"num_experts_per_tok": 9}, "num_experts_per_tok to 9"),
        ("muse-spark", {"residual_gate_temperature": 0.0}, "residual_gate_temperature to 0.0"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input to 256"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers to 1"),
        ("gemma4", {"sliding_window": 0}, "sliding_window to 0"),
        ("gemma4", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4-unified", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-experts", {"top_k_experts": None}, "top_k_experts to None"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit to 10.0"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha to 1.0"),
        ("minimax-m2", {"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4'"),
        ("minimax-m2", {"attn_type_list": [1, 0, 1]}, "attn_type_list"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type to 'per_head'"),
        ("minimax-m2", {"scoring_func": "softmax"}, "scoring_func to 'softmax'"),
        ("minimax-m2", {"shared_intermediate_size": 32}, "shared_intermediate_size to 32"),
    ],
)
def test_a_key_that_we_do_not_follow_is_refused_from_the_config(tmp_path, variant, changes, named):
    with pytest.raises(SetupError, match=named):
        describe(tmp_path, variant, **changes)


@pytest.mark.parametrize(
    ("architecture", "missing"),
    [
        ("DeepseekV3ForCausalLM", "latent attention"),
        ("KimiK25ForConditionalGeneration", "latent attention"),
        ("GlmMoeDsaForCausalLM", "latent attention .* sparse attention"),
        ("MiniMaxM3SparseForConditionalGeneration", "sparse attention"),
    ],
)
def test_a_family_that_needs_other_attention_is_refused_by_name(tmp_path, architecture, missing):
    with pytest.raises(SetupError, match=f"{architecture}, which is not .* needs {missing}"):
        describe(tmp_path, "minimax-m2", architectures=[architecture])
