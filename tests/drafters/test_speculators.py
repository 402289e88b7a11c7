"""Drafters give the logits that the `speculators` package recorded in tests/data/speculators."""

import pytest
from safetensors.torch import load_file, save_file

from splitflash.errors import SetupError
from tests.support.checkpoints import add_tensors, edited_copy
from tests.support.recorded import (
    DATA,
    EXPECTED,
    assert_confidence,
    assert_recorded_logits,
    describe,
    first_proposal,
    save_in_authors_format,
)

CASES = sorted(key.removesuffix(".logits") for key in EXPECTED if key.endswith(".logits"))
LAYER = {"model_type": "llama", "hidden_size": 16, "vocab_size": 48, "num_attention_heads": 2}


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("case", CASES)
def test_draft_logits_match(case, backend):
    parts = first_proposal(DATA / case, **{"kernels.backend": backend})
    # That package keeps a window where it is for a whole step. Ours moves with each draft position.
    assert_recorded_logits(parts, case, num_positions=1 if case == "eagle3-window" else None)
    if case.startswith("dspark"):
        assert_confidence(parts, EXPECTED[f"{case}.confidence"])


@pytest.mark.parametrize("architecture", ["LlamaForCausalLMEagle3", "LlamaForCausalLM"])
def test_eagle3_in_its_authors_format_drafts_the_same(tmp_path, architecture):
    keys = {"architectures": [architecture], "draft_vocab_size": 20}
    save_in_authors_format("eagle3", tmp_path, layer_prefix="midlayer", **keys)
    parts = first_proposal(tmp_path, **{"speculative.num_speculative_tokens": 3})
    assert_recorded_logits(parts, "eagle3")


@pytest.mark.parametrize(
    ("keys", "aux_layer_ids", "window"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, (0, 1, 2), None),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}, (1, 2, 3), None),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 6]}}, (1, 3, 5), None),
        # Every trainer of EAGLE-3 takes the last layer's output from before the final norm.
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}, (0, 2, 5), None),
        ({"target_layer_ids": [0, 2, 5]}, (0, 2, 5), None),
        ({"aux_hidden_state_layer_ids": [1, 2, 3]}, (0, 1, 2), None),
        ({"use_sliding_window": True, "sliding_window": 5}, (1, 2, 2), 5),
    ],
)
def test_eagle3s_layer_ids_and_window_are_read_as_meant(tmp_path, keys, aux_layer_ids, window):
    save_in_authors_format("eagle3", tmp_path, architectures=["Eagle3Speculator"], **keys)
    spec = describe(tmp_path)
    assert spec.aux_layer_ids == aux_layer_ids
    assert spec.architecture.window == window


def test_dspark_in_its_authors_format_drafts_the_same(tmp_path):
    keys = {
        "architectures": ["Qwen3DSparkModel"],
        "block_size": 3,
        "mask_token_id": 3,
        "markov_rank": 8,
        "target_layer_ids": [1, 2, 3],
    }
    save_in_authors_format("dspark", tmp_path, **keys)
    # In this format, a drafter has no confidence head unless its config says so.
    tensors = load_file(DATA / "dspark" / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "confidence_head" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    assert_recorded_logits(first_proposal(tmp_path), "dspark")


def test_a_vocabulary_map_that_leaves_the_vocabulary_is_refused(tmp_path):
    drafter = edited_copy(DATA / "eagle3", tmp_path)
    offsets = load_file(DATA / "eagle3" / "model.safetensors")["d2t"]
    add_tensors(tmp_path, {"d2t": offsets + LAYER["vocab_size"]})
    with pytest.raises(SetupError, match="d2t"):
        first_proposal(drafter)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("dflash", {"speculators_model_type": "xpress"}, "speculators_model_type to 'xpress'"),
        ("dflash", {"transformer_layer_config": None}, "lacks transformer_layer_config"),
        ("dflash", {"transformer_layer_config": LAYER | {"hc_mult": 4}}, "hc_mult"),
        ("dflash", {"transformer_layer_config": LAYER | {"model_type": "gemma3"}}, "model_type"),
        ("dflash", {"aux_hidden_state_layer_ids": None}, "lacks aux_hidden_state_layer_ids"),
        ("dflash", {"aux_hidden_state_layer_ids": [0, 3, 7]}, "another model.*aux_hidden_state"),
        ("dflash", {"mask_token_id": None}, "lacks mask_token_id"),
        ("dflash", {"draft_vocab_size": 49}, "draft_vocab_size"),
        ("dflash2", {"conv_group_size": 5}, "conv_group_size"),
        ("dflash2", {"selector_top_k": 49}, "selector_top_k"),
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type"),
        ("dspark", {"markov_rank": 4}, "markov_w1.weight has the shape"),
        ("eagle3", {"transformer_layer_config": LAYER | {"num_hidden_layers": 2}}, "num_hidden_l"),
        ("eagle3", {"target_hidden_size": 32}, "another model.*target_hidden_size"),
        ("eagle3", {"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, case, changes, named):
    with pytest.raises(SetupError, match=named):
        first_proposal(edited_copy(DATA / case, tmp_path, **changes))
