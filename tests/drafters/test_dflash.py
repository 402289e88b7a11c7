from unittest import mock

import pytest
import torch

from splitflash.errors import SetupError
from splitflash.kernels.base import UNLISTED
from tests.support import oracles
from tests.support.checkpoints import BLOCK, MASK, SELECTOR, edited_copy, make_drafter
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

SLIDING = {"use_sliding_window": True, "sliding_window": 12}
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
    "sliding": SLIDING | {"layer_types": ["sliding_attention"] * 2},
    "sliding-not-causal": SLIDING | {"layer_types": ["sliding_attention"] * 2, "is_causal": False},
    "mixed": SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
    "dflash2": {"dflash": SELECTOR},
    "dflash2-as-published": SLIDING
    | {
        "layer_types": ["sliding_attention"] * 2,
        "is_causal": False,
        "dflash": SELECTOR
        | {"conv_kernel_size": 3, "output_multiplier": 0.2, "final_logit_softcapping": 20.0},
    },
}


def watch_selector(selector, logits):
    """Replaces the last logits with the scores along the path that the selector takes."""
    select = selector.select

    def watched(hidden, plain, anchor, temperature):
        scores = []
        with mock.patch("torch.argmax", lambda x, dim: scores.append(x) or x.argmax(dim)):
            path, candidates, _ = select(hidden, plain, anchor, temperature)
        logits[-1] = torch.full_like(plain, UNLISTED).scatter(2, candidates, torch.stack(scores, 1))
        return path, candidates, None

    selector.select = watched


@pytest.mark.parametrize("layout", ["paired", "unpaired"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_draft_logits_match_the_authors_model(tiny, tmp_path, variant, layout):
    oracle, prompt, expected = make_drafter(tiny.target, **VARIANTS[variant]), random_prompt(45), []
    oracle.save_pretrained(tmp_path)
    compute = oracle.compute_logits
    oracle.compute_logits = lambda *args: expected.append(compute(*args)) or expected[-1]
    if variant.startswith("dflash2"):
        watch_selector(oracle.candidate_selector, expected)
    tokens, trace = oracles.speculate(oracle, tiny.target, prompt, 24)

    settings = {"speculative.model": str(tmp_path), "speculative.kv_layout": layout}
    rig = Rig(tiny.settings | settings | {"scheduler.prefill_chunk": 20})
    spy = DraftSpy(rig)
    result = rig.generate(prompt, 24)
    assert result.tokens == tokens
    assert len(trace) > 10
    for ours, theirs in zip(spy.of(result)[: len(trace)], expected, strict=False):
        torch.testing.assert_close(ours, theirs[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_accepted_counts_match_the_authors_loop(tiny, backend):
    rig, seen = Rig(tiny.settings | {"kernels.backend": backend}), set()
    for seed in range(8):
        prompt = random_prompt(10 + 3 * seed)
        tokens, trace = oracles.speculate(tiny.drafter, tiny.target, prompt, 40)
        result = rig.generate(prompt, 40)
        assert (result.tokens, result.trace[: len(trace)]) == (tokens, trace)
        seen.update(trace)
    assert seen == set(range(1, BLOCK + 1)), "the drafter is too poor, or too good, to test with"


def test_fewer_drafts_still_come_from_the_trained_block(tiny):
    whole, narrow = (
        Rig(tiny.settings | {"speculative.num_speculative_tokens": k}) for k in (BLOCK - 1, 1)
    )
    spies = DraftSpy(whole), DraftSpy(narrow)
    results = [rig.generate(random_prompt(20), 30) for rig in (whole, narrow)]
    assert max(results[1].trace) == 2
    assert torch.equal(spies[0].of(results[0])[0][:1], spies[1].of(results[1])[0])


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
    flat = {"rope_parameters": None, "rope_theta": 10000, "auto_map": {"AutoModel": "no.such.Code"}}
    older = Rig(tiny.settings | {"speculative.model": edited_copy(tiny.draft, tmp_path, **flat)})
    specs = [rig.deployment.engines["decode"].drafter for rig in (older, Rig(tiny.settings))]
    assert specs[0].architecture == specs[1].architecture
