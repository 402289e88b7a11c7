"""The drafters that are made for one family of models draft as their oracles do."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel

from splitflash.errors import SetupError
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import dsparks, oracles
from tests.support.checkpoints import BLOCK, MASK, SHAPE, edited_copy, randomize
from tests.support.families import save_variant
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

PROMPT = random_prompt(45)
NUM_TOKENS = 10
NUM_COMPARED_STEPS = 4
# Each is a target, and a function that makes its drafter.
DSPARKS = {
    "gemma4": (
        "gemma4-unified",
        lambda target: dsparks.Gemma4DSpark(target, attention_k_eq_v=True),
    ),
    "gemma4-v_proj": (
        "gemma4",
        lambda target: dsparks.Gemma4DSpark(target, attention_k_eq_v=False),
    ),
    "muse-spark": ("muse-spark", dsparks.MuseSparkDSpark),
}


def save_dspark(tmp_path, name):
    """Return the target, the oracle, and the settings that serve both."""
    variant, make_oracle = DSPARKS[name]
    model = save_variant(tmp_path / "target", variant)
    oracle = make_oracle(model.target)
    folder = tmp_path / "drafter"
    oracle.save(folder)
    return model.target, oracle, model.settings | {"speculative.model": str(folder)}


def assert_drafts_as(oracle, target, rig):
    spy = DraftSpy(rig)
    result = rig.generate(PROMPT, NUM_TOKENS)
    rig.assert_clean()
    steps = spy.of(result)
    for step in range(NUM_COMPARED_STEPS):
        text = PROMPT + result.tokens[: 1 + sum(result.trace[:step])]
        drafts = steps[step].argmax(dim=1).tolist()
        oracles.assert_logits_close(steps[step], oracle.draft_logits(target, text, drafts))


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("name", DSPARKS)
def test_a_dspark_of_its_targets_layers_drafts_as_transformers_layers_do(tmp_path, name, backend):
    target, oracle, settings = save_dspark(tmp_path, name)
    assert_drafts_as(oracle, target, Rig(settings | {"kernels.backend": backend}))


def test_ranks_split_the_interleaved_heads_of_muse_sparks_dspark(tmp_path):
    target, oracle, settings = save_dspark(tmp_path, "muse-spark")
    with Rig(settings | {"decode.tensor_parallel": 2}, transport=NixlTransport) as rig:
        assert_drafts_as(oracle, target, rig)


@pytest.mark.parametrize(
    "layer_types", [["sliding_attention"] * 2, ["sliding_attention", "full_attention"]]
)
def test_muse_glimmers_assistant_drafts_as_in_transformers(tmp_path, layer_types):
    model = save_variant(tmp_path / "target", "muse-glimmer")
    config = AutoConfig.for_model(
        "muse_glimmer_assistant",
        **{key: value for key, value in SHAPE.items() if key != "vocab_size"},
        num_hidden_layers=2,
        head_dim=16,
        layer_types=layer_types,
        sliding_window=12,
        block_size=BLOCK,
        mask_token_id=MASK,
        target_layer_ids=[0, 2],
    )
    assistant = AutoModel.from_config(config).eval()
    randomize(assistant)
    assistant.save_pretrained(tmp_path)
    recorded = oracles.assisted_draft_logits(assistant, model.target, PROMPT, NUM_TOKENS)
    text_config = model.target.config.text_config
    scaled = torch.stack(recorded[:NUM_COMPARED_STEPS]) * text_config.output_multiplier
    cap = text_config.final_logit_softcapping

    rig = Rig(model.settings | {"speculative.model": str(tmp_path), "speculative.method": "dflash"})
    spy = DraftSpy(rig)
    steps = spy.of(rig.generate(PROMPT, NUM_TOKENS))[:NUM_COMPARED_STEPS]
    rig.assert_clean()
    oracles.assert_logits_close(torch.stack(steps), cap * torch.tanh(scaled / cap))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma4", {"enable_moe_block": True}, "sets enable_moe_block"),
        ("gemma4", {"layer_types": ["sliding_attention", "full_attention"]}, "sets layer_types"),
        ("gemma4", {"hidden_size_per_layer_input": 8}, "sets hidden_size_per_layer_input"),
        ("gemma4", {"attention_sink_bias": True}, "sets attention_sink_bias"),
        ("gemma4", {"num_target_layers": 48}, "made for another model"),
        ("gemma4", {"architectures": ["Gemma4Eagle3Model"]}, "architecture Gemma4Eagle3Model"),
        ("muse-spark", {"moe": {"is_enabled": True}}, "sets moe"),
        ("muse-spark", {"gated_delta_net": {"enable": True}}, "sets gated_delta_net"),
        ("muse-spark", {"use_attn_o_gate": None}, "lacks use_attn_o_gate"),
        ("muse-spark", {"post_norm_affine": True}, "sets post_norm_affine"),
        ("muse-spark", {"draft_position_mode": "nope"}, "sets draft_position_mode"),
        ("muse-spark", {"rope_is_neox_style": True}, "sets rope_is_neox_style"),
        ("muse-spark", {"dflash_config": {"causal": False}}, "sets causal"),
        ("muse-spark", {"layer_types": ["full_attention"] * 2}, "sets layer_types"),
        ("muse-spark", {"global_attn_cfg": "[12, 0]"}, "sets global_attn_cfg"),
        ("muse-spark", {"global_attn_cfg": "all"}, "sets global_attn_cfg"),
        ("muse-spark", {"global_attn_cfg": None}, "lacks global_attn_cfg"),
        ("muse-spark", {"metap": {"use_metap": True, "metap_mode": "ntk"}}, "sets metap_mode"),
        ("muse-spark", {"target_num_hidden_layers": 62}, "made for another model"),
    ],
)
def test_other_layers_are_refused_without_the_weights(tmp_path, name, changes, named):
    *_, settings = save_dspark(tmp_path, name)
    drafter = edited_copy(tmp_path / "drafter", tmp_path / "edited", **changes)
    (tmp_path / "edited" / "model.safetensors").write_text("")
    with pytest.raises(SetupError, match=named):
        Rig(settings | {"speculative.model": drafter})


@pytest.mark.parametrize("model_type", ["gemma4_assistant", "gemma4_unified_assistant"])
def test_gemmas_mtp_drafter_is_refused_by_name(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings = save_variant(tmp_path / "target", "gemma4").settings
    with pytest.raises(SetupError, match=f"is a {model_type}, Gemma 4's MTP drafter"):
        Rig(settings | {"speculative.model": str(tmp_path)})
