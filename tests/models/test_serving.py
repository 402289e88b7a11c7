"""A family that is one file is served like any other: with a hand-off, a drafter and prefix reuse.

Each model here has the weights of the `tiny` Llama, so that its trained DFlash drafter fits.
"""

import pytest
import torch

from tests.support import oracles
from tests.support.checkpoints import save_as_family
from tests.support.families import save_small_model
from tests.support.rig import Rig, random_prompt

WINDOW = 24  # every prompt is longer
NUM_NEW_TOKENS = 32
TOLERANCE = 2e-4
SMOLLM3 = {"no_rope_layer_interval": 2, "tie_word_embeddings": False}
# Each is a `model_type`, and the config keys in which the model differs from the Llama.
VARIANTS = {
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "smollm3": ("smollm3", SMOLLM3),
    "smollm3-sliding": (
        "smollm3",
        SMOLLM3 | {"use_sliding_window": True, "sliding_window": WINDOW},
    ),
}


def logprobs_of(model, prompt, token_ids):
    """Return transformers' logprob of each of the tokens that follow the prompt."""
    logits = oracles.logits(model, prompt + token_ids[:-1])[len(prompt) - 1 :]
    return logits.log_softmax(dim=1)[range(len(token_ids)), token_ids]


@pytest.mark.parametrize("drafter", ["dflash", "draft_model"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tokens_and_logprobs_match_transformers(tiny, tmp_path, variant, drafter):
    model_type, overrides = VARIANTS[variant]
    oracle = save_as_family(tiny.target, tmp_path / "target", model_type, **overrides)
    settings = tiny.settings | {"model": str(tmp_path / "target"), "scheduler.prefill_chunk": 20}
    if drafter == "draft_model":  # it is of the same family
        save_small_model(oracle, tmp_path / "drafter")
        settings["speculative.model"] = str(tmp_path / "drafter")
    rig = Rig(settings)

    first_prompt = random_prompt(70)
    cached_counts = []
    for prompt in (first_prompt, first_prompt + random_prompt(21)):
        result = rig.generate(prompt, NUM_NEW_TOKENS, logprobs=0)
        assert result.prefill_stats.route == "disaggregated"
        assert result.tokens == oracles.greedy(oracle, prompt, NUM_NEW_TOKENS)
        assert max(result.trace) > 1, "no draft was accepted"
        cached_counts.append(result.prefill_stats.cached_tokens)

        values = [logprob.value for output in result.outputs for logprob in output.logprobs]
        logprobs = torch.tensor(values)
        assert (logprobs - logprobs_of(oracle, prompt, result.tokens)).abs().max() < TOLERANCE
        # The Llama is what we would compute if we ignored the keys of this variant.
        error_if_ignored = logprobs - logprobs_of(tiny.target, prompt, result.tokens)
        assert error_if_ignored.abs().max() > 100 * TOLERANCE
    assert cached_counts == [0, 64]  # the first prompt's four whole pages
    rig.assert_clean(fallbacks=0)
