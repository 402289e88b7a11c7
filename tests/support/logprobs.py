"""Compares a model's logprobs over a hand-off with transformers', at every accepted count."""

import itertools

import torch

from tests.support import checkpoints, oracles

NUM_DRAFT_TOKENS = 4
NUM_NEW_TOKENS = 24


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
