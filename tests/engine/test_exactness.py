"""No draft KV goes missing, and no write lands on another token."""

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


def run_all(settings, prompts, max_tokens=32):
    """Return the results, and the draft logits of all their steps."""
    rig = Rig(settings)
    spy = DraftSpy(rig)
    results = rig.finish(*(rig.submit(prompt, max_tokens) for prompt in prompts))
    rig.assert_clean()
    return results, torch.cat([logits for result in results for logits in spy.of(result)])


def traces(results):
    return [result.trace for result in results]


def test_the_hand_off_loses_no_draft(tiny):
    prompts = [random_prompt(length) for length in (1, 5, 12, 16, 17, 40, 75, 200)]
    local, local_logits = run_all(tiny.settings | AGGREGATED, prompts)
    remote, remote_logits = run_all(tiny.settings, prompts)
    without_draft_kv, _ = run_all(tiny.settings | {"transfer.draft_kv": "off"}, prompts)

    for results in (local, remote, without_draft_kv):
        assert [result.tokens for result in results] == [tiny.ref(p, 32) for p in prompts]
    assert traces(remote) == traces(local)
    assert torch.equal(remote_logits, local_logits)
    assert traces(without_draft_kv) != traces(local)
    for result in (*remote, *without_draft_kv):
        assert result.prefill_stats.route == "disaggregated"
    assert all(result.prefill_stats.draft_bytes for result in remote)
    assert not any(result.prefill_stats.draft_bytes for result in without_draft_kv)


@pytest.mark.parametrize(
    "name", ["aggregated", "1P1D", "unpaired", "window-transfer", "dense-ring"]
)
def test_the_chunk_size_changes_nothing(tiny, name):
    settings = tiny.settings | DEPLOYMENTS[name]
    prompt = random_prompt(3 * PAGE + 5)
    (whole,), whole_logits = run_all(settings, [prompt])
    for size in (1, 7, PAGE):
        (chunked,), logits = run_all(settings | {"scheduler.prefill_chunk": size}, [prompt])
        assert (chunked.tokens, chunked.trace) == (whole.tokens, whole.trace)
        assert torch.equal(logits, whole_logits)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_no_prompt_length_reads_stale_pages(tiny, name):
    """The pool starts as NaN, and is so small that it is soon all old data."""
    rig = Rig(tiny.settings | DEPLOYMENTS[name] | {"kv_cache.max_tokens": 12 * PAGE})
    prompts = [random_prompt(length) for length in range(1, 3 * PAGE + BLOCK + 1)]
    results = rig.finish(*(rig.submit(prompt, 10) for prompt in prompts))
    assert [result.tokens for result in results] == [tiny.ref(prompt, 10) for prompt in prompts]
    rig.assert_clean()


@pytest.mark.parametrize("name", DEPLOYMENTS)
@pytest.mark.parametrize("limit", [{"max_model_len": 64}, {"kv_cache.max_tokens": 64}])
def test_an_answer_can_reach_the_last_position(tiny, name, limit):
    rig = Rig(tiny.settings | DEPLOYMENTS[name] | limit)
    max_length = rig.deployment.max_length
    for prompt_length in (1, *range(max_length - BLOCK - 1, max_length)):
        prompt = random_prompt(prompt_length)
        max_tokens = max_length - prompt_length
        result = rig.generate(prompt, max_tokens)
        assert result.tokens == tiny.ref(prompt, max_tokens)
        assert result.finish_reason == "length"
    rig.assert_clean()


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_an_abort_at_any_stage_leaves_nothing_held(tiny, name):
    small = {"kv_cache.max_tokens": 16 * PAGE, "scheduler.prefill_chunk": 12}
    rig = Rig(tiny.settings | DEPLOYMENTS[name] | small, seed=1)
    rng = random.Random(0)
    for seed in range(12):
        leaving = [rig.submit(random_prompt(rng.randint(1, 70), seed), 60) for _ in range(3)]
        staying = rig.submit(random_prompt(30), 12)
        for result in leaving:
            for _ in range(rng.randint(0, 15)):
                rig.tick()
            rig.abort(result)
        rig.finish(staying)
        assert staying.tokens == tiny.ref(random_prompt(30), 12)
        rig.assert_clean()  # no time has gone by, so no lease has been cleared by its expiry


@pytest.mark.parametrize("name", ["aggregated", "1P1D", "overlap-padded"])
def test_an_answer_that_ends_at_its_first_token_moves_no_page(tiny, name):
    rig = Rig(tiny.settings | DEPLOYMENTS[name])
    prompt = random_prompt(20)
    first_token = tiny.ref(prompt, 1)
    stopped = rig.generate(prompt, 9, stop_token_ids=frozenset(first_token))
    single = rig.generate(prompt, 1)
    rig.assert_clean()
    assert (stopped.tokens, stopped.finish_reason) == (first_token, "stop")
    assert (single.tokens, single.finish_reason) == (first_token, "length")
    assert stopped.prefill_stats.target_bytes == single.prefill_stats.target_bytes == 0


def test_a_stop_among_accepted_drafts_cuts_off_the_rest(tiny):
    rig = Rig(tiny.settings)
    prompt = random_prompt(13)
    whole = rig.generate(prompt, 40)
    assert max(whole.trace) > 2
    for num_tokens, token_id in enumerate(whole.tokens, start=1):
        assert rig.generate(prompt, num_tokens).tokens == whole.tokens[:num_tokens]
        stopped = rig.generate(prompt, 40, stop_token_ids=frozenset([token_id]))
        assert stopped.tokens == whole.tokens[: whole.tokens.index(token_id) + 1]


def test_a_token_budget_smaller_than_the_batch_starves_nobody(tiny):
    rig = Rig(tiny.settings | AGGREGATED | {"scheduler.max_batch_tokens": 2 * BLOCK})
    results = [rig.submit(random_prompt(4, seed), 100) for seed in range(6)]
    rig.until(lambda: any(result.finish_reason for result in results))
    assert min(len(result.tokens) for result in results) > 15


def test_an_adaptive_draft_length_keeps_the_text(tiny):
    rig = Rig(tiny.settings | {"speculative.adaptive": True})
    prompts = [random_prompt(20, seed) for seed in range(4)]
    results = rig.finish(*(rig.submit(prompt, 100) for prompt in prompts))
    assert [result.tokens for result in results] == [tiny.ref(prompt, 100) for prompt in prompts]
