"""Makes the checkpoints that updates change to, and keeps traffic on a server meanwhile."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.support.checkpoints import add_tensors, edited_copy
from tests.support.rig import random_prompt
from tests.support.server import streamed_ids

ADMIN_KEY = "root-of-all"
NUM_ANSWER_TOKENS = 60
# Each prompt fills three pages, which every generation of workers caches under the same tokens.
PROMPTS = [random_prompt(50, seed) for seed in range(3)]
_NUM_CLIENTS = 3
_PAUSE_S = 0.05


def with_a_wrong_shape(model, folder):
    """Return a copy whose files look sound, so that only a worker that loads it finds the fault."""
    edited_copy(model, folder)
    add_tensors(folder, {"model.norm.weight": torch.ones(3)})
    return str(folder)


def with_nan(model, folder):
    """Return a copy that loads, and computes nothing but NaN."""
    edited_copy(model, folder)
    add_tensors(folder, {"model.norm.weight": torch.full((64,), torch.nan)})
    return str(folder)


class Answer(NamedTuple):
    prompt: list[int]
    token_ids: list[int]
    route: str


@dataclass
class Traffic:
    answers: list[Answer] = field(default_factory=list)
    health_statuses: list[int] = field(default_factory=list)

    def count_by_model(self, **models):
        """Return how many answers are each model's own. Any other answer fails the test."""
        counts = dict.fromkeys(models, 0)
        for prompt, token_ids, _ in self.answers:
            (name,) = [
                name
                for name, model in models.items()
                if token_ids == model.ref(prompt, NUM_ANSWER_TOKENS)
            ]
            counts[name] += 1
        return counts


@contextlib.contextmanager
def steady_traffic(server):
    """Stream answers and poll /health, from before the block until after it. None may fail."""
    traffic = Traffic()
    is_over = threading.Event()

    def ask(prompt):
        chunks = list(server.stream(prompt, NUM_ANSWER_TOKENS, ignore_eos=True))
        assert "error" not in chunks[-1], chunks[-1]
        route = chunks[-1]["meta_info"]["route"]
        traffic.answers.append(Answer(prompt, streamed_ids(chunks), route))

    def keep_asking():
        for prompt in itertools.cycle(PROMPTS):
            if is_over.wait(_PAUSE_S):
                return
            ask(prompt)

    def keep_probing():
        while not is_over.wait(_PAUSE_S):
            traffic.health_statuses.append(server.http.get("/health").status_code)

    for prompt in PROMPTS:
        ask(prompt)
    with ThreadPoolExecutor(_NUM_CLIENTS + 1) as threads:
        clients = [threads.submit(keep_asking) for _ in range(_NUM_CLIENTS)]
        clients.append(threads.submit(keep_probing))
        try:
            yield traffic
        finally:
            is_over.set()
    for client in clients:
        client.result()
    for prompt in PROMPTS:
        ask(prompt)
    print(f"{len(traffic.answers)} answers, {len(traffic.health_statuses)} probes of /health")
