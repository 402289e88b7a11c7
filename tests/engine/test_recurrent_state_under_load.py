"""With few states, no mix of aborts, failed reads, forks and grammars leaks or spoils a state."""

import functools
import random

from splitflash.messages import Constraints
from tests.support.checkpoints import EOS
from tests.support.rig import Rig, random_prompt

PAGE = 16
MAX_LENGTH = 6 * PAGE
GRAMMAR = Constraints(grammar=r"start: /id: [0-9]{3}, name: [a-z]{9,20}, (yes|no)/")
NUM_DRAWS = 16


def bits(result):
    logprobs = [entry.value for output in result.outputs for entry in output.logprobs]
    return list(zip(result.tokens, logprobs, strict=True))


def options(has_grammar):
    return {"constraints": GRAMMAR, "stop_token_ids": frozenset([EOS])} if has_grammar else {}


def random_settings(rng):
    settings = {
        "prefill.replicas": rng.choice([0, 1]),
        "kv_cache.max_states": rng.choice([2, 3, 6]),
        "kv_cache.max_tokens": rng.choice([9, 40]) * PAGE,
        "scheduler.max_running": rng.choice([2, 8]),
        "scheduler.prefill_chunk": rng.choice([13, 64]),
        "scheduler.overlap": rng.random() < 0.7,
    }
    drafters = [{}, {}, {"speculative.model": "ngram"}, {"speculative.kv_layout": "dense"}]
    return settings | rng.choice(drafters)


def run_with_faults(rig, rng, num_ticks):
    """Abort a request or fail a read now and then. Return the ids of the aborted jobs."""
    aborted = set()
    for _ in range(num_ticks):
        rig.tick(reads=False)
        for read in rig.pending_reads:
            read.failed |= rng.random() < 0.1
        rig.tick()
        if rng.random() < 0.08:
            result = rng.choice(list(rig.results.values()))
            rig.abort(result)
            aborted.update([result.job.id, *result.job.siblings])
    return aborted


def test_answers_keep_their_bits_and_every_state_comes_back(hybrid):
    settings = hybrid.settings | {"dtype": "bfloat16", "max_model_len": MAX_LENGTH}
    plain = {"prefill.replicas": 0, "speculative.model": "none", "kv_cache.prefix_reuse": False}
    alone = Rig(settings | plain, grammars=True)

    @functools.cache
    def expected(prompt, has_grammar):
        num_tokens = min(24, MAX_LENGTH - len(prompt))
        return bits(alone.generate(prompt, num_tokens, logprobs=0, **options(has_grammar)))

    # They share prefixes, one is a next turn, and the answer of the longest ends at the limit.
    text = random_prompt(MAX_LENGTH - 12)
    prompts = [text[:length] for length in (1, 2 * PAGE, 2 * PAGE + 9, len(text))]
    prompts.append(prompts[2] + [token for token, _ in expected(tuple(prompts[2]), False)])

    num_cached_tokens = num_fallbacks = 0
    for seed in range(NUM_DRAWS):
        rng = random.Random(seed)
        rig = Rig(settings | random_settings(rng), seed=seed, grammars=True)
        aborted = set()
        for number in range(8):
            prompt = rng.choice(prompts)
            rig.submit(
                prompt,
                min(rng.choice([1, 24, 24]), MAX_LENGTH - len(prompt)),
                local=rng.random() < 0.3,
                logprobs=0,
                prompt_logprobs=rng.choice([None, None, None, 0]),
                priority=rng.choice([0, 0, 1]),
                siblings={f"{number}-{seed}": seed for seed in range(rng.choice([0, 0, 2]))},
                **options(has_grammar=rng.random() < 0.25),
            )
            aborted |= run_with_faults(rig, rng, num_ticks=rng.randrange(8))
        rig.finish(*(result for result in rig.results.values() if result.job.id not in aborted))
        rig.until(lambda rig=rig: not rig.decode.requests)
        rig.assert_clean(fallbacks=rig.decode.status().fallbacks)

        for result in rig.results.values():
            job = result.job
            wanted = expected(tuple(job.prompt_token_ids), bool(job.grammar))[: job.max_tokens]
            if job.id in aborted:
                wanted = wanted[: len(result.tokens)]
            assert bits(result) == wanted, (seed, job.id)
            if result.outputs and result.prefill_stats:
                num_cached_tokens += result.prefill_stats.cached_tokens
        num_fallbacks += rig.decode.status().fallbacks
    assert num_cached_tokens and num_fallbacks
