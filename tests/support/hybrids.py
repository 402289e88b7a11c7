"""Makes tiny Qwen3.5 and Qwen3-Next checkpoints, in each of the layouts that are published."""

import itertools

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import checkpoints, oracles
from tests.support.checkpoints import DELTA_NET

HYBRID_MOE = DELTA_NET | checkpoints.EXPERTS
HYBRID_MOE |= {"num_experts": 8, "shared_expert_intermediate_size": 40}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
# Each is a `model_type`, and the config keys of its language model.
VARIANTS = {
    "dense": ("qwen3_5_text", DELTA_NET),
    "moe": ("qwen3_5_moe_text", HYBRID_MOE),
    "next": ("qwen3_next", HYBRID_MOE),
    "wrapped-dense": ("qwen3_5", DELTA_NET),
    "wrapped-moe-stacked": ("qwen3_5_moe", HYBRID_MOE),
}
NUM_DRAFT_TOKENS = 4
NUM_NEW_TOKENS = 24


def save(folder, variant, **overrides):
    """Save a random model, and return transformers' module."""
    model_type, keys = VARIANTS[variant]
    if not variant.startswith("wrapped"):
        return checkpoints.save_target(folder, model_type, **keys | overrides)

    torch.manual_seed(0)
    text_config = checkpoints.SHAPE | {"eos_token_id": checkpoints.EOS} | keys | overrides
    config = AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=dict(VISION),
        tie_word_embeddings=text_config.get("tie_word_embeddings", False),
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    checkpoints.randomize(model)
    model.save_pretrained(folder)
    checkpoints.save_tokenizer(folder)
    if variant.endswith("stacked"):  # transformers holds experts stacked, but may save them singly
        save_file(model.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
    return model


def lookup_settings(folder):
    return {
        "model": str(folder),
        "speculative.model": "ngram",
        "speculative.num_speculative_tokens": NUM_DRAFT_TOKENS,
        "scheduler.prefill_chunk": 20,
        "kv_cache.page_size": 16,
        "kv_cache.max_tokens": 512,
    }


def check_against_transformers(rig, oracle, prompts):
    """Serve the prompts together over a hand-off, and return the set of their accepted counts.

    Each request's lookups are scripted, so that none of the drafts are right, then one, and so on.
    """
    answers = {tuple(p): oracles.greedy(oracle, p, NUM_NEW_TOKENS) for p in prompts}
    right_counts = {}

    def look_up(request):
        answer = answers[tuple(request.job.prompt_token_ids)]
        counts = right_counts.setdefault(request, itertools.cycle(range(NUM_DRAFT_TOKENS + 1)))
        num_right = next(counts)
        right = answer[request.num_output_tokens :][:NUM_DRAFT_TOKENS]
        wrong = [(token_id + 1) % checkpoints.VOCAB for token_id in right]
        return tuple(right[:num_right] + wrong[num_right:])

    rig.decode.engine.lookup_policy.choose = lambda requests, _: {r: look_up(r) for r in requests}
    results = rig.finish(*[rig.submit(prompt, NUM_NEW_TOKENS, logprobs=0) for prompt in prompts])
    rig.assert_clean(fallbacks=0)

    for prompt, result in zip(prompts, results, strict=True):
        assert result.prefill_stats.route == "disaggregated"
        assert result.tokens == answers[tuple(prompt)]
        logits = oracles.logits(oracle, prompt + result.tokens[:-1])[len(prompt) - 1 :]
        expected = logits.log_softmax(dim=1)[range(NUM_NEW_TOKENS), result.tokens]
        actual = [entry.value for output in result.outputs for entry in output.logprobs]
        torch.testing.assert_close(torch.tensor(actual), expected, atol=2e-4, rtol=0)
    return {count for result in results for count in result.trace}
