"""What the hand-off adds to a long prompt, and what prefix reuse saves a second turn.

Run from the project's root: python -m benchmarks.long_prompt
"""

import random
import time

from transformers import AutoTokenizer

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import DEFAULT_MODEL
from tests.support.server import Server, streamed_ids, trace, user

TOKENIZER = AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def filler(tokens, seed):
    text = " ".join(random.Random(seed).choices(read_prompts(), k=tokens // 8))
    return TOKENIZER.encode(text)[:tokens]


def timed(server, prompt, count, **options):
    """The time to the first token, and every chunk."""
    started, stream = time.perf_counter(), server.stream(prompt, count, ignore_eos=True, **options)
    first = next(stream)
    return time.perf_counter() - started, [first, *stream]


def main():
    with Server({"speculative.adaptive": False}) as server:
        for seed in range(3):
            seconds, chunks = timed(server, filler(4096, seed), 2)
            meta = chunks[-1]["meta_info"]
            unhidden, moved = meta["timing"]["handoff"], meta["transfer"]
            print(
                f"4,096 tokens: first token in {seconds:.2f} s, of which {unhidden * 1e3:.1f} ms "
                f"({unhidden / seconds:.2%}) is hand-off. Reads took {moved['seconds']:.2f} s."
            )

        history = user(f"Which of these is hardest? {TOKENIZER.decode(filler(1965, 9))}")
        first_s, chunks = timed(server, history, 64)
        answer = TOKENIZER.decode(streamed_ids(chunks), skip_special_tokens=True)
        history += [
            {"role": "assistant", "content": answer},
            *user("And which is easiest, and why?"),
        ]
        second_s, warm = timed(server, history, 64)
        _, cold = timed(server, history, 64, cache_salt="cold")
        print(f"first turn {first_s:.2f} s, second {second_s:.2f} s: {second_s / first_s:.1%}")
        print("the same accepted counts as a cold run:", trace(warm[-1]) == trace(cold[-1]))
        server.assert_clean()


if __name__ == "__main__":
    main()
