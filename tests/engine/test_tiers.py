"""A prefix that comes back from a cache tier gives the cold run's tokens and drafts."""

import random
from unittest.mock import Mock

import pytest
import torch

from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS
from splitflash.engine.plan import PrefillChunk, StepPlan
from splitflash.engine.request import RequestStatus
from splitflash.engine.tiers.costs import TierCosts
from splitflash.errors import SetupError
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import model_variants
from tests.support.checkpoints import sliding_copy
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy
from tests.support.tiers import AGGREGATED, entries, on_disk, outcome, serve, tier_status

PAGE = 16
PROMPT = random_prompt(108)
DRAFT_WINDOW = {"speculative.window": 20}


@pytest.fixture(scope="module")
def models(tiny, hybrid, tmp_path_factory):
    """Give the settings of a model for each kind of pool."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("windowed", "sliding", "gemma4")}
    sliding_copy(tiny.target, folders["windowed"], 40, [0, 2])
    sliding_copy(tiny.target, folders["sliding"], 40, [0, 1, 2])
    model_variants.save(folders["gemma4"], "gemma4", sliding_window=40)
    windowed = {name: tiny.settings | {"model": str(folder)} for name, folder in folders.items()}
    return {"plain": tiny.settings, "hybrid": hybrid.settings} | windowed


def assert_restored_after_restart(settings, num_cached_tokens, **options):
    cold_rig, warm_rig = Rig(settings, **options), Rig(settings, **options)
    spies = DraftSpy(cold_rig), DraftSpy(warm_rig)
    cold, warm = serve(cold_rig, PROMPT), serve(warm_rig, PROMPT)
    assert outcome(warm) == outcome(cold)
    assert torch.equal(torch.cat(spies[0].of(cold)), torch.cat(spies[1].of(warm)))
    assert cold.prefill_stats.cached_tokens == 0
    assert warm.prefill_stats.cached_tokens == tier_status(warm_rig).hit_tokens == num_cached_tokens


def statuses(rig):
    return [request.status for request in rig.decode.scheduler.running]


@pytest.mark.parametrize("topology", [{}, AGGREGATED], ids=["1p1d", "aggregated"])
@pytest.mark.parametrize("model", ["plain", "windowed", "sliding", "gemma4", "hybrid"])
def test_a_restart_finds_a_prompt_that_was_never_evicted(models, tmp_path, model, topology):
    assert_restored_after_restart(models[model] | topology | on_disk(tmp_path), 96)


@pytest.mark.parametrize("family", ["eagle3", "mtp", "draft_model"])
def test_a_drafters_own_groups_come_back_with_the_targets(settings_for, tmp_path, family):
    assert_restored_after_restart(settings_for(family) | on_disk(tmp_path), 96)


@pytest.mark.parametrize("layout", ["unpaired", "dense"])
def test_draft_kv_that_is_never_cached_is_computed_for_its_window(tiny, tmp_path, layout):
    settings = tiny.settings | DRAFT_WINDOW | {"speculative.kv_layout": layout} | AGGREGATED
    assert_restored_after_restart(settings | on_disk(tmp_path), 80)


@pytest.mark.parametrize("model", ["plain", "hybrid"])
def test_each_rank_restores_its_own_heads(models, tmp_path, monkeypatch, model):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    settings = models[model] | on_disk(tmp_path) | {"prefill.tensor_parallel": 2}
    with Rig(settings, transport=NixlTransport) as rig:
        cold = serve(rig, PROMPT)
        # Decode has one rank, so what it has received is not what it would have computed.
        assert tier_status(rig, "decode").written_bytes == {}
    with Rig(settings, transport=NixlTransport) as rig:
        warm = serve(rig, PROMPT)
    assert (outcome(warm), warm.prefill_stats.cached_tokens) == (outcome(cold), 96)

    for file in entries(tmp_path)[::3]:  # some pages now lack one rank's part
        file.unlink()
    with Rig(settings, transport=NixlTransport) as rig:
        partial = serve(rig, PROMPT)
    assert outcome(partial) == outcome(cold) and partial.prefill_stats.cached_tokens < 96
    assert serve(Rig(models[model] | on_disk(tmp_path)), PROMPT).prefill_stats.cached_tokens == 0


@pytest.mark.parametrize(
    ("model", "topology", "num_cached_tokens"),
    [
        ("plain", {}, 144),  # prefill loads the answer's pages, which decode has saved
        ("windowed", {}, 144),
        ("windowed", AGGREGATED, 144),
        ("hybrid", AGGREGATED, 144),
        ("hybrid", {}, 96),  # decode takes no snapshots after a hand-off
    ],
)
def test_a_next_turn_resumes_from_the_answer(models, tmp_path, model, topology, num_cached_tokens):
    settings = models[model] | topology
    answer = serve(Rig(settings | on_disk(tmp_path)), PROMPT, 45).tokens
    history = PROMPT + answer + random_prompt(9)
    turn = serve(Rig(settings | on_disk(tmp_path)), history)
    assert outcome(turn) == outcome(serve(Rig(settings), history))
    assert turn.prefill_stats.cached_tokens == num_cached_tokens


@pytest.mark.parametrize("model", ["windowed", "hybrid"])
def test_kv_whose_window_or_state_is_gone_is_a_miss(models, tmp_path, model):
    settings = models[model] | AGGREGATED | on_disk(tmp_path)
    rig = Rig(settings)
    cold = serve(rig, PROMPT)
    page_hashes = rig.decode.scheduler.kv_cache.managers["full"].prefix_cache.entries
    kv_names = {rig.ranks["decode"][0].store._key("full", each).hex() for each in page_hashes}
    for file in entries(tmp_path):
        if file.stem not in kv_names:
            file.unlink()
    assert entries(tmp_path)
    rig = Rig(settings)
    warm = serve(rig, PROMPT)
    assert (outcome(warm), warm.prefill_stats.cached_tokens) == (outcome(cold), 0)
    assert tier_status(rig).loaded_bytes == {}


def test_pages_without_draft_kv_are_not_saved(tiny, tmp_path):
    serve(Rig(tiny.settings | on_disk(tmp_path) | {"transfer.draft_kv": "off"}), PROMPT)
    warm = serve(Rig(tiny.settings | on_disk(tmp_path) | AGGREGATED), PROMPT)
    assert warm.prefill_stats.cached_tokens == 0


@pytest.mark.parametrize("model", ["plain", "windowed", "hybrid"])
def test_conversations_of_four_times_the_pool_compute_under_half_the_tokens(
    models, tmp_path, model
):
    def converse(settings):
        rig = Rig(settings | AGGREGATED | {"kv_cache.max_tokens": 256}, checked=False)
        histories = [random_prompt(80, seed) for seed in range(8)]
        outcomes = []
        num_computed = 0
        for turn in range(4):
            for index, history in enumerate(histories):
                result = rig.generate(history, 8)
                outcomes.append(outcome(result))
                num_computed += len(history) - result.prefill_stats.cached_tokens
                histories[index] = history + result.tokens + random_prompt(4, turn)
        return outcomes, num_computed

    expected, without_tier = converse(models[model])
    outcomes, with_tier = converse(models[model] | on_disk(tmp_path))
    assert outcomes == expected
    assert with_tier < without_tier / 2


@pytest.mark.parametrize(
    "seed", [0, 1, 5, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 30))]
)
def test_lagging_tiers_aborts_and_preemptions_change_no_answer(models, tmp_path, seed):
    """Each thread lags at random, files vanish, and the pools and the budget are far too small."""
    rng = random.Random(seed)
    settings = models[["plain", "windowed", "hybrid"][seed % 3]] | {"scheduler.prefill_chunk": 40}
    prefixes = [random_prompt(70, index) for index in range(4)]
    prompts = [prefix + random_prompt(length) for prefix in prefixes for length in (3, 30)]
    alone = Rig(settings | AGGREGATED | {"kv_cache.prefix_reuse": False}, checked=False)
    expected = [alone.generate(prompt, 30).tokens for prompt in prompts]

    tight = {
        "kv_cache.max_tokens": 256,
        "kv_cache.max_states": 4,
        "scheduler.overlap": seed % 4 == 1,
    }
    topology = AGGREGATED if seed % 2 else {}
    rig = Rig(settings | tight | topology | on_disk(tmp_path, gib=0.0005), seed=seed)
    kept = []
    for _ in range(40):
        index = rng.randrange(len(prompts))
        result = rig.submit(prompts[index], 30, local=rng.random() < 0.3)
        for _ in range(rng.randrange(25)):
            rig.tick()
        if rng.random() < 0.2:
            rig.abort(result)
        else:
            kept.append((result, expected[index]))
        if rng.random() < 0.3 and entries(tmp_path):
            rng.choice(entries(tmp_path)).write_bytes(b"cut")
    rig.finish(*(result for result, _ in kept))
    rig.assert_clean()
    assert [result.tokens for result, _ in kept] == [tokens for _, tokens in kept]
    assert sum(tier_status(rig, role).hit_tokens for role in rig.workers) > 0


def test_a_request_that_is_aborted_as_it_loads_keeps_its_pages_until_the_load_ends(tiny, tmp_path):
    settings = tiny.settings | AGGREGATED | on_disk(tmp_path)
    cold = serve(Rig(settings), PROMPT)
    rig = Rig(settings)
    rig.paused_tier_threads.add("loader")
    aborted = rig.submit(PROMPT, 20)
    rig.until(lambda: statuses(rig) == [RequestStatus.LOADING])
    assert rig.decode.status().waiting == 1

    other = random_prompt(50)
    assert rig.generate(other, 20).tokens == tiny.ref(other, 20)  # nobody waits for the load
    rig.abort(aborted)
    rig.until(lambda: not statuses(rig) and not tier_status(rig).unsaved_pages)
    assert rig.decode.status().pages_in_use == 6
    rig.paused_tier_threads.clear()
    rig.assert_clean()
    again = serve(rig, PROMPT)
    assert (outcome(again), again.prefill_stats.cached_tokens) == (outcome(cold), 96)
    assert aborted.outputs == [] and tier_status(rig).hit_tokens == 0


def test_a_loading_request_is_preempted_only_once_loaded_and_resumes_from_the_tier(tiny, tmp_path):
    settings = tiny.settings | AGGREGATED | on_disk(tmp_path) | {"kv_cache.max_tokens": 192}
    serve(Rig(settings), PROMPT)
    rig = Rig(settings)
    rig.paused_tier_threads.add("loader")
    short = random_prompt(10)
    first, second = rig.submit(short, 170), rig.submit(PROMPT, 20)
    rig.until(lambda: rig.decode.scheduler._is_short_of_pages)
    assert statuses(rig)[1] is RequestStatus.LOADING and not rig.decode.status().preemptions

    rig.paused_tier_threads.clear()
    rig.finish(first, second)
    rig.assert_clean()
    assert (first.tokens, second.tokens) == (tiny.ref(short, 170), tiny.ref(PROMPT, 20))
    assert rig.decode.status().preemptions and second.prefill_stats.cached_tokens == 96


def test_a_stored_prompt_that_finds_no_room_is_not_looked_over_at_every_step(tiny, tmp_path):
    settings = tiny.settings | AGGREGATED | on_disk(tmp_path) | {"kv_cache.max_tokens": 192}
    cold = serve(Rig(settings), PROMPT)
    rig = Rig(settings)
    kv_cache = rig.decode.scheduler.kv_cache
    first = rig.submit(random_prompt(100), 80)
    rig.until(lambda: first.tokens and not tier_status(rig).unsaved_pages)
    kv_cache.reserve = Mock(wraps=kv_cache.reserve)
    (second,) = rig.finish(rig.submit(PROMPT, 20))
    assert (outcome(second), second.prefill_stats.cached_tokens) == (outcome(cold), 96)
    assert kv_cache.reserve.call_count == 2 and len(first.trace) > 10


def test_a_slow_writer_pins_one_batch_and_drops_what_is_evicted_meanwhile(tiny, tmp_path):
    settings = tiny.settings | AGGREGATED | on_disk(tmp_path) | {"kv_cache.max_tokens": 24 * PAGE}
    rig = Rig(settings)
    rig.paused_tier_threads.add("saver")
    cold = rig.generate(PROMPT, 20)
    for seed in range(1, 8):
        rig.generate(random_prompt(200, seed), 2)
    assert rig.decode.status().pages_in_use == 3
    assert tier_status(rig).unsaved_pages <= 3 + 24

    rig.paused_tier_threads.clear()
    rig.assert_clean()
    assert tier_status(rig).dropped_pages > 0 and tier_status(rig).unsaved_pages == 0
    warm = serve(Rig(settings), PROMPT)
    assert (outcome(warm), warm.prefill_stats.cached_tokens) == (outcome(cold), 3 * PAGE)


def test_an_idle_worker_gives_its_tiers_no_work(tiny, tmp_path):
    rig = Rig(tiny.settings | on_disk(tmp_path))
    serve(rig, PROMPT)
    rig.paused_tier_threads |= {"searcher", "loader", "saver"}
    for _ in range(5):
        rig.tick()
    assert not any(each.queue for role in rig.tier_threads.values() for each in role.values())


def test_prefill_and_decode_write_each_page_once(tiny, tmp_path):
    rig = Rig(tiny.settings | on_disk(tmp_path))
    for _ in range(2):
        serve(rig, PROMPT, 45)
    page_bytes = rig.ranks["decode"][0].store.page_bytes("full")
    written = [tier_status(rig, role).written_bytes["disk"] // page_bytes for role in rig.workers]
    assert written == [6, 3] and len(entries(tmp_path)) == 9


def test_the_budget_evicts_the_oldest_prompt_from_its_end_and_spares_one_in_use(tiny, tmp_path):
    settings = tiny.settings | AGGREGATED
    hot, old, new = (random_prompt(100, seed) for seed in range(3))
    serve(Rig(settings | on_disk(tmp_path)), hot, 2)
    settings |= on_disk(tmp_path, gib=16 * entries(tmp_path)[0].stat().st_blocks * 512 / 2**30)
    rig = Rig(settings)
    for prompt in (hot, old, hot, new):  # the second `hot` needs nothing from the disk
        serve(rig, prompt, 2)
    assert len(entries(tmp_path)) == 16
    rig = Rig(settings)
    results = rig.finish(*(rig.submit(prompt, 2) for prompt in (hot, old, new)))
    assert [result.prefill_stats.cached_tokens for result in results] == [96, 64, 96]


def test_a_tier_that_is_slower_than_computing_is_passed_over_and_later_tried_again(tiny, tmp_path):
    settings = tiny.settings | AGGREGATED | on_disk(tmp_path)
    prompts = [random_prompt(100, seed) for seed in range(3)]
    cold_rig = Rig(settings)
    for prompt in prompts:
        serve(cold_rig, prompt, 2)

    rig = Rig(settings)
    costs = rig.decode.engine.tiers.costs
    page_bytes = rig.ranks["decode"][0].store.page_bytes("full")
    chunk = PrefillChunk(0, 0, (1,) * PAGE, False, False)
    TierCosts.record_step(costs, StepPlan(chunks=(chunk,)), seconds=10)
    costs.record_load("disk", page_bytes, seconds=9)
    assert serve(rig, prompts[0], 2).prefill_stats.cached_tokens == 96
    costs.record_load("disk", page_bytes, seconds=1000)
    assert serve(rig, prompts[1], 2).prefill_stats.cached_tokens == 0
    rig.now += 60
    assert serve(rig, prompts[2], 2).prefill_stats.cached_tokens == 96
    assert (tier_status(rig).hit_tokens, tier_status(rig).declined_tokens) == (192, 96)


@pytest.mark.parametrize("model", ["plain", "hybrid"])
def test_an_accelerator_gets_evicted_pages_back_from_host_memory(models, tmp_path, model):
    small = {"kv_cache.max_tokens": 160, "kv_cache.max_states": 3, "scheduler.max_running": 1}
    settings = models[model] | AGGREGATED | small | {"scheduler.overlap": True}
    rig = Rig(settings | on_disk(tmp_path) | {"kv_cache.host_gib": 0.01}, fast=ALL_FAST_PATHS)
    cold = serve(rig, PROMPT, 8)
    for seed in range(2):
        serve(rig, random_prompt(130, seed), 2)
    warm = serve(rig, PROMPT, 8)
    assert (outcome(warm), warm.prefill_stats.cached_tokens) == (outcome(cold), 96)
    status = tier_status(rig)
    assert list(status.loaded_bytes) == ["host"]
    assert status.written_bytes["disk"] == status.written_bytes["host"] == status.used_bytes["host"]


def test_a_host_tier_that_is_larger_than_the_hosts_memory_is_refused(tiny):
    with pytest.raises(SetupError, match=r"kv_cache.host_gib=65536 is more than this host's"):
        Rig(tiny.settings | AGGREGATED | {"kv_cache.host_gib": 65536}, fast=ALL_FAST_PATHS)


def test_the_host_tier_keeps_within_its_budget(tiny):
    small = {"kv_cache.max_tokens": 160, "scheduler.max_running": 1, "kv_cache.host_gib": 2**-12}
    rig = Rig(tiny.settings | AGGREGATED | small, fast=ALL_FAST_PATHS)
    for seed in range(5):
        serve(rig, random_prompt(130, seed), 1)
    status = tier_status(rig)
    assert 2**17 < status.used_bytes["host"] <= 2**18 < status.written_bytes["host"]
    hits = [serve(rig, random_prompt(130, seed), 1).prefill_stats.cached_tokens for seed in (3, 0)]
    assert hits[0] > 64 and hits[1] == 0
