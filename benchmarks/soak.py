"""Shows whether any process of a 1P1D server grows over 30,000 short requests with hang-ups.

A KV cache takes its memory as its pages are first written, so it is listed apart, after a plus.
Run it from the project's root: python -m benchmarks.soak
"""

import argparse
import contextlib
import http.client
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from tests.support import chaos, checkpoints
from tests.support.neighbours import CHAT, COMPLETIONS, encode
from tests.support.server import Server, user

NUM_CLIENTS = 12
NUM_REPORTS = 20
HANG_UP_SHARE = 0.15
RAY_PROCESSES = ("gcs_server", "raylet")


class Memory(NamedTuple):
    """Holds what one process has resident."""

    own_mb: float
    kv_cache_mb: float

    def __str__(self):
        return f"{self.own_mb:.1f}" + (f" + {self.kv_cache_mb:.1f}" if self.kv_cache_mb else "")


def measure_memory(pid):
    own_mb = 0.0
    kv_cache_mb = 0.0
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        key, *values = line.split()
        if key == "Rss:":
            mapping_mb = int(values[0]) * 1024 / 1e6
        elif key == "VmFlags:" and "hg" in values:  # the KV cache asks for huge pages
            kv_cache_mb += mapping_mb
        elif key == "VmFlags:":
            own_mb += mapping_mb
    return Memory(own_mb, kv_cache_mb)


def find_pids(server):
    """Return the pid of the router, of each worker and of Ray's two servers, by name."""
    pids = {"router": server.process.pid}
    pids |= {worker["name"]: worker["pid"] for worker in server.workers()}
    return pids | {
        each.name(): each.pid for each in server.family() if each.name() in RAY_PROCESSES
    }


def draw_request(rng):
    """Return a route and a body. Prompts, salts and grammars vary, so that caches keep missing."""
    text = "".join(rng.choices("abcdefgh ", k=rng.randint(1, 100)))
    if rng.random() < 0.5:
        text = f"Prefix number {rng.randrange(5)} is shared, and longer than a page. {text}"
    is_chat = rng.random() < 0.5
    body = {"messages": user(text)} if is_chat else {"prompt": text}
    body |= {"max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5}

    schema = {"type": "object", "properties": {text[-20:]: {"type": "integer"}}}
    options = [
        *chaos.SAMPLING_OPTIONS,
        {"temperature": 0},
        {"seed": rng.getrandbits(32), "top_k": 20},
        {"cache_salt": text},
        {"json_schema": schema},
        {"logit_bias": {rng.randrange(200): 5}},
        {"logprobs": True, "top_logprobs": 3} if is_chat else {"logprobs": 3, "echo": True},
        {"temperature": -1},  # this one is refused
    ]
    body |= rng.choice(options)
    body["min_tokens"] = min(body.get("min_tokens", 0), body["max_tokens"])
    return CHAT if is_chat else COMPLETIONS, body


def send_request(port, seed):
    """Send the request of this seed, and return what became of it."""
    rng = random.Random(seed)
    route, body = draw_request(rng)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
        client.request("POST", route, encode(body))
        if rng.random() < HANG_UP_SHARE:
            time.sleep(rng.uniform(0, 0.05))  # so that hang-ups meet every phase
            return "hung up"
        response = client.getresponse()
        response.read()
        return f"status {response.status}"


def print_row(label, cells):
    print(f"{label:>12}", *(f"{cell!s:>16}" for cell in cells), flush=True)


def soak(server, num_requests):
    pids = find_pids(server)
    send = partial(send_request, server.http.base_url.port)
    outcomes = Counter()
    rows = []
    print_row("MB after", pids)
    print_row(0, map(measure_memory, pids.values()))
    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        for report in range(1, NUM_REPORTS + 1):
            end = num_requests * report // NUM_REPORTS
            outcomes.update(pool.map(send, range(outcomes.total(), end)))
            rows.append([measure_memory(pid) for pid in pids.values()])
            print_row(end, rows[-1])

    halfway = rows[NUM_REPORTS // 2 - 1]
    growth_mb = [last.own_mb - half.own_mb for half, last in zip(halfway, rows[-1], strict=True)]
    print_row("second half", (f"{mb:+.1f}" for mb in growth_mb))
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    server.assert_clean()
    assert find_pids(server) == pids, "a worker was replaced"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=30_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # for so small a model, more threads only wait for each other
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        target = checkpoints.save_target(f"{folder}/target")
        drafter = checkpoints.make_drafter(target)
        checkpoints.train_drafter(drafter, target)
        drafter.save_pretrained(f"{folder}/drafter")
        settings = {
            "model": f"{folder}/target",
            "speculative.model": f"{folder}/drafter",
            "prefill.threads": 1,
            "decode.threads": 1,
        }
        with Server(settings, prints_log=False) as server:
            soak(server, arguments.requests)


if __name__ == "__main__":
    main()
