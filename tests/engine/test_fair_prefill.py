"""A short prompt does not wait out a long one, none starves, and waiting counts as queueing."""

import pytest

from tests.support.rig import Rig, random_prompt
from tests.support.spies import on_each_plan

BUDGET = 32
SMALL_STEPS = {"scheduler.max_batch_tokens": BUDGET, "kv_cache.prefix_reuse": False}
TOPOLOGIES = pytest.mark.parametrize("topology", [{}, {"prefill.replicas": 0}], ids=["1P1D", "1D"])


def record_chunks(rig):
    """Return a list that gets each step's number of prompt tokens. Every token takes a second."""
    steps = []

    def record(plan):
        if num_tokens := sum(len(chunk.token_ids) for chunk in plan.chunks):
            steps.append(num_tokens)
            rig.now += num_tokens

    on_each_plan(rig.prefill or rig.decode, record)
    return steps


def make_rig(tiny, settings):
    return Rig(tiny.settings | SMALL_STEPS | {"transfer.timeout_s": 1e6} | settings)


@TOPOLOGIES
def test_a_short_prompt_has_its_first_token_in_the_next_step(tiny, topology):
    rig = make_rig(tiny, topology)
    steps = record_chunks(rig)
    long = rig.submit(random_prompt(10 * BUDGET), 2)
    rig.until(lambda: steps)
    short = rig.submit(random_prompt(4), 2)
    rig.until(lambda: short.outputs)
    assert len(steps) <= 6
    assert short.prefill_stats.queue_s + short.prefill_stats.prefill_s <= 2 * BUDGET

    rig.finish(long, short)
    assert len(steps) == 11
    for result in (long, short):
        assert result.tokens == tiny.ref(result.job.prompt_token_ids, 2)
    rig.assert_clean()


def test_a_long_prompt_keeps_half_of_each_step_under_a_flood_of_short_ones(tiny):
    rig = make_rig(tiny, {"prefill.replicas": 0})
    steps = record_chunks(rig)
    long = rig.submit(random_prompt(5 * BUDGET), 1)
    flood = [rig.submit(random_prompt(8, seed), 1) for seed in range(40)]
    rig.until(lambda: long.outputs)
    assert len(steps) <= 11
    assert not all(result.outputs for result in flood)


def test_prompts_of_one_length_end_in_the_order_of_their_arrival(tiny):
    rig = make_rig(tiny, {"prefill.replicas": 0})
    record_chunks(rig)
    results = rig.finish(*(rig.submit(random_prompt(2 * BUDGET, seed), 1) for seed in range(3)))
    timings = [(result.prefill_stats.queue_s, result.prefill_stats.prefill_s) for result in results]
    assert timings == [(0, 64), (64, 64), (128, 64)]


@TOPOLOGIES
def test_time_behind_another_prompt_is_queueing_and_shows_as_waiting(tiny, topology):
    rig = make_rig(tiny, topology)
    steps = record_chunks(rig)
    first, second = (rig.submit(random_prompt(3 * BUDGET, seed), 2) for seed in range(2))
    rig.until(lambda: len(steps) == 2)
    status = (rig.prefill or rig.decode).status()
    assert (status.running, status.waiting) == (1, 1)

    rig.finish(first, second)
    assert first.prefill_stats.prefill_s == second.prefill_stats.prefill_s == 3 * BUDGET
    assert second.prefill_stats.queue_s - first.prefill_stats.queue_s >= 3 * BUDGET


def test_short_prompts_pass_one_that_lacks_pages_but_only_up_to_its_length(tiny):
    rig = make_rig(tiny, {"prefill.replicas": 0, "kv_cache.max_tokens": 256})
    holder = rig.submit(random_prompt(130), 80)
    rig.until(lambda: holder.outputs)
    blocked = rig.submit(random_prompt(140), 1)
    short = [rig.submit(random_prompt(20, seed), 1) for seed in range(10)]
    rig.until(lambda: len(holder.tokens) > 70)
    assert not blocked.outputs
    assert [bool(result.outputs) for result in short] == [True] * 6 + [False] * 4
    rig.finish(blocked, *short)
    rig.assert_clean()


@TOPOLOGIES
@pytest.mark.parametrize("max_running", [1, 8], ids=["admission", "chunks"])
def test_a_lower_priority_value_is_served_first(tiny, topology, max_running):
    rig = make_rig(tiny, topology | {"scheduler.max_running": max_running})
    priorities = [5, 0, -3, 0]
    # The most urgent prompt is the longest, so that only its priority can put it first.
    results = [
        rig.submit(random_prompt(2 * BUDGET - priority, seed), 2, priority=priority)
        for seed, priority in enumerate(priorities)
    ]
    rig.finish(*results)
    first_outputs = [result.outputs[0] for result in results]
    order = sorted(range(4), key=lambda index: rig.sent.index(first_outputs[index]))
    assert order == [2, 1, 3, 0]


def test_the_request_with_the_highest_priority_value_is_preempted_first(tiny):
    rig = make_rig(tiny, {"prefill.replicas": 0, "kv_cache.max_tokens": 160})
    older = rig.submit(random_prompt(10), 120, priority=1)
    rig.until(lambda: older.outputs)
    urgent = rig.submit(random_prompt(11), 120)
    rig.until(lambda: rig.decode.scheduler.num_preemptions)
    assert [request.job.id for request in rig.decode.scheduler.waiting] == [older.job.id]
    for result in rig.finish(older, urgent):
        assert result.tokens == tiny.ref(result.job.prompt_token_ids, 120)


def test_kv_usage_is_reported_for_each_cache_group(tiny):
    settings = {"speculative.kv_layout": "unpaired", "speculative.page_size": 64}
    rig = make_rig(tiny, settings | {"prefill.replicas": 0, "kv_cache.page_size": 16})
    result = rig.submit(random_prompt(100), 9)
    rig.until(lambda: result.outputs)
    usage = rig.decode.status().cache_groups
    assert {group: pages.pages_in_use for group, pages in usage.items()} == {
        "target": 7,
        "draft": 2,
    }
