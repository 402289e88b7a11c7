"""Each exporter's way of writing a drafter is followed, or refused by key.

DeepSpec is not on PyPI. Its configs are tested with weights that other packages recorded.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitflash.errors import SetupError
from tests.support.checkpoints import edited_copy
from tests.support.recorded import (
    DATA,
    EXPECTED,
    assert_confidence,
    assert_draft_logits,
    assert_recorded_logits,
    describe,
    first_proposal,
    save_in_authors_format,
)

EXPORTERS = Path(__file__).parents[1] / "data" / "exporters"
CASES = sorted(path.parent.name for path in EXPORTERS.glob("*/config.json"))
NARROWER = "specforge-eagle3-narrower"
DFLASH = {"mask_token_id": 3, "target_layer_ids": [1, 3]}


def expected_of(case):
    return load_file(EXPORTERS / case / "expected.safetensors")


def edit_tensors(folder, edit):
    """Rewrite a checkpoint's weights, under the names that `edit` gives. None drops a tensor."""
    tensors = load_file(folder / "model.safetensors")
    edited = {edit(name): tensor.clone() for name, tensor in tensors.items() if edit(name)}
    save_file(edited, folder / "model.safetensors")


def save_dflash_config(folder, dflash_config, **keys):
    keys = {"architectures": ["DFlashDraftModel"], "block_size": 4} | keys
    save_in_authors_format("dflash", folder, dflash_config=DFLASH | dflash_config, **keys)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("case", CASES)
def test_draft_logits_match_the_exporters_own_model(case, backend, caplog):
    parts = first_proposal(EXPORTERS / case, **{"kernels.backend": backend})
    expected = expected_of(case)
    assert_draft_logits(parts, expected["logits"])
    if "confidence" in expected:
        assert_confidence(parts, expected["confidence"])
    assert "nothing reads" not in caplog.text


def test_deepspecs_eagle3_counts_layers_from_0_and_drafts_as_far_as_it_was_trained_to(tmp_path):
    keys = {
        "architectures": ["Qwen3Eagle3Model"],
        "target_layer_ids": [-1, 1, 3, 5],  # `speculators` recorded them as 0, 2, 4 and 6
        "ttt_length": 3,
        "fc_norm": True,
    }
    save_in_authors_format("eagle3-taps", tmp_path, **keys)
    assert describe(tmp_path).num_draft_tokens == 3
    assert_recorded_logits(first_proposal(tmp_path), "eagle3-taps")


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_deepspecs_dflash_is_a_dspark_without_heads(tmp_path, method):
    keys = {
        "architectures": ["Qwen3DSparkModel"],
        "markov_rank": 0,
        "enable_confidence_head": False,
    }
    edited_copy(EXPORTERS / "specforge-dspark", tmp_path, dflash_config=None, **keys, **DFLASH)
    edit_tensors(tmp_path, lambda name: None if "_head." in name else name)
    parts = first_proposal(tmp_path, **{"speculative.method": method})
    assert_draft_logits(parts, expected_of("specforge-dspark")["backbone_logits"])


def test_a_narrower_eagle3_may_call_itself_a_plain_llama(tmp_path):
    edited_copy(EXPORTERS / NARROWER, tmp_path, architectures=["LlamaForCausalLM"])
    assert_draft_logits(first_proposal(tmp_path), expected_of(NARROWER)["logits"])


def test_vllms_qwen3_class_has_qk_norms_whatever_its_model_type(tmp_path):
    norms = dict.fromkeys(["norm_before_residual", "norm_before_fc", "norm_output"], True)
    keys = {"architectures": ["Eagle3Qwen3ForCausalLM"], "model_type": "llama"} | norms
    save_in_authors_format("eagle3-norms", tmp_path, layer_prefix="midlayer", **keys)
    assert_recorded_logits(first_proposal(tmp_path), "eagle3-norms")


def test_early_specforge_names_of_the_dspark_heads_are_read(tmp_path):
    edited_copy(EXPORTERS / "specforge-dspark", tmp_path)
    edit_tensors(tmp_path, lambda name: f"logit_head.{name}" if "_head." in name else name)
    parts = first_proposal(tmp_path)
    assert_draft_logits(parts, expected_of("specforge-dspark")["logits"])
    assert_confidence(parts, expected_of("specforge-dspark")["confidence"])


@pytest.mark.parametrize("keys", [{"shift_label": False}, {"dspark_bonus_anchor": True}])
def test_each_name_for_an_unshifted_dspark_means_the_same(tmp_path, keys):
    edited_copy(DATA / "dspark-unshifted", tmp_path, sample_from_anchor=None, **keys)
    assert_recorded_logits(first_proposal(tmp_path), "dspark-unshifted")


def test_vllms_logit_scale_is_followed(tmp_path):
    edited_copy(DATA / "dflash", tmp_path, logit_scale=0.5)
    assert_draft_logits(first_proposal(tmp_path), EXPECTED["dflash.logits"] / 2)


@pytest.mark.parametrize("missing", ["embed_tokens.weight", "lm_head.weight"])
def test_a_narrower_eagle3_cannot_borrow_the_targets_tables(tmp_path, missing):
    edited_copy(EXPORTERS / NARROWER, tmp_path)
    edit_tensors(tmp_path, lambda name: None if name == missing else name)
    with pytest.raises(SetupError, match=f"lacks the tensor {missing}.*target_hidden_size"):
        first_proposal(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_drafter_with_only_a_pytorch_model_bin_loads(tmp_path, is_zip):
    edited_copy(EXPORTERS / NARROWER, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    # Unlike safetensors, torch keeps a tensor's strides and its wish for a gradient.
    tensors["fc.weight"] = torch.nn.Parameter(tensors["fc.weight"].T.contiguous().T)
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "model.safetensors").unlink()
    assert_draft_logits(first_proposal(tmp_path), expected_of(NARROWER)["logits"])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("projector_type", "domino"),
        ("projector_type", "lilicorr"),
        ("lilicorr_enabled", True),
        ("attention_mode", "mla"),
        ("add_swa_attention_sink_bias", True),
        ("is_neox_style", False),
        ("rope_is_neox_style", False),
        ("use_aux_hidden_state", False),
        ("causal", "false"),
        # These are other families' keys.
        ("markov_rank", 8),
        ("conv_kernel_size", 2),
        ("fc_norm", True),
    ],
)
def test_a_key_that_dflash_cannot_follow_is_refused(tmp_path, key, value):
    save_dflash_config(tmp_path, {key: value})
    with pytest.raises(SetupError, match=f"sets {key} to {value!r}"):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_last_layernorm", False),
        ("use_input_layernorm_in_first_layer", False),
        ("use_mtp_layernorm", True),
        ("parallel_draft_step", 3),
        # These are other families' keys.
        ("is_causal", False),
        ("logit_scale", 0.5),
        ("final_logit_softcapping", 30.0),
    ],
)
def test_a_key_that_eagle3_cannot_follow_is_refused(tmp_path, key, value):
    edited_copy(EXPORTERS / "specforge-eagle3-qwen3-type", tmp_path, eagle_config={key: value})
    with pytest.raises(SetupError, match=f"sets {key} to {value!r}"):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("dflash_config", "keys", "named"),
    [
        ({"projector_type": "domino"}, {"architectures": ["DominoDraftModel"]}, "projector_type"),
        ({"projector_type": "dspark"}, {"architectures": ["OtherDSparkModel"]}, "OtherDSpark"),
        ({}, {"hidden_size": 8, "target_hidden_size": 16}, "sets target_hidden_size"),
        ({"use_swa": True}, {}, "lacks sliding_window"),
        (
            {"use_swa": True, "swa_window_size": 9},
            {"layer_types": ["sliding_attention", "full_attention"]},
            "sets use_swa",
        ),
    ],
)
def test_keys_that_do_not_go_together_are_refused(tmp_path, dflash_config, keys, named):
    save_dflash_config(tmp_path, dflash_config, **keys)
    with pytest.raises(SetupError, match=named):
        describe(tmp_path)


def test_a_mask_embedding_in_a_file_of_its_own_is_refused(tmp_path):
    save_dflash_config(tmp_path, {})
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(SetupError, match=r"mask_embedding\.pt"):
        describe(tmp_path)


def test_a_key_that_nothing_reads_gets_a_warning(tmp_path, caplog):
    save_dflash_config(tmp_path, {"num_anchors": 512, "causal": False, "residual_gain": 2})
    describe(tmp_path)
    assert [text.partition("Unread: ")[2] for text in caplog.messages] == ["residual_gain"]
