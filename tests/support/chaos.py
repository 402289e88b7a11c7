"""Generates seeded traffic, and sends it to a server while its workers and its disk tier suffer."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.neighbours import NEIGHBOURS
from tests.support.rig import random_prompt
from tests.support.server import eventually

NUM_CLIENTS = 12
NEIGHBOUR_PAUSE_S = 1
REPEAT_PAUSE_S = 0.1
SAMPLING_OPTIONS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "frequency_penalty": 0.6, "repetition_penalty": 1.2, "top_p": 0.9},
    {"temperature": 1.0, "n": 3},
    {"temperature": 1.0, "stop": ["ee", "~"], "min_tokens": 10},
    {"temperature": 1.0, "regex": r"(\w{3,8}, ){6}end", "ignore_eos": False},
]
QUICK_FAULTS = ["kill decode", "kill prefill", "stop decode", "drain", "scale"]
# An update takes many batches' time, so the faults after it hit it half way.
ALL_FAULTS = [
    "update",
    "kill decode",
    "truncate files",
    "kill prefill",
    "flip bits",
    "stop decode",
    "drain",
    "delete files",
    "scale",
    "broken update",
    "stop prefill",
]
NEED_NO_UPDATE_RUNNING = ["update", "broken update", "drain", "scale"]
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


def flip_a_bit(file, rng):
    """Change the file in place, and never make one that a worker has just evicted."""
    with file.open("r+b") as stream:
        offset = rng.randrange(max(1, file.stat().st_size))
        stream.seek(offset)
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in stream.read(1))
        stream.seek(offset)
        stream.write(flipped)


FILE_FAULTS = {
    "truncate files": lambda file, rng: os.truncate(file, rng.randint(0, file.stat().st_size // 2)),
    "flip bits": flip_a_bit,
    "delete files": lambda file, rng: file.unlink(),
}


class Saboteur:
    """Injects faults into one server, and records what came of them.

    `updates` has, for "update" and "broken update", the settings that they give in turn.
    """

    def __init__(self, server, tier_folder=None, updates=None):
        self.victims = set()  # the names of the workers that were killed or frozen
        self.update_results = []  # each update's fault, and its last body of `GET /update`
        self.num_damaged_files = 0
        self._server = server
        self._tier_folder = tier_folder
        self._updates = {fault: itertools.cycle(each) for fault, each in (updates or {}).items()}
        self._running_update = None
        self._rng = random.Random(0)

    def inject(self, fault):
        if fault in TOPOLOGIES:
            prefill, decode = self._rng.choice(TOPOLOGIES[fault])
            self._post("/scale", {"prefill": prefill, "decode": decode})
        elif fault in FILE_FAULTS:
            self._damage_half_of_the_files(FILE_FAULTS[fault])
        elif fault in self._updates:
            self._post("/update", {"settings": next(self._updates[fault])})
            self._running_update = fault
        else:
            action, role = fault.split()
            self._signal_a_worker(role, SIGNALS[action])

    def is_updating(self):
        if self._running_update:
            progress = self._server.http.get("/update").json()
            if progress["state"] != "running":
                self.update_results.append((self._running_update, progress))
                self._running_update = None
        return self._running_update is not None

    def _post(self, route, body):
        response = self._server.http.post(route, json=body)
        assert response.status_code == 200, response.text

    def _damage_half_of_the_files(self, damage):
        for file in list(self._tier_folder.glob("*/*.page")):
            if self._rng.random() < 0.5:
                with contextlib.suppress(FileNotFoundError):  # a worker may evict it meanwhile
                    damage(file, self._rng)
                    self.num_damaged_files += 1

    def _signal_a_worker(self, role, signal_number):
        server = self._server
        # This waits for only one ready worker, so a fault may hit a server that is recovering.
        candidates = eventually(lambda: server.ready(role), 180)
        victim = max(candidates, key=lambda worker: worker["running"])
        with contextlib.suppress(ProcessLookupError):  # an update may have ended it just now
            os.kill(victim["pid"], signal_number)
        eventually(lambda: all(each["name"] != victim["name"] for each in server.workers()), 60)
        self.victims.add(victim["name"])


def run_with_faults(server, requests, saboteur, faults, after_fault):
    """Send the requests in batches, and inject a fault while each batch but the last is running.

    While a fault waits for an update to end, earlier requests are sent again. One client in ten
    hangs up early. Returns the request's index and the choices of each of the others.
    """
    rng = random.Random(0)
    hang_up_after = {}
    for index in range(len(requests)):
        if rng.random() < 0.1:
            hang_up_after[index] = rng.randint(1, 6)
    started = threading.Semaphore(0)
    futures = []

    def client(index):
        started.release()
        return index, stream_choices(server, requests[index], hang_up_after.get(index))

    def send(indices):
        # Four requests are always left out of this wait, so that a fault finds open streams.
        num_awaited = len(indices) if futures else max(1, len(indices) - 4)
        futures.extend(pool.submit(client, index) for index in indices)
        for _ in range(num_awaited):
            assert started.acquire(timeout=200)

    def repeat_until_updated(num_sent):
        while saboteur.is_updating():
            send([rng.randrange(num_sent)])
            time.sleep(REPEAT_PAUSE_S)

    batch_size = len(requests) // (len(faults) + 1)
    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        for batch_index, fault in enumerate(faults):
            start = batch_index * batch_size
            if fault in NEED_NO_UPDATE_RUNNING:
                repeat_until_updated(start)
            send(range(start, start + batch_size))
            saboteur.inject(fault)
            after_fault()
        send(range(len(faults) * batch_size, len(requests)))
        repeat_until_updated(len(requests))
    print(f"{len(futures)} requests, faults: {Counter(faults)}")
    results = [future.result() for future in futures]
    return [(index, choices) for index, choices in results if index not in hang_up_after]
