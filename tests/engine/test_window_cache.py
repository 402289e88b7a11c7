"""A window pool that is much smaller than the full pool still serves the hits that are likely."""

import logging

import pytest

from splitflash.engine.cache import pool_managers
from splitflash.engine.request import Request
from splitflash.messages import Job
from tests.support.checkpoints import sliding_copy
from tests.support.rig import Rig, random_prompt

PAGE = 16
WINDOW = 40
POOL = f"window_{WINDOW}"
TAIL = 2 * PAGE


@pytest.fixture(scope="module")
def sliding(tiny, tmp_path_factory):
    return sliding_copy(tiny.target, tmp_path_factory.mktemp("sliding"), WINDOW, [0, 2])


@pytest.fixture
def start(tiny, sliding, monkeypatch):
    """Give a function that starts a rig whose window pool is shorter than a long prompt."""
    monkeypatch.setattr(pool_managers, "_PROMPT_TAIL_TOKENS", TAIL)  # in scale with the window
    settings = tiny.settings | {
        "model": sliding.model,
        "speculative.model": "none",
        "prefill.replicas": 0,
        "kv_cache.max_tokens": 512 * PAGE,
        "kv_cache.max_window_tokens": 32 * PAGE,
        "scheduler.prefill_chunk": 4 * PAGE,
    }

    def start(more=None, num_earlier_requests=8):
        rig = Rig(settings | (more or {}), checked=False)
        # A server that has run for a while has no free pages, only cached ones.
        for seed in range(num_earlier_requests):
            rig.generate(random_prompt(4 * PAGE, seed), 2)
        return rig

    return start


def num_cached_tokens(rig, prompt):
    return rig.generate(prompt, 2).prefill_stats.cached_tokens


def serve_long_prompt(rig, seed=0):
    """Slide more pages through the window pool than it has."""
    rig.generate(random_prompt(38 * PAGE, seed), 2)


@pytest.mark.parametrize("num_earlier_requests", [0, 8])
def test_long_prompts_do_not_evict_the_end_of_a_conversation(start, num_earlier_requests):
    rig = start(num_earlier_requests=num_earlier_requests)
    prompt = random_prompt(100)
    # The window at the last page boundary reaches one page further back than the last token's.
    history = prompt + rig.generate(prompt, 7 * PAGE + 10).tokens
    serve_long_prompt(rig, seed=0)
    serve_long_prompt(rig, seed=1)
    assert num_cached_tokens(rig, history + random_prompt(20)) == 13 * PAGE


def test_a_long_prompt_does_not_evict_a_document_that_gets_another_question(start):
    rig = start()
    document = random_prompt(10 * PAGE)
    rig.generate(document + random_prompt(TAIL), 50)
    serve_long_prompt(rig)
    assert num_cached_tokens(rig, document + random_prompt(20)) == len(document)


def test_a_system_prompt_is_kept_once_two_prompts_have_parted_there(start):
    rig = start()
    system_prompt = random_prompt(10 * PAGE)
    hits = []
    for seed in range(4):
        hits.append(num_cached_tokens(rig, system_prompt + random_prompt(10 * PAGE, seed + 1)))
        serve_long_prompt(rig, seed)
    assert hits == [0, 0, len(system_prompt), len(system_prompt)]

    # This prompt parts from the last one later than that, at a window that is gone.
    longer_match = random_prompt(10 * PAGE, seed=4)[: 5 * PAGE] + random_prompt(5 * PAGE)
    assert num_cached_tokens(rig, system_prompt + longer_match) == len(system_prompt)
    serve_long_prompt(rig, seed=4)
    assert num_cached_tokens(rig, system_prompt + random_prompt(20)) == len(system_prompt)


@pytest.mark.parametrize("prefill_replicas", [0, 1])
def test_a_hit_whose_window_was_evicted_ends_at_an_earlier_one(start, sliding, prefill_replicas):
    rig = start({"prefill.replicas": prefill_replicas, "kv_cache.max_tokens": 80 * PAGE})
    managers = (rig.prefill or rig.decode).scheduler.kv_cache.managers
    assert managers[POOL].spec.cached_window_interval == 15 * PAGE
    document = random_prompt(38 * PAGE)
    rig.generate(document, 2)
    serve_long_prompt(rig, seed=1)
    assert managers["full"].longest_hit(Request(Job("", document, 1)), 25 * PAGE) == 25 * PAGE

    prompt = document[: 25 * PAGE] + random_prompt(20)
    result = rig.generate(prompt, 10)
    assert result.prefill_stats.cached_tokens == 15 * PAGE
    assert result.tokens == sliding.ref(prompt, 10)
    rig.assert_clean()


def test_requests_that_outgrow_the_window_pool_together_all_finish(start, sliding):
    """Leases, look-ahead and preemption all meet in the smallest pool that is accepted."""
    rig = start({"prefill.replicas": 1, "kv_cache.max_window_tokens": 14 * PAGE})
    prompts = [random_prompt(length) for length in (5, 6, 7, 8, 9, 10, 300, 400)]
    results = rig.finish(*(rig.submit(prompt, 45) for prompt in prompts))
    rig.assert_clean()
    assert [result.tokens for result in results] == [sliding.ref(p, 45) for p in prompts]
    assert rig.decode.status().preemptions > 0


def test_the_log_and_the_status_say_what_each_pool_holds(start, caplog):
    with caplog.at_level(logging.INFO, "splitflash.assembly.worker"):
        rig = start()
    assert f"pool {POOL} holds 512 tokens of target_{POOL}, in 0.3 MiB" in caplog.text
    assert "pool full holds 8192 tokens of target, in 2.0 MiB" in caplog.text
    status = rig.decode.status()
    groups = {name: (usage.pool, usage.pages_total) for name, usage in status.cache_groups.items()}
    assert groups == {f"target_{POOL}": (POOL, 32), "target": ("full", 512)}
    assert status.pages_total == 512  # the router sizes its guess of the prefix cache by this
