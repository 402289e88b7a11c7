"""Draft KV goes missing, or a write lands in the wrong row."""

import random

import pytest
import torch

from tests.support.checkpoints import BLOCK
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

PAGE = 16
AGGREGATED = {"prefill.replicas": 0}
WINDOW = {"speculative.window": 24}
DEPLOYMENTS = {
    "aggregated": AGGREGATED,
    "1P1D": {},
    "no-drafter": {"speculative.model": "none"},
    "draft-kv-off": {"transfer.draft_kv": "off"},
    "overlap-padded": {"scheduler.overlap": True, "scheduler.pad_batches": True},
    "unpaired": {"speculative.kv_layout": "unpaired", "speculative.page_size": 32},
    "window-transfer": WINDOW | {"transfer.draft_kv": "window"},
    "dense-ring": AGGREGATED | WINDOW | {"speculative.kv_layout": "dense"},
    "generation-only": {"prefill.speculative.model": "none"},
}


def run_all(settings, prompts, count=32):
    rig = Rig(settings)
    spy = DraftSpy(rig)
    results = rig.finish(*(rig.submit(prompt, count) for prompt in prompts))
    rig.assert_clean()
    return results, torch.cat([torch.cat(spy.of(result)) for result in results])


def test_the_hand_off_loses_nothing(tiny):
    prompts = [random_prompt(length) for length in (1, 5, 12, 16, 17, 40, 75, 200)]
    local, local_logits = run_all(tiny.settings | AGGREGATED, prompts)
    remote, remote_logits = run_all(tiny.settings, prompts)
    blind, _ = run_all(tiny.settings | {"transfer.draft_kv": "off"}, prompts)

    for results in (local, remote, blind):
        assert [result.tokens for result in results] == [tiny.ref(p, 32) for p in prompts]
    assert [result.trace for result in remote] == [result.trace for result in local]
    assert torch.equal(remote_logits, local_logits)
    assert [result.trace for result in blind] != [result.trace for result in local]
    assert {result.prefill_stats.route for result in (*remote, *blind)} == {"disaggregated"}
    assert all(result.prefill_stats.draft_bytes for result in remote)
    assert not any(result.prefill_stats.draft_bytes for result in blind)


@pytest.mark.parametrize(
    "name", ["aggregated", "1P1D", "unpaired", "window-transfer", "dense-ring"]
)
def test_chunk_size_changes_nothing(tiny, name):
    settings, prompt = tiny.settings | DEPLOYMENTS[name], random_prompt(3 * PAGE + 5)
    (whole,), logits = run_all(settings, [prompt])
    for chunk in (1, 7, PAGE):
        (result,), chunked = run_all(settings | {"scheduler.prefill_chunk": chunk}, [prompt])
        assert (result.tokens, result.trace) == (whole.tokens, whole.trace)
        assert torch.equal(chunked, logits)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_every_prompt_length_on_a_dirty_pool(tiny, name):
    """The pool starts as NaN, and is so small that it is soon all old data."""
    rig = Rig(tiny.settings | DEPLOYMENTS[name] | {"kv_cache.max_tokens": 12 * PAGE})
    prompts = [random_prompt(length) for length in range(1, 3 * PAGE + BLOCK + 1)]
    results = rig.finish(*(rig.submit(prompt, 10) for prompt in prompts))
    assert [result.tokens for result in results] == [tiny.ref(prompt, 10) for prompt in prompts]
    rig.assert_clean()


@pytest.mark.parametrize("name", DEPLOYMENTS)
@pytest.mark.parametrize("limit", [{"max_model_len": 64}, {"kv_cache.max_tokens": 64}])
def test_generating_to_the_very_end(tiny, name, limit):
    rig = Rig(tiny.settings | DEPLOYMENTS[name] | limit)
    longest = rig.deployment.max_length
    for length in (1, *range(longest - BLOCK - 1, longest)):
        prompt = random_prompt(length)
        result = rig.generate(prompt, longest - length)
        assert (result.tokens, result.finish_reason) == (
            tiny.ref(prompt, longest - length),
            "length",
        )
    rig.assert_clean()


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_aborts_at_every_stage_leave_nothing(tiny, name):
    small = {"kv_cache.max_tokens": 16 * PAGE, "scheduler.prefill_chunk": 12}
    rig, rng = Rig(tiny.settings | DEPLOYMENTS[name] | small, seed=1), random.Random(0)
    for seed in range(12):
        leaving = [rig.submit(random_prompt(rng.randint(1, 70), seed), 60) for _ in range(3)]
        staying = rig.submit(random_prompt(30), 12)
        for result in leaving:
            for _ in range(rng.randint(0, 15)):
                rig.tick()
            rig.abort(result)
        assert rig.finish(staying)[0].tokens == tiny.ref(random_prompt(30), 12)
        rig.assert_clean()  # with no time gone by, so that no lease has expired


@pytest.mark.parametrize("name", ["aggregated", "1P1D", "overlap-padded"])
def test_an_answer_that_ends_at_its_first_token(tiny, name):
    rig, prompt = Rig(tiny.settings | DEPLOYMENTS[name]), random_prompt(20)
    first = tiny.ref(prompt, 1)
    stopped = rig.generate(prompt, 9, stop_token_ids=frozenset(first))
    single = rig.generate(prompt, 1)
    rig.assert_clean()
    assert (stopped.tokens, stopped.finish_reason) == (first, "stop")
    assert (single.tokens, single.finish_reason) == (first, "length")
    assert stopped.prefill_stats.target_bytes == single.prefill_stats.target_bytes == 0


def test_a_stop_within_an_accepted_block_cuts_it(tiny):
    rig, prompt = Rig(tiny.settings), random_prompt(13)
    whole = rig.generate(prompt, 40)
    assert max(whole.trace) > 2
    for count, token in enumerate(whole.tokens, start=1):
        assert rig.generate(prompt, count).tokens == whole.tokens[:count]
        stopped = rig.generate(prompt, 40, stop_token_ids=frozenset([token]))
        assert stopped.tokens == whole.tokens[: whole.tokens.index(token) + 1]


def test_a_step_smaller_than_the_batch_starves_nobody(tiny):
    rig = Rig(tiny.settings | AGGREGATED | {"scheduler.max_batch_tokens": 2 * BLOCK})
    results = [rig.submit(random_prompt(4, seed), 100) for seed in range(6)]
    rig.until(lambda: any(result.finish_reason for result in results))
    assert min(len(result.tokens) for result in results) > 15


def test_adaptive_width_keeps_the_text(tiny):
    rig = Rig(tiny.settings | {"speculative.adaptive": True})
    prompts = [random_prompt(20, seed) for seed in range(4)]
    results = rig.finish(*(rig.submit(prompt, 100) for prompt in prompts))
    assert [result.tokens for result in results] == [tiny.ref(prompt, 100) for prompt in prompts]
