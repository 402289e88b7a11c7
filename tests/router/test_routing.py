import pytest

from splitflash.router.dispatch.routing import Routing
from tests.support.rig import random_prompt


def fleet(policy, count=3, pages=100):
    routing = Routing(policy, page_size=16)
    workers = [routing.add(pages) for _ in range(count)]

    def choose(prompt, salt="", computes=True):
        return workers.index(routing.choose(workers, prompt, salt, computes=computes))

    return routing, workers, choose


def test_a_conversation_stays_with_its_pages_until_that_worker_is_busy():
    _, workers, choose = fleet("kv_aware")
    system = random_prompt(32)
    first, second = (system + random_prompt(200, seed) for seed in range(2))
    assert [choose(first), choose(second)] == [0, 1], "a shared system prompt is no reason to crowd"
    assert [choose(second + random_prompt(50)), choose(first + random_prompt(50))] == [1, 0]
    assert choose(first, salt="other") == 2
    workers[0].streams = 2
    assert choose(first) == 0
    assert choose(first, computes=False) != 0, "fetching pages again costs little"
    workers[1].backlog = 5000
    assert choose(second) != 1


@pytest.mark.parametrize(
    ("policy", "expected"), [("round_robin", [0, 1, 2, 0]), ("least_loaded", [1, 2, 1, 2])]
)
def test_the_plain_policies_ignore_the_cache(policy, expected):
    _, workers, choose = fleet(policy)
    workers[0].streams = 1
    assert [choose(random_prompt(200)) for _ in range(4)] == expected


def test_the_index_is_bounded_and_forgets_a_lost_worker():
    routing, workers, choose = fleet("kv_aware", count=4, pages=20)
    for seed in range(300):
        choose(random_prompt(160, seed))
    assert len(routing.holders) == 4 * 20
    routing.remove(workers.pop(1))
    assert len(routing.holders) == 3 * 20
    newcomer = routing.add(20)
    assert not any(bits & newcomer.bit for bits in routing.holders.values())
