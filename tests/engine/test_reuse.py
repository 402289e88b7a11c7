"""Prefix caching, preemption, padding and overlap change no token and no draft."""

import dataclasses

import pytest
import torch

from splitflash.engine.plan import DecodeItem, DraftLength
from tests.support.checkpoints import BLOCK
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy, on_each_plan

PAGE = 16
WINDOW = {"speculative.window": 20}
LAYOUTS = {
    "paired": {},
    "paired-aggregated": {"prefill.replicas": 0},
    "unpaired": {"speculative.kv_layout": "unpaired"},
    "unpaired-window": WINDOW | {"speculative.kv_layout": "unpaired"},
    "dense-ring": WINDOW | {"speculative.kv_layout": "dense", "prefill.replicas": 0},
}


def outcome(result):
    return result.tokens, result.trace


@pytest.mark.parametrize(
    ("name", "cached"),
    [
        ("paired", 96),
        ("paired-aggregated", 96),
        ("unpaired", 0),
        ("unpaired-window", 80),
        ("dense-ring", 80),
    ],
)
def test_a_reused_prefix_drafts_as_a_new_one(tiny, name, cached):
    settings = tiny.settings | LAYOUTS[name]
    prefix = random_prompt(100)
    cold = Rig(settings)
    warm = Rig(settings)
    spies = DraftSpy(cold), DraftSpy(warm)
    warm.generate(prefix + random_prompt(9), 20)
    warm.finish(*(warm.submit(random_prompt(60, seed), 20) for seed in range(4)))
    fresh, reused = (rig.generate(prefix + random_prompt(11), 30) for rig in (cold, warm))
    assert outcome(reused) == outcome(fresh)
    assert torch.equal(torch.cat(spies[0].of(fresh)), torch.cat(spies[1].of(reused)))
    assert (fresh.prefill_stats.cached_tokens, reused.prefill_stats.cached_tokens) == (0, cached)


def test_transferred_is_not_cached_and_decode_pulls_only_what_it_lacks(tiny):
    rig = Rig(tiny.settings)
    prompt = random_prompt(4 * PAGE)
    first = rig.generate(prompt, 5).prefill_stats
    second = rig.generate(prompt, 5).prefill_stats
    salted = [rig.generate(prompt, 5, cache_salt="tenant").prefill_stats for _ in range(2)]
    assert [o.cached_tokens for o in (first, second, *salted)] == [0, 3 * PAGE, 0, 3 * PAGE]
    assert (first.target_bytes, first.draft_bytes) == (
        4 * second.target_bytes,
        4 * second.draft_bytes,
    )
    assert salted[0].target_bytes == first.target_bytes


def test_the_next_turn_reuses_the_answer_where_it_was_decoded(tiny):
    rig = Rig(tiny.settings | {"prefill.replicas": 0})
    prompt = random_prompt(20)
    history = prompt + rig.generate(prompt, 50).tokens + random_prompt(5)
    turn = rig.generate(history, 20)
    assert turn.prefill_stats.cached_tokens == 4 * PAGE
    assert outcome(turn) == outcome(Rig(tiny.settings).generate(history, 20))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_short_pools_preempt_and_never_fall_back(tiny, name, overlap):
    settings = tiny.settings | LAYOUTS[name] | {"scheduler.overlap": overlap}
    prompts = [random_prompt(40, seed) for seed in range(8)]
    roomy = Rig(settings)
    rig = Rig(settings | {"kv_cache.max_tokens": int(2.5 * 128)})
    results = rig.finish(*(rig.submit(prompt, 88) for prompt in prompts))
    assert list(map(outcome, results)) == [outcome(roomy.generate(p, 88)) for p in prompts]
    assert rig.decode.status().preemptions > 0
    rig.assert_clean(fallbacks=0)


@pytest.mark.parametrize("name", ["paired", "paired-aggregated"])
def test_shared_pages_are_never_written(tiny, name):
    settings = {"scheduler.overlap": True, "scheduler.pad_batches": True}
    rig = Rig(tiny.settings | LAYOUTS[name] | settings, seed=0)
    prefix = random_prompt(3 * PAGE)
    rig.generate([*prefix, 9], 2)
    shared = []
    for worker in rig.workers.values():
        prefix_cache = worker.scheduler.kv_cache.managers["full"].prefix_cache
        for page_id, _ in prefix_cache.entries.values():
            for cache in worker.engine.runner.caches.values():
                shared.append((cache, page_id, cache[page_id].clone()))
    num_groups = len(rig.decode.engine.runner.caches)
    assert len(shared) == len(prefix) // PAGE * num_groups * len(rig.workers)
    ends = [edge + offset for edge in (2 * PAGE, 3 * PAGE) for offset in range(-BLOCK, BLOCK + 1)]
    prompts = [(prefix + random_prompt(BLOCK))[:end] for end in ends]
    results = rig.finish(*(rig.submit(prompt, 12) for prompt in prompts))
    assert [result.tokens for result in results] == [tiny.ref(prompt, 12) for prompt in prompts]
    assert all(result.prefill_stats.cached_tokens for result in results)
    assert all(torch.equal(cache[page], before) for cache, page, before in shared)


@pytest.mark.parametrize("name", ["paired-aggregated", "unpaired-window", "dense-ring"])
def test_padding_writes_only_the_scratch_page(tiny, name):
    """A twin without padding must end with the same bytes everywhere else."""
    rigs = [
        Rig(tiny.settings | LAYOUTS[name] | {"scheduler.pad_batches": pad}) for pad in (True, False)
    ]
    runner = rigs[0].decode.engine.runner
    padded = []
    on_each_plan(rigs[0].decode, lambda plan: padded.append(plan.num_padding > 0))
    for tick in range(500):
        for rig in rigs:
            if tick % 7 == 0:
                rig.submit(random_prompt(3 + tick % 30, tick), 30 + tick % 70)
            rig.tick()
        assert runner.slots.num_computed_tokens[runner.slots.padding_slot] == 0
    assert sum(padded) > 200
    for group, cache in runner.caches.items():
        twin = rigs[1].decode.engine.runner.caches[group]
        assert torch.equal(cache[1:].view(torch.int32), twin[1:].view(torch.int32))


def test_arrivals_decodes_and_padding_can_share_one_overlapped_step(tiny):
    rig = Rig(tiny.settings | {"scheduler.overlap": True, "scheduler.pad_batches": True})
    plain = Rig(tiny.settings)
    engine = rig.decode.engine
    mixed = []

    def note_if_mixed(plan):
        arrivals = {request.slot for request in plan.new_requests}
        running = {item.slot for item in plan.decodes} - arrivals
        mixed.append(arrivals and running and plan.num_padding and len(engine._in_flight) == 2)

    on_each_plan(rig.decode, note_if_mixed)
    for seed in range(12):
        rig.submit(random_prompt(10 + seed), 60)
        for _ in range(4):
            rig.tick()
    for result in rig.finish(*rig.results.values()):
        assert outcome(result) == outcome(plain.generate(result.job.prompt_token_ids, 60))
    assert any(mixed)


@pytest.mark.parametrize("name", ["unpaired-window", "dense-ring"])
def test_a_window_bounds_draft_memory(tiny, name):
    rig = Rig(tiny.settings | LAYOUTS[name])
    held = []
    pool = rig.decode.engine.spec.cache.pool_of["draft"].name
    result = rig.submit(random_prompt(200), 300)
    while not result.finish_reason:
        rig.tick()
        held += [request.held_pages[pool] for request in rig.decode.scheduler.running]
    assert max(map(len, held)) <= 3
    assert len({page for pages in held for page in pages}) <= 3


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_decode_without_its_pages_is_an_error_and_writes_nothing(tiny, name):
    rig = Rig(tiny.settings | LAYOUTS[name] | {"speculative.num_speculative_tokens": 1})
    result = rig.submit(random_prompt(5), 40)
    runner = rig.decode.engine.runner
    rig.until(lambda: len(result.tokens) > 1)
    before = {group: cache.clone() for group, cache in runner.caches.items()}
    step = rig.decode.scheduler.plan(lambda batch_size: DraftLength(1))
    # The anchor and its one draft would fit the page. The whole draft block would not.
    too_far = DecodeItem(step.plan.decodes[0].slot, max_start=PAGE - 2)
    with pytest.raises(RuntimeError, match="would write 18 positions"):
        runner.run(dataclasses.replace(step.plan, decodes=(too_far,)))
    for group, cache in runner.caches.items():
        assert torch.equal(cache.view(torch.int32), before[group].view(torch.int32))
