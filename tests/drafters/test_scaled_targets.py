"""Drafters treat the embedding and the logits of Gemma 4 and Muse as they did in training.

A mistake there changes no answer, so these tests compare draft logits.
"""

from types import SimpleNamespace

import pytest
import torch

from splitflash.drafters.describe import describe_drafter
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from tests.support import model_variants, oracles, recorded
from tests.support.checkpoints import SELECTOR, edited_copy, make_drafter
from tests.support.families import save_variant
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

PROMPT = random_prompt(45)
NUM_TOKENS = 10
# The `dflash` package follows only a drafter's own keys. These say what the tiny targets do.
GEMMA_SCALES = {"input_embedding_scale": 8.0, "final_logit_softcapping": 6.0}
MUSE_SCALES = {"output_multiplier": 0.8, "final_logit_softcapping": 7.0}
OWN_SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 1.5, "final_logit_softcapping": 0}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 12,
    "layer_types": ["sliding_attention"] * 2,
    "is_causal": False,
}


def draft_logits(model, drafter, **settings):
    """Return the result of a request, and the draft logits of each of its steps."""
    rig = Rig(model.settings | {"speculative.model": str(drafter)} | settings)
    spy = DraftSpy(rig)
    result = rig.generate(PROMPT, NUM_TOKENS)
    rig.assert_clean()
    return result, spy.of(result)


@pytest.mark.parametrize(
    ("variant", "family_keys", "scales", "config_has_scales"),
    [
        ("gemma4", {}, GEMMA_SCALES, False),
        ("gemma4-experts", SELECTOR, GEMMA_SCALES, False),
        ("gemma4-unified", {}, OWN_SCALES, True),
        ("muse-glimmer", SELECTOR, MUSE_SCALES, True),
        ("muse-spark", SELECTOR, {}, False),
        ("gpt-oss", {}, {}, False),
        ("minimax-m2", {}, {}, False),
    ],
)
def test_dflash_takes_only_gemmas_scales_unless_its_config_has_its_own(
    tmp_path, variant, family_keys, scales, config_has_scales
):
    model = save_variant(tmp_path / "target", variant)
    text_model = SimpleNamespace(config=model.target.config.get_text_config())
    oracle = make_drafter(text_model, dflash=family_keys | scales, **SLIDING)
    oracle.save_pretrained(tmp_path / "saved")
    keys = oracle.config.dflash_config
    if not config_has_scales:
        keys = {key: value for key, value in keys.items() if key not in scales}
    drafter = edited_copy(tmp_path / "saved", tmp_path / "ours", dflash_config=keys)

    expected_logits = oracles.record_draft_logits(oracle)
    expected_tokens, trace = oracles.speculate(oracle, model.target, PROMPT, NUM_TOKENS)
    result, logits = draft_logits(model, drafter)

    assert result.tokens == expected_tokens
    assert len(trace) >= 4
    num_steps = len(trace)
    oracles.assert_logits_close(
        torch.stack(logits[:num_steps]), torch.cat(expected_logits[:num_steps])
    )


@pytest.mark.parametrize("case", ["dflash", "dflash2", "dspark"])
def test_the_speculators_format_never_takes_the_targets_scales(tmp_path, case):
    gemma_keys = {
        "architectures": ["Gemma4ForCausalLM"],
        "hidden_size_per_layer_input": 0,
        "rope_parameters": None,
        "final_logit_softcapping": 30.0,
    }
    gemma = describe_model(
        Checkpoint.find(edited_copy(recorded.DATA / "target", tmp_path, **gemma_keys))
    )
    assert gemma.architecture.embedding_scale != 1
    drafter = recorded.DATA / case
    assert describe_drafter(Checkpoint.find(str(drafter)), gemma) == recorded.describe(drafter)


@pytest.mark.parametrize(
    ("target_variant", "draft_variant"),
    [
        ("muse-glimmer", "gemma4-unified"),
        ("gemma4", "muse-glimmer"),
        ("gpt-oss", "muse-spark"),
        ("muse-spark", "gpt-oss"),
        ("gemma4", "minimax-m2"),
    ],
)
def test_a_draft_model_has_its_own_scales_and_not_the_targets(
    tmp_path, target_variant, draft_variant
):
    model = save_variant(tmp_path / "target", target_variant)
    small_model = model_variants.save(tmp_path, draft_variant)
    result, steps = draft_logits(model, tmp_path)

    num_generated = 1
    for logits, num_yielded in zip(steps[:3], result.trace[:3], strict=True):
        text = PROMPT + result.tokens[:num_generated] + logits.argmax(dim=1).tolist()[:-1]
        oracles.assert_logits_close(logits, oracles.logits(small_model, text)[-len(logits) :])
        num_generated += num_yielded


def test_a_gemma_with_two_kv_shapes_drafts_in_every_layout(tmp_path):
    model = save_variant(tmp_path / "target", "gemma4")
    model_variants.save(tmp_path, "gemma4", hidden_size=32)
    _, paired = draft_logits(model, tmp_path)
    for settings in (
        {"speculative.kv_layout": "unpaired"},
        {"speculative.kv_layout": "dense", "prefill.replicas": 0},  # an arena never travels
    ):
        _, actual = draft_logits(model, tmp_path, **settings)
        assert torch.equal(torch.stack(actual), torch.stack(paired))
