"""The load balancer weighs each worker's load against what it has cached."""

import pytest

from splitflash.router.dispatch.balancer import LoadBalancer
from tests.support.rig import random_prompt


class Workers:
    """Holds a balancer and its workers, which the tests know by their indexes."""

    def __init__(self, policy, num_workers=3, num_pages=100, num_states=0):
        self.balancer = LoadBalancer(policy, page_size=16)
        self.loads = [self.balancer.add_worker(num_pages, num_states) for _ in range(num_workers)]

    def choose(self, prompt, cache_salt="", computes_prompt=True):
        load = self.balancer.choose(self.loads, prompt, cache_salt, computes_prompt=computes_prompt)
        return self.loads.index(load)


def test_a_conversation_stays_with_its_pages_until_that_worker_is_busy():
    workers = Workers("kv_aware")
    system_prompt = random_prompt(32)
    first = system_prompt + random_prompt(200, 0)
    second = system_prompt + random_prompt(200, 1)
    assert workers.choose(first) == 0
    assert workers.choose(second) == 1, "a shared system prompt is no reason to share a worker"

    assert workers.choose(second + random_prompt(50)) == 1
    assert workers.choose(first + random_prompt(50)) == 0
    assert workers.choose(first, cache_salt="other") == 2

    workers.loads[0].num_open_jobs = 2
    assert workers.choose(first) == 0
    assert workers.choose(first, computes_prompt=False) != 0, "fetching pages again costs little"
    workers.loads[1].num_pending_prompt_tokens = 5000
    assert workers.choose(second) != 1


@pytest.mark.parametrize(
    ("policy", "expected"), [("round_robin", [0, 1, 2, 0]), ("least_loaded", [1, 2, 1, 2])]
)
def test_the_plain_policies_ignore_the_cache(policy, expected):
    workers = Workers(policy)
    workers.loads[0].num_open_jobs = 1
    assert [workers.choose(random_prompt(200)) for _ in range(4)] == expected


def test_the_index_of_pages_is_bounded_and_forgets_a_removed_worker():
    num_workers = 4
    num_pages = 20
    workers = Workers("kv_aware", num_workers, num_pages)
    balancer = workers.balancer
    for seed in range(300):
        workers.choose(random_prompt(160, seed))
    assert len(balancer.worker_masks) == num_workers * num_pages

    balancer.remove_worker(workers.loads.pop(1))
    assert len(balancer.worker_masks) == (num_workers - 1) * num_pages
    new_worker = balancer.add_worker(num_pages)
    assert not any(mask & new_worker.bit for mask in balancer.worker_masks.values())


def test_a_hybrid_s_hit_counts_only_where_a_state_was_saved():
    workers = Workers("kv_aware", num_workers=2, num_states=3)
    shared = random_prompt(160)
    first, second, third = (shared + random_prompt(40, seed) for seed in range(3))
    assert workers.choose(first) == 0
    workers.loads[0].num_open_jobs = 1
    assert workers.choose(first + random_prompt(50)) == 0, "the next turn has a snapshot"
    assert workers.choose(second) == 1, "the shared pages have none"

    # Worker 1 sees the prompts fork, and saves a state there.
    assert workers.choose(third) == 1
    workers.loads[1].num_open_jobs = 2
    assert workers.choose(shared + random_prompt(41)) == 1

    # Three other prompts take the place of its snapshots, though its pages stay.
    for seed in range(3):
        workers.balancer.choose(
            workers.loads[1:], random_prompt(30, seed), "", computes_prompt=True
        )
    assert workers.choose(shared + random_prompt(42)) == 0
