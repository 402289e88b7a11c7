"""DFlash and DFlash 2 draft as their authors' `dflash` package does."""

import pytest
import torch

from splitflash.errors import SetupError
from tests.support import oracles
from tests.support.checkpoints import BLOCK, MASK, SELECTOR, edited_copy, make_drafter
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

WINDOW = {"use_sliding_window": True, "sliding_window": 12}
ALL_SLIDING = WINDOW | {"layer_types": ["sliding_attention"] * 2}
LOGIT_SCALES = {"output_multiplier": 0.2, "final_logit_softcapping": 20.0}
VARIANTS = {
    "plain": {},
    "biases-and-rope": {"attention_bias": True, "rope_parameters": {"rope_theta": 500.0}},
    "scales": {
        "dflash": {
            "input_embedding_scale": 0.5,
            "output_multiplier": 2.0,
            "final_logit_softcapping": 3.0,
            "block_size": 6,
        }
    },
    "causal": {"is_causal": True},
    "sliding": ALL_SLIDING,
    "sliding-not-causal": ALL_SLIDING | {"is_causal": False},
    "mixed": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "dflash2": {"dflash": SELECTOR},
    "dflash2-as-published": {
        **ALL_SLIDING,
        "is_causal": False,
        "dflash": SELECTOR | LOGIT_SCALES | {"conv_kernel_size": 3},
    },
}


def assert_drafts_as(oracle, tiny, settings):
    prompt = random_prompt(45)
    expected_logits = oracles.record_draft_logits(oracle)
    expected_tokens, trace = oracles.speculate(oracle, tiny.target, prompt, 24)

    rig = Rig(tiny.settings | settings | {"scheduler.prefill_chunk": 20})
    spy = DraftSpy(rig)
    result = rig.generate(prompt, 24)
    assert result.tokens == expected_tokens
    assert len(trace) > 10
    logits = spy.of(result)
    for step in range(len(trace)):
        oracles.assert_logits_close(logits[step], expected_logits[step][0])


@pytest.mark.parametrize("layout", ["paired", "unpaired"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_draft_logits_match_the_authors_model(tiny, tmp_path, variant, layout):
    oracle = make_drafter(tiny.target, **VARIANTS[variant])
    oracle.save_pretrained(tmp_path)
    settings = {"speculative.model": str(tmp_path), "speculative.kv_layout": layout}
    assert_drafts_as(oracle, tiny, settings)


@pytest.mark.parametrize("variant", ["causal", "sliding-not-causal"])
def test_causal_in_dflash_config_means_what_is_causal_does(tiny, tmp_path, variant):
    oracle = make_drafter(tiny.target, **VARIANTS[variant])
    oracle.save_pretrained(tmp_path / "saved")
    keys = oracle.config.dflash_config | {"causal": oracle.config.is_causal}
    drafter = edited_copy(tmp_path / "saved", tmp_path / "ours", is_causal=None, dflash_config=keys)
    assert_drafts_as(oracle, tiny, {"speculative.model": drafter})


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_accepted_counts_match_the_authors_loop(tiny, backend):
    rig = Rig(tiny.settings | {"kernels.backend": backend})
    counts = set()
    for prompt_len in range(10, 34, 3):
        prompt = random_prompt(prompt_len)
        tokens, trace = oracles.speculate(tiny.drafter, tiny.target, prompt, 40)
        result = rig.generate(prompt, 40)
        assert result.tokens == tokens
        assert result.trace[: len(trace)] == trace
        counts.update(trace)
    assert counts == set(range(1, BLOCK + 1)), "the drafter is too poor, or too good, to test with"


def test_fewer_drafts_still_come_from_the_trained_block(tiny):
    def first_draft_logits(num_draft_tokens):
        rig = Rig(tiny.settings | {"speculative.num_speculative_tokens": num_draft_tokens})
        spy = DraftSpy(rig)
        result = rig.generate(random_prompt(20), 30)
        assert 2 <= max(result.trace) <= num_draft_tokens + 1
        return spy.of(result)[0]

    assert torch.equal(first_draft_logits(1), first_draft_logits(BLOCK - 1)[:1])


DFLASH = {"mask_token_id": MASK, "target_layer_ids": [0, 2]}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": 128}, "made for another model.*hidden_size"),
        ({"vocab_size": 999}, "made for another model.*vocab_size"),
        ({"num_target_layers": 30}, "made for another model.*num_target_layers"),
        ({"dflash_config": DFLASH | {"target_layer_ids": [0, 3]}}, "target_layer_ids"),
        ({"dflash_config": {"mask_token_id": MASK}}, "lacks target_layer_ids"),
        ({"dflash_config": DFLASH | {"attention_sink_bias": True}}, "attention_sink_bias"),
        ({"dflash_config": DFLASH | {"attention_value_scale": 0.6}}, "attention_value_scale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"architectures": ["MedusaModel"]}, "MedusaModel"),
        ({"architectures": ["DFlash2DraftModel"]}, "lacks conv_kernel_size"),
        ({"dflash_config": DFLASH | {"target_layer_ids": "0,2"}}, "config.json is not valid"),
        ({"block_size": 2}, "num_speculative_tokens is 2.*at most 1"),
    ],
)
def test_an_unfit_drafter_is_refused_by_name(tiny, tmp_path, changes, named):
    drafter = edited_copy(tiny.draft, tmp_path, **changes)
    with pytest.raises(SetupError, match=named):
        Rig(tiny.settings | {"speculative.model": drafter, "speculative.num_speculative_tokens": 2})


def test_the_older_config_layout_means_the_same(tiny, tmp_path):
    def architecture_of(drafter):
        rig = Rig(tiny.settings | {"speculative.model": drafter})
        return rig.deployment.engines["decode"].drafter.architecture

    older = {
        "rope_parameters": None,
        "rope_theta": 10000,
        "auto_map": {"AutoModel": "no.such.Code"},
    }
    assert architecture_of(edited_copy(tiny.draft, tmp_path, **older)) == architecture_of(
        tiny.draft
    )
