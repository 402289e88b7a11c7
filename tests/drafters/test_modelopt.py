"""What NVIDIA's ModelOpt exports drafts as ModelOpt's own models do."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from splitflash.errors import SetupError
from tests.support.recorded import (
    DATA,
    EXPECTED,
    assert_confidence,
    assert_draft_logits,
    describe,
    first_proposal,
)

NUM_DRAFTS = 3
LAYER = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 16}
DSPARK = {"projector_type": "dspark", "markov_rank": 8, "use_confidence_head": True}
DFLASH2 = {
    "projector_type": "dflash2",
    "conv_kernel_size": 2,
    "conv_group_size": 4,
    "selector_rank": 8,
    "selector_top_k": 5,
}


@torch.no_grad()
def export(folder, mode, settings):
    """Give the target a random drafter, export that, and return ModelOpt's model of both."""
    import modelopt.torch.speculative as mtsp

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(DATA / "target")
    mtsp.convert(model, [(mode, settings)])
    for name, parameter in getattr(model, f"{mode}_module").named_parameters():
        if "norm" in name:
            parameter.uniform_(0.7, 1.3)
        else:
            parameter.normal_(0, 0.3)
    model.eval().get_exporter().export(folder)
    return model


def export_block_drafter(folder, architecture=None, block_size=NUM_DRAFTS + 1, **settings):
    layers = LAYER | {"num_hidden_layers": 2, "target_layer_ids": [1, 5]}
    settings |= {
        "dflash_block_size": block_size,
        "dflash_mask_token_id": 3,
        "dflash_use_torch_compile": False,
        "dflash_architecture_config": layers | (architecture or {}),
    }
    return export(folder, "dflash", settings)


def record_outputs(module):
    outputs = []
    module.register_forward_hook(lambda _, inputs, output: outputs.append(output[0]))
    return outputs


@torch.no_grad()
def draft(model):
    """Return ModelOpt's anchor and then its greedy drafts."""
    anchor, drafts = model.pseudo_speculative_generate(EXPECTED["prompt"][None], steps=NUM_DRAFTS)
    return torch.cat([anchor[0], drafts[0]])


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("attention", ["bidirectional", "causal"])
def test_dflash(tmp_path, attention, window):
    model = export_block_drafter(
        tmp_path, dflash_draft_attention=attention, dflash_swa_window_size=window
    )
    logits = record_outputs(model.lm_head)
    tokens = draft(model)
    assert_draft_logits(first_proposal(tmp_path, tokens[1:]), logits[-1][-NUM_DRAFTS:])


@pytest.mark.parametrize("markov_type", ["vanilla", "gated", "rnn"])
def test_dspark(tmp_path, markov_type):
    architecture = DSPARK | {"markov_head_type": markov_type}
    model = export_block_drafter(tmp_path, architecture, block_size=NUM_DRAFTS)
    module = model.dflash_module
    draft_states = record_outputs(module)
    logits = record_outputs(model.lm_head)
    biases = record_outputs(module.markov_w2)
    tokens = draft(model)

    parts = first_proposal(tmp_path, tokens[1:])
    assert_draft_logits(parts, logits[-1] + torch.stack(biases))
    log_odds = module.compute_confidence_logits(tokens[:-1], draft_states[-1])
    assert_confidence(parts, log_odds.sigmoid())


@pytest.mark.parametrize("attention", ["bidirectional", "causal"])
def test_dflash2(tmp_path, attention):
    model = export_block_drafter(tmp_path, DFLASH2, dflash_draft_attention=attention)
    draft_states = record_outputs(model.dflash_module)
    logits = record_outputs(model.lm_head)
    tokens = draft(model)

    # ModelOpt's own loop leaves out the selector, which only its training applies.
    top_logits, top_ids = logits[-1].topk(DFLASH2["selector_top_k"])
    selector = model.dflash_module.candidate_selector
    scores = selector.score_candidates(top_ids, top_logits, draft_states[-1][1:], tokens[:-1])
    expected = torch.full_like(logits[-1], -torch.inf).scatter(1, top_ids, scores.detach())
    assert_draft_logits(first_proposal(tmp_path, tokens[1:]), expected)


@pytest.mark.parametrize("aux_layer_ids", [[1, 2, 3], [0, 2, 5]])
def test_eagle3(tmp_path, aux_layer_ids):
    architecture = LAYER | {
        "use_aux_hidden_state": True,
        "use_last_layernorm": True,
        "eagle_aux_hidden_state_layer_ids": aux_layer_ids,
    }
    settings = {
        "eagle_architecture_config": architecture,
        "eagle_use_torch_compile": False,
        "eagle_export_rope_scaling": {},
    }
    model = export(tmp_path, "eagle", settings)
    logits = record_outputs(model.lm_head)
    tokens = draft(model)
    expected = torch.stack([step[-1] for step in logits[-NUM_DRAFTS:]])
    assert_draft_logits(first_proposal(tmp_path, tokens[1:]), expected)


def test_domino_is_refused_by_key(tmp_path):
    domino = {"projector_type": "domino", "emb_dim": 8, "gru_hidden_dim": 8}
    export_block_drafter(tmp_path, domino)
    with pytest.raises(SetupError, match="projector_type to 'domino'"):
        describe(tmp_path)


def test_attention_sinks_are_refused_by_key(tmp_path):
    export_block_drafter(tmp_path, dflash_attention_sink=True)
    with pytest.raises(SetupError, match="attention_sink_bias"):
        describe(tmp_path)
