"""Measures what the hand-off adds to a long prompt, and what prefix reuse saves a second turn.

Run it from the project's root: python -m benchmarks.long_prompt
"""

import random
import time

from transformers import PreTrainedTokenizerFast

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import DEFAULT_MODEL
from tests.support.server import Server, streamed_ids, trace, user

TOKENIZER = PreTrainedTokenizerFast.from_pretrained(DEFAULT_MODEL)


def filler_token_ids(num_tokens, seed):
    """Return this many tokens of ordinary text."""
    text = " ".join(random.Random(seed).choices(read_prompts(), k=num_tokens // 8))
    return TOKENIZER.encode(text)[:num_tokens]


def timed_stream(server, prompt, max_tokens, **options):
    """Return the seconds to the first token, and all chunks of the answer."""
    started_at = time.perf_counter()
    stream = server.stream(prompt, max_tokens, ignore_eos=True, **options)
    first_chunk = next(stream)
    first_token_s = time.perf_counter() - started_at
    return first_token_s, [first_chunk, *stream]


def measure_hand_off(server, seed):
    first_token_s, chunks = timed_stream(server, filler_token_ids(4096, seed), max_tokens=2)
    meta_info = chunks[-1]["meta_info"]
    # Most reads overlap with prefill. `handoff` is only the time that they add to it.
    hand_off_s = meta_info["timing"]["handoff"]
    reads_s = meta_info["transfer"]["seconds"]
    print(
        f"4,096 tokens: first token in {first_token_s:.2f} s, of which {hand_off_s * 1e3:.1f} ms "
        f"({hand_off_s / first_token_s:.2%}) is hand-off. Reads took {reads_s:.2f} s."
    )


def measure_prefix_reuse(server):
    filler = TOKENIZER.decode(filler_token_ids(1965, seed=9))
    messages = user(f"Which of these is hardest? {filler}")
    first_s, chunks = timed_stream(server, messages, max_tokens=64)

    answer = TOKENIZER.decode(streamed_ids(chunks), skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    messages += user("And which is easiest, and why?")
    second_s, warm_chunks = timed_stream(server, messages, max_tokens=64)
    _, cold_chunks = timed_stream(server, messages, max_tokens=64, cache_salt="cold")
    same_counts = trace(warm_chunks[-1]) == trace(cold_chunks[-1])
    print(f"first turn {first_s:.2f} s, second {second_s:.2f} s: {second_s / first_s:.1%}")
    print("the same accepted counts as a cold run:", same_counts)


def main():
    with Server({"speculative.adaptive": False}) as server:
        for seed in range(3):
            measure_hand_off(server, seed)
        measure_prefix_reuse(server)
        server.assert_clean()


if __name__ == "__main__":
    main()
