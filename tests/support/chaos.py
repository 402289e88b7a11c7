"""Generates seeded traffic, and sends it to a server while workers are killed, frozen or scaled."""

import contextlib
import itertools
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.neighbours import NEIGHBOURS
from tests.support.rig import random_prompt
from tests.support.server import eventually

NUM_CLIENTS = 12
NEIGHBOUR_PAUSE_S = 1
SAMPLING_OPTIONS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "frequency_penalty": 0.6, "repetition_penalty": 1.2, "top_p": 0.9},
    {"temperature": 1.0, "n": 3},
    {"temperature": 1.0, "stop": ["ee", "~"], "min_tokens": 10},
    {"temperature": 1.0, "regex": r"(\w{3,8}, ){6}end", "ignore_eos": False},
]
FAULTS = ["kill decode", "kill prefill", "stop decode", "drain", "scale", "stop prefill"]
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
TOPOLOGIES = {"drain": [(1, 1), (0, 2), (2, 1)], "scale": [(2, 2), (2, 3)]}  # (prefill, decode)


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    options: dict


@dataclass
class Choice:
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


def make_requests(num_requests):
    """Return seeded requests, whose prompts each begin with one of five shared prefixes."""
    rng = random.Random(num_requests)
    requests = []
    for seed in range(num_requests):
        prompt = random_prompt(48, seed % 5) + random_prompt(rng.randint(1, 90), seed)
        max_tokens = rng.choice([1, 20, 40, 80])
        options = {"seed": seed, "ignore_eos": True} | rng.choice(SAMPLING_OPTIONS)
        options["min_tokens"] = min(options.get("min_tokens", 0), max_tokens)
        requests.append(Request(prompt, max_tokens, options))
    return requests


def stream_choices(server, request, hang_up_after=None):
    """Stream a request, for at most `hang_up_after` chunks, and return its choices by index."""
    choices = {}
    stream = server.stream(request.prompt, request.max_tokens, **request.options)
    with contextlib.closing(stream):
        for chunk in itertools.islice(stream, hang_up_after):
            (delta,) = chunk["choices"]
            choice = choices.setdefault(delta["index"], Choice())
            choice.token_ids += delta["token_ids"]
            choice.text += delta["text"]
            choice.finish_reason = delta["finish_reason"]
    return choices


@contextlib.contextmanager
def neighbours_visiting(target, names):
    """Have these neighbours take turns during the block, and each at least once.

    This gives the set of the statuses that each has got, by name. It is complete after the block.
    """
    statuses = {name: set() for name in names}
    is_over = threading.Event()

    def take_turns():
        for name in itertools.cycle(names):
            if is_over.wait(NEIGHBOUR_PAUSE_S) and all(statuses.values()):
                return
            statuses[name].update(outcome.status for outcome in NEIGHBOURS[name](target))

    with ThreadPoolExecutor(1) as thread:
        visits = thread.submit(take_turns)
        try:
            yield statuses
        finally:
            is_over.set()
    visits.result()


def inject_fault(server, fault, rng):
    """Inject a fault, and return the name of the worker that it has killed or frozen, if any."""
    if fault in TOPOLOGIES:
        prefill, decode = rng.choice(TOPOLOGIES[fault])
        server.http.post("/scale", json={"prefill": prefill, "decode": decode}).raise_for_status()
        return None
    action, role = fault.split()
    # This waits for only one ready worker, so a fault may hit a server that is still recovering.
    candidates = eventually(lambda: server.ready(role), 180)
    victim = max(candidates, key=lambda worker: worker["running"])
    os.kill(victim["pid"], SIGNALS[action])
    eventually(lambda: all(worker["name"] != victim["name"] for worker in server.workers()), 60)
    return victim["name"]


def run_with_faults(server, requests, num_faults, after_fault):
    """Send the requests in batches, and inject a fault while each batch but the last is running.

    One client in ten hangs up early. Returns the choices of all the others by request index, and
    the names of the workers that were killed or frozen.
    """
    rng = random.Random(0)
    hang_up_after = {}
    for index in range(len(requests)):
        if rng.random() < 0.1:
            hang_up_after[index] = rng.randint(1, 6)
    started = threading.Semaphore(0)

    def client(index):
        started.release()
        return stream_choices(server, requests[index], hang_up_after.get(index))

    batch_size = len(requests) // (num_faults + 1)
    faults = list(itertools.islice(itertools.cycle(FAULTS), num_faults))
    futures = {}
    victims = set()
    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        for batch_index, fault in enumerate(faults):
            for index in range(batch_index * batch_size, (batch_index + 1) * batch_size):
                futures[index] = pool.submit(client, index)
            # Four requests are always left out of this wait, so that a fault finds open streams.
            num_awaited = max(1, batch_size - 4) if batch_index == 0 else batch_size
            for _ in range(num_awaited):
                assert started.acquire(timeout=200)
            if victim := inject_fault(server, fault, rng):
                victims.add(victim)
            after_fault()
        for index in range(len(futures), len(requests)):
            futures[index] = pool.submit(client, index)
    print(f"{len(requests)} requests, {len(hang_up_after)} hang-ups, faults: {Counter(faults)}")
    answers = {index: futures[index].result() for index in futures if index not in hang_up_after}
    return answers, victims
