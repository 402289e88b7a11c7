"""This measures what one `kv_aware` routing decision costs, and how much prefill it saves.

Run it from the project's root: python -m benchmarks.routing [SENTENCES IN A FIRST TURN]
"""

import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from splitflash.bench.prompts import read_prompts
from splitflash.router.dispatch.balancer import LoadBalancer
from tests.support.server import Server, user

NUM_WORKERS = 256
PAGES_PER_WORKER = 728
NUM_DECISIONS = 6000
PROMPT_TOKENS = 4096
VOCABULARY = range(50_000)

NUM_CONVERSATIONS = 12
NUM_TURNS = 8
NUM_CLIENTS = 4


def print_decision_times():
    """Time decisions among many workers. Half of the prompts continue an earlier one."""
    rng = random.Random(0)
    balancer = LoadBalancer("kv_aware", page_size=32)
    workers = [balancer.add_worker(PAGES_PER_WORKER) for _ in range(NUM_WORKERS)]
    system_prompt = rng.choices(VOCABULARY, k=512)
    prompts = []
    times_ms = []
    for _ in range(NUM_DECISIONS):
        prefix = system_prompt
        if prompts and rng.random() < 0.5:
            prefix = rng.choice(prompts[-500:])[:3500]
        prompt = prefix + rng.choices(VOCABULARY, k=PROMPT_TOKENS - len(prefix))
        prompts.append(prompt)
        rng.choice(workers).num_open_jobs = rng.randrange(8)

        started_at = time.perf_counter()
        balancer.choose(workers, prompt, cache_salt="", computes_prompt=True)
        times_ms.append((time.perf_counter() - started_at) * 1e3)

    # The first half of the decisions only fills the index.
    percentiles = statistics.quantiles(times_ms[NUM_DECISIONS // 2 :], n=100)
    print(f"a decision: median {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms")
    max_entries = NUM_WORKERS * PAGES_PER_WORKER
    print(f"index: {len(balancer.worker_masks):,} entries, of at most {max_entries:,}")


def converse(server, seed, num_sentences):
    """Hold a conversation about a text of its own. Return the prompt tokens computed each turn."""
    rng = random.Random(seed)
    sentences = read_prompts() * (1 + num_sentences // 24)
    text = " ".join(rng.sample(sentences, num_sentences))
    messages = user(f"Here is a list of requests. {text}\nWhich is the hardest?")
    num_computed_tokens = []
    for _ in range(NUM_TURNS):
        reply = server.generate(messages, 16)
        usage = reply["usage"]
        num_cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        num_computed_tokens.append(usage["prompt_tokens"] - num_cached_tokens)
        messages += [reply["choices"][0]["message"], *user(rng.choice(read_prompts()))]
    return num_computed_tokens


def count_computed_tokens(policy, num_sentences):
    """Return the prompt tokens computed for all conversations, up to and including each turn."""
    with Server({"router.policy": policy}, "--topology=2P2D") as server:
        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            conversations = pool.map(
                lambda seed: converse(server, seed, num_sentences), range(NUM_CONVERSATIONS)
            )
            totals_by_turn = [sum(turn) for turn in zip(*conversations, strict=True)]
        server.assert_clean()
    return list(itertools.accumulate(totals_by_turn))


def main():
    print_decision_times()
    num_sentences = int(sys.argv[1]) if len(sys.argv) > 1 else 16
    kv_aware = count_computed_tokens("kv_aware", num_sentences)
    round_robin = count_computed_tokens("round_robin", num_sentences)
    for turn in range(NUM_TURNS):
        print(
            f"prompt tokens computed in {turn + 1} turns: kv_aware {kv_aware[turn]}, "
            f"round_robin {round_robin[turn]}: {kv_aware[turn] / round_robin[turn]:.0%}"
        )


if __name__ == "__main__":
    main()
