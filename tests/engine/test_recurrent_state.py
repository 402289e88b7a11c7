"""A hybrid model's recurrent state survives speculation, the prefix cache and the hand-off."""

import logging

import pytest
import torch
from msgspec.structs import replace

from splitflash.engine.cache.snapshots import prompt_snapshot_positions
from splitflash.engine.spec import FastPaths
from splitflash.messages import Constraints, Offer
from splitflash.models.cache_groups import CONV_STATE, RECURRENT_STATE
from tests.support import oracles
from tests.support.checkpoints import BLOCK
from tests.support.lookups import script_lookups
from tests.support.rig import Rig, random_prompt
from tests.support.spies import on_each_plan

PAGE = 16
AGGREGATED = {"prefill.replicas": 0}
NO_DRAFTER = {"speculative.model": "none"}
BOTH_TOPOLOGIES = pytest.mark.parametrize("topology", [AGGREGATED, {}], ids=["aggregated", "1P1D"])


def states_by_length(rig):
    """Record the bytes of each request's state, by the number of tokens in it, before each step."""
    runner = rig.decode.engine.runner
    states = {}

    def record(plan):
        for item in plan.decodes:
            if item.slot in {request.slot for request in plan.new_requests}:
                continue
            page = runner.slots.block_tables["state"][item.slot, 0]
            parts = [runner.caches[name][page].flatten() for name in (RECURRENT_STATE, CONV_STATE)]
            length = int(runner.slots.num_computed_tokens[item.slot])
            states[length] = torch.cat([part.view(torch.uint8) for part in parts])

    on_each_plan(rig.decode, record)
    return states


def assert_logprobs_match(hybrid, result):
    """Logprobs show a state that is slightly wrong, which greedy tokens may not."""
    prompt = result.job.prompt_token_ids
    logits = oracles.logits(hybrid.target, prompt + result.tokens[:-1])[len(prompt) - 1 :]
    expected = logits.log_softmax(dim=1)[range(len(result.tokens)), result.tokens]
    actual = [entry.value for output in result.outputs for entry in output.logprobs]
    torch.testing.assert_close(torch.tensor(actual), expected, atol=2e-4, rtol=0)


def generate_and_check(hybrid, rig, prompt, num_tokens=12, **fields):
    result = rig.generate(prompt, num_tokens, logprobs=0, **fields)
    assert result.tokens == hybrid.ref(prompt, num_tokens)
    assert_logprobs_match(hybrid, result)
    return result


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_accepted_count_leaves_the_state_of_plain_decoding(hybrid, dtype):
    settings = hybrid.settings | AGGREGATED | {"dtype": dtype, "kv_cache.prefix_reuse": False}
    plain_rig = Rig(settings | NO_DRAFTER)
    drafting_rig = Rig(settings)
    plain_states = states_by_length(plain_rig)
    drafting_states = states_by_length(drafting_rig)
    accepted_counts = set()
    for seed in range(6):
        plain_states.clear()
        drafting_states.clear()
        prompt = random_prompt(12, seed)
        result = drafting_rig.generate(prompt, 40)
        assert result.tokens == plain_rig.generate(prompt, 40).tokens
        accepted_counts.update(result.trace)
        assert drafting_states
        for length, state in drafting_states.items():
            assert torch.equal(state, plain_states[length]), length
    assert accepted_counts == set(range(1, BLOCK + 1))


def test_a_stop_inside_an_accepted_block_caches_no_state_past_it(hybrid):
    prompt = random_prompt(PAGE + 5)
    answer = hybrid.ref(prompt, 40)
    # Lookups that are always right carry the device's state past the stop, and past a page's end.
    for num_tokens in range(PAGE - 8, PAGE - 2):
        rig = Rig(hybrid.settings | AGGREGATED | {"speculative.model": "ngram"})
        rig.decode.engine.lookup_policy.choose = lambda requests, _: {
            request: tuple(answer[request.num_output_tokens :][:15]) for request in requests
        }
        stop = answer[num_tokens]
        kept = rig.generate(prompt, 40, stop_token_ids=frozenset([stop])).tokens
        assert kept == answer[: answer.index(stop) + 1]
        has_filled_page = len(prompt) + len(kept) - 1 >= 2 * PAGE
        snapshots = rig.decode.scheduler.kv_cache.managers["state"].prefix_cache.entries
        assert len(snapshots) == has_filled_page

        rig.decode.engine.lookup_policy.choose = lambda *_: {}
        next_turn = generate_and_check(hybrid, rig, prompt + kept + random_prompt(20))
        assert next_turn.prefill_stats.cached_tokens == (2 * PAGE if has_filled_page else 0)
        rig.assert_clean()


@BOTH_TOPOLOGIES
def test_short_prompts_and_page_edges_equal_transformers(hybrid, topology):
    rig = Rig(hybrid.settings | topology | {"scheduler.prefill_chunk": 7})
    for length in (1, 2, 3, BLOCK, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, 2 * PAGE + 8):
        generate_and_check(hybrid, rig, random_prompt(length))
    rig.assert_clean()


def test_one_step_mixes_chunks_plain_decodes_and_lookups(hybrid):
    settings = {"speculative.model": "ngram", "scheduler.prefill_chunk": 5}
    rig = Rig(hybrid.settings | AGGREGATED | settings)
    script_lookups(rig, lambda job: hybrid.ref(job.prompt_token_ids, 30))
    mixed_steps = []

    def note(plan):
        has_plain = any(not item.lookup_token_ids for item in plan.decodes)
        mixed_steps.append(bool(plan.chunks) and has_plain and plan.has_lookups)

    on_each_plan(rig.decode, note)
    results = [rig.submit(random_prompt(length), 30, logprobs=0) for length in (3, 6, 9, 60, 130)]
    for result in rig.finish(*results):
        assert result.tokens == hybrid.ref(result.job.prompt_token_ids, 30)
        assert_logprobs_match(hybrid, result)
    assert any(mixed_steps)


def test_one_step_mixes_chunks_draft_blocks_and_padding(hybrid):
    settings = {"scheduler.prefill_chunk": BLOCK, "scheduler.pad_batches": True}
    rig = Rig(hybrid.settings | AGGREGATED | settings)
    plans = []
    on_each_plan(rig.decode, plans.append)
    results = [rig.submit(random_prompt(length), 30, logprobs=0) for length in (3, 4, 5, 60)]
    for result in rig.finish(*results):
        assert_logprobs_match(hybrid, result)
    assert any(plan.chunks and plan.decodes and plan.num_padding for plan in plans)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_turn_resumes_from_a_snapshot_taken_in_mid_block(hybrid, overlap):
    settings = hybrid.settings | AGGREGATED | {"scheduler.overlap": overlap}
    num_crossed_in_mid_block = 0
    for seed in range(5):
        rig = Rig(settings)
        prompt = random_prompt(12, seed)
        first = rig.generate(prompt, 28)
        step_ends = {len(prompt) + sum(first.trace[:count]) for count in range(len(first.trace))}
        num_crossed_in_mid_block += 2 * PAGE not in step_ends

        next_prompt = prompt + first.tokens + random_prompt(5)
        second = generate_and_check(hybrid, rig, next_prompt)
        assert second.prefill_stats.cached_tokens == 2 * PAGE
        assert second.trace == Rig(settings).generate(next_prompt, 12).trace
        rig.assert_clean()
    assert num_crossed_in_mid_block


@BOTH_TOPOLOGIES
def test_a_turn_that_drops_the_prompt_s_last_tokens_still_hits(hybrid, topology):
    rig = Rig(hybrid.settings | topology)
    prompt = random_prompt(5 * PAGE + 2)
    rig.generate(prompt, 4)
    second = generate_and_check(hybrid, rig, prompt[:-4] + random_prompt(30))
    assert second.prefill_stats.cached_tokens == 4 * PAGE


@BOTH_TOPOLOGIES
def test_a_state_is_saved_where_prompts_fork(hybrid, topology):
    rig = Rig(hybrid.settings | topology)
    system_prompt = random_prompt(3 * PAGE + 3)
    prompts = [system_prompt + random_prompt(40, seed) for seed in range(3)]
    results = [generate_and_check(hybrid, rig, prompt) for prompt in prompts]
    # The second finds the KV but no state, and so saves one there.
    assert [result.prefill_stats.cached_tokens for result in results] == [0, 0, 3 * PAGE]


def test_kv_whose_state_was_evicted_is_a_miss(hybrid):
    rig = Rig(hybrid.settings | AGGREGATED | {"kv_cache.max_states": 2})
    prompt = random_prompt(60)
    rig.generate(prompt, 1)
    assert generate_and_check(hybrid, rig, prompt, 2).prefill_stats.cached_tokens == 3 * PAGE
    rig.generate(random_prompt(60, seed=1), 1)
    assert len(rig.decode.scheduler.kv_cache.managers["full"].prefix_cache.entries) == 6
    assert generate_and_check(hybrid, rig, prompt).prefill_stats.cached_tokens == 0


def test_an_answer_keeps_only_its_last_snapshot(hybrid):
    rig = Rig(hybrid.settings | AGGREGATED)
    rig.generate(random_prompt(30), 10 * PAGE)
    snapshots = rig.decode.scheduler.kv_cache.managers["state"].prefix_cache.entries
    assert len(snapshots) == 2  # and one of the prompt


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (39, set()),
        (40, {32}),
        (5000, {2048, 4096, 4992}),
        (20000, {4096, 8192, 12288, 16384, 19968}),
    ],
)
def test_a_prompt_has_few_snapshots(length, expected):
    assert prompt_snapshot_positions(length, page_size=32) == expected


@BOTH_TOPOLOGIES
@pytest.mark.parametrize("max_states", [2, 8])
def test_each_choice_starts_from_the_prompt_s_state_under_overlap(hybrid, topology, max_states):
    settings = {"scheduler.overlap": True, "kv_cache.max_states": max_states}
    rig = Rig(hybrid.settings | topology | settings)
    prompt = random_prompt(2 * PAGE + 9)
    rig.submit(prompt, 20, siblings={"second": 1, "third": 2})
    for result in rig.finish(*rig.results.values()):
        assert result.tokens == hybrid.ref(prompt, 20)
    rig.assert_clean()


@BOTH_TOPOLOGIES
def test_a_slot_s_next_request_sees_no_trace_of_the_last(hybrid, topology):
    settings = {"scheduler.max_running": 1, "kv_cache.prefix_reuse": False}
    rig = Rig(hybrid.settings | topology | settings)
    for length in (40, 1, 2, 20):
        generate_and_check(hybrid, rig, random_prompt(length))


@BOTH_TOPOLOGIES
@pytest.mark.parametrize("reuse", [False, True])
def test_a_preempted_request_goes_on_with_the_same_tokens(hybrid, topology, reuse):
    settings = {"kv_cache.max_tokens": 14 * PAGE, "kv_cache.max_states": 12}
    rig = Rig(hybrid.settings | topology | settings | {"kv_cache.prefix_reuse": reuse})
    results = [rig.submit(random_prompt(25, seed), 60, logprobs=0) for seed in range(3)]
    for result in rig.finish(*results):
        assert_logprobs_match(hybrid, result)
    assert rig.decode.status().preemptions
    rig.assert_clean()


def test_an_answer_resumes_on_another_worker(hybrid):
    prompt = random_prompt(20)
    answer = hybrid.ref(prompt, 40)
    rig = Rig(hybrid.settings)
    for num_known in (1, 12, 13, 29):
        resumed = rig.generate(prompt, 40, local=True, output_token_ids=answer[:num_known])
        assert resumed.tokens == answer[num_known:]


@pytest.mark.parametrize("draft", ["dflash", "ngram", "none"])
def test_the_hand_off_applies_each_token_once(hybrid, draft):
    drafter = {} if draft == "dflash" else {"speculative.model": draft}
    settings = hybrid.settings | drafter | {"scheduler.prefill_chunk": PAGE}
    rig = Rig(settings)
    prompt = random_prompt(3 * PAGE + 1)
    # The second time, decode has the prompt's KV already, and pulls little but the state.
    for _ in range(2):
        result = generate_and_check(hybrid, rig, prompt, 20)
        assert result.prefill_stats.route == "disaggregated"
        assert result.trace == Rig(settings | AGGREGATED).generate(prompt, 20).trace
    rig.assert_clean()
    offers = [message for message in rig.sent if isinstance(message, Offer)]
    for offer in offers:
        num_states = sum(len(run.page_ids) for run in offer.runs if run.group == RECURRENT_STATE)
        assert num_states == (1 if offer.first_outputs else 0)


@pytest.mark.parametrize("fault", ["no state", "another length"])
def test_an_offer_whose_state_is_in_doubt_is_recomputed(hybrid, fault):
    def tamper(message):
        if not isinstance(message, Offer):
            return [message]
        if fault == "another length":
            return [replace(message, num_computed_tokens=message.num_computed_tokens + 1)]
        return [replace(message, runs=[run for run in message.runs if run.group != CONV_STATE])]

    rig = Rig(hybrid.settings)
    rig.tamper = tamper
    generate_and_check(hybrid, rig, random_prompt(20))
    rig.assert_clean(fallbacks=1)


def test_the_start_up_log_gives_the_number_of_states(hybrid, caplog):
    with caplog.at_level(logging.INFO, "splitflash.assembly.worker"):
        Rig(hybrid.settings | AGGREGATED | {"kv_cache.max_states": 100})
    assert "tokens, and 100 recurrent states." in caplog.text


def test_the_log_and_the_status_say_that_states_limit_the_batch(hybrid):
    rig = Rig(hybrid.settings | AGGREGATED | {"kv_cache.max_states": 2})
    assert "at most 2 requests at once" in rig.deployment.notes[0]
    assert "kv_cache.max_states" in rig.deployment.notes[0]
    results = [rig.submit(random_prompt(5, seed), 8) for seed in range(3)]
    rig.tick()
    status = rig.decode.status()
    assert (status.running, status.waiting, status.limited_by) == (2, 1, "kv_cache.max_states")
    assert status.cache_groups[RECURRENT_STATE].pages_in_use == 2
    rig.finish(*results)
    assert rig.decode.status().limited_by is None


def test_the_status_names_what_the_first_in_line_lacks_and_not_an_overtaker(hybrid):
    settings = {"kv_cache.max_states": 2, "kv_cache.max_tokens": 12 * PAGE}
    rig = Rig(hybrid.settings | AGGREGATED | settings)
    for length in (5, 6, 10 * PAGE + 5, 7):
        rig.submit(random_prompt(length), 8)
    rig.tick()
    status = rig.decode.status()
    assert (status.waiting, status.limited_by) == (2, "kv_cache.max_tokens")


def test_the_status_names_no_limit_for_a_request_that_has_yet_to_be_tried(tiny):
    rig = Rig(tiny.settings | AGGREGATED | {"scheduler.overlap": True}, grammars=True)
    rig.submit(random_prompt(5), 8, constraints=Constraints(grammar="start: /[a-z]{20}/"))
    rig.until(lambda: rig.decode.scheduler.running)
    # While a step with a grammar is in flight, nothing is planned or admitted.
    rig.executors["decode"].run_one = lambda: None
    rig.tick()
    rig.submit(random_prompt(6), 8)
    rig.tick()
    status = rig.decode.status()
    assert (status.waiting, status.limited_by) == (1, None)


def test_graphs_commit_the_state(hybrid):
    fast = FastPaths(graphs=True, side_store=True, folded_commit=True)
    settings = {"scheduler.overlap": True, "scheduler.max_running": 4}
    rig = Rig(hybrid.settings | settings, fast=fast)
    prompts = [random_prompt(length) for length in (5, 14, 30)]
    results = rig.finish(*(rig.submit(prompt, 30) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert result.tokens == hybrid.ref(prompt, 30)
    assert rig.decode.status().eager_steps == 0
    rig.assert_clean()


@pytest.mark.parametrize("draft", ["dflash", "ngram", "none"])
@BOTH_TOPOLOGIES
def test_bfloat16_logprobs_have_the_same_bits_under_any_load(hybrid, topology, draft):
    def bits(result):
        logprobs = [entry.value for output in result.outputs for entry in output.logprobs]
        return result.tokens, logprobs

    settings = hybrid.settings | {"dtype": "bfloat16"}
    prompts = [random_prompt(length) for length in (2, 17, 45, 100)]
    alone = Rig(settings | AGGREGATED | NO_DRAFTER)
    expected = [bits(alone.generate(prompt, 24, logprobs=0)) for prompt in prompts]

    drafter = {} if draft == "dflash" else {"speculative.model": draft}
    rig = Rig(settings | topology | drafter | {"scheduler.prefill_chunk": 13}, threads=2)
    for cached_tokens in ([0, 0, 0, 0], [0, 0, 2 * PAGE, 5 * PAGE]):
        results = rig.finish(*(rig.submit(prompt, 24, logprobs=0) for prompt in prompts))
        assert [bits(result) for result in results] == expected
        assert [result.prefill_stats.cached_tokens for result in results] == cached_tokens
