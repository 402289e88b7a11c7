"""What `kv_aware` routing saves, and what a decision costs.

Run from the project's root: python -m benchmarks.routing [SENTENCES IN A FIRST TURN]
"""

import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from splitflash.bench.prompts import read_prompts
from splitflash.router.dispatch.routing import Routing
from tests.support.server import Server, user

CONVERSATIONS, TURNS, CLIENTS = 12, 8, 4


def decision_times():
    """256 workers with full indexes. Half of the prompts go on from an earlier one."""
    rng, routing = random.Random(0), Routing("kv_aware", page_size=32)
    workers, earlier, times = [routing.add(pages=728) for _ in range(256)], [], []
    system = rng.choices(range(50_000), k=512)
    for _ in range(6000):
        known = rng.choice(earlier[-500:])[:3500] if earlier and rng.random() < 0.5 else system
        earlier.append(prompt := known + rng.choices(range(50_000), k=4096 - len(known)))
        rng.choice(workers).streams = rng.randrange(8)
        started = time.perf_counter()
        routing.choose(workers, prompt, "", computes=True)
        times.append((time.perf_counter() - started) * 1e3)
    median, *_, p99 = statistics.quantiles(times[3000:], n=100)[49:]
    print(f"a decision: median {median:.2f} ms, p99 {p99:.2f} ms")
    print(f"index: {len(routing.holders):,} entries, of at most {256 * 728:,}")


def computed_tokens(policy, sentences):
    """Each conversation is about a text of its own."""

    def converse(seed):
        rng, computed = random.Random(seed), []
        text = " ".join(rng.sample(read_prompts() * (1 + sentences // 24), sentences))
        history = user(f"Here is a list of requests. {text}\nWhich is the hardest?")
        for _ in range(TURNS):
            reply = server.generate(history, 16)
            usage = reply["usage"]
            computed.append(
                usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            )
            history += [reply["choices"][0]["message"], *user(rng.choice(read_prompts()))]
        return computed

    with Server({"router.policy": policy}, "--topology=2P2D") as server:
        with ThreadPoolExecutor(CLIENTS) as pool:
            by_turn = list(map(sum, zip(*pool.map(converse, range(CONVERSATIONS)), strict=True)))
        server.assert_clean()
    return list(itertools.accumulate(by_turn))


if __name__ == "__main__":
    decision_times()
    sentences = int(sys.argv[1]) if sys.argv[1:] else 16
    aware, blind = (computed_tokens(policy, sentences) for policy in ("kv_aware", "round_robin"))
    for turns, (a, b) in enumerate(zip(aware, blind, strict=True), start=1):
        print(
            f"prompt tokens computed in {turns} turns: kv_aware {a}, round_robin {b}: {a / b:.0%}"
        )
