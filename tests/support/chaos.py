"""Seeded traffic, and seeded faults to send it through."""

import contextlib
import itertools
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.rig import random_prompt
from tests.support.server import eventually

OPTIONS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "frequency_penalty": 0.6, "repetition_penalty": 1.2, "top_p": 0.9},
    {"temperature": 1.0, "n": 3},
    {"temperature": 1.0, "stop": ["ee", "~"], "min_tokens": 10},
    {"temperature": 1.0, "regex": r"(\w{3,8}, ){6}end", "ignore_eos": False},
]
FAULTS = ["kill decode", "kill prefill", "stop decode", "drain", "scale", "stop prefill"]


def traffic(count):
    rng = random.Random(count)
    for seed in range(count):
        prompt = random_prompt(48, seed % 5) + random_prompt(rng.randint(1, 90), seed)
        yield (
            prompt,
            rng.choice([1, 20, 40, 80]),
            {"seed": seed, "ignore_eos": True} | rng.choice(OPTIONS),
        )


def answers(server, request, hang_up_after=None):
    prompt, count, options = request
    options = options | {"min_tokens": min(options.get("min_tokens", 0), count)}
    choices = {}
    with contextlib.closing(server.stream(prompt, count, **options)) as stream:
        for chunk in itertools.islice(stream, hang_up_after):
            (choice,) = chunk["choices"]
            tokens, text, _ = choices.get(choice["index"], ([], "", None))
            choices[choice["index"]] = (
                tokens + choice["token_ids"],
                text + choice["text"],
                choice["finish_reason"],
            )
    return choices


def inflict(server, fault, rng):
    action, _, role = fault.partition(" ")
    if role:
        # It may have to wait for a replacement, and so strikes a cluster that is still mending.
        victim = max(eventually(lambda: server.ready(role), 180), key=lambda w: w["running"])
        os.kill(victim["pid"], signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        eventually(lambda: victim["name"] not in [w["name"] for w in server.workers()], 60)
    else:
        shapes = {"drain": [(1, 1), (0, 2), (2, 1)], "scale": [(2, 2), (2, 3)]}
        prefill, decode = rng.choice(shapes[action])
        server.http.post("/scale", json={"prefill": prefill, "decode": decode}).raise_for_status()


def run(server, requests, faults, watch=lambda: None):
    """Each fault strikes as its share of the requests begins. Returns the answers of who stayed."""
    rng, results, struck = random.Random(0), {}, Counter()
    share = len(requests) // (faults + 1)
    leaving = {i: rng.randint(1, 6) for i in range(len(requests)) if rng.random() < 0.1}
    started = threading.Semaphore(0)

    def client(index):
        started.release()
        return answers(server, requests[index], leaving.get(index))

    with ThreadPoolExecutor(12) as pool:
        for turn, fault in zip(range(faults + 1), itertools.cycle(FAULTS)):
            batch = range(turn * share, len(requests) if turn == faults else (turn + 1) * share)
            results |= {index: pool.submit(client, index) for index in batch}
            for _ in batch[: max(1, len(batch) - 4)] if turn == 0 else batch:
                assert started.acquire(timeout=200)
            if turn < faults:
                inflict(server, fault, rng)
                struck[fault] += 1
                watch()
    print(f"{len(requests)} requests, {len(leaving)} hang-ups, faults: {dict(struck)}")
    return {index: future.result() for index, future in results.items() if index not in leaving}
