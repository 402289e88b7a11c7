"""Lookups are copied from a request's own text, where that pays, and change no answer."""

import logging
import random
from types import SimpleNamespace

import pytest

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.config.load import load_config
from splitflash.engine.lookup import matcher as matcher_module
from splitflash.engine.lookup.matcher import MAX_MATCH_LENGTH, ContextMatcher
from splitflash.engine.lookup.policy import LookupPolicy
from splitflash.engine.outputs import DraftStats, SampledTokens, StepOutput
from splitflash.engine.plan import DecodeItem, DraftLength, StepPlan
from splitflash.engine.request import Request
from splitflash.engine.spec import FastPaths, SchedulerLimits
from splitflash.errors import SetupError
from splitflash.messages import Constraints, Job, SamplingOptions
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support.checkpoints import EOS
from tests.support.fake_accelerator import forbid_host_waits
from tests.support.lookups import script_lookups
from tests.support.rig import Rig, random_prompt
from tests.support.spies import on_each_plan

ONLY_LOOKUPS = {"speculative.model": "ngram"}
# A bias towards two tokens makes a random model repeat itself.
REPEATS = Constraints(logit_bias={50: 100.0, 51: 100.0})


def slow_match(token_ids):
    """Return the length of the longest and then latest match, and the index after it."""
    for length in range(min(MAX_MATCH_LENGTH, len(token_ids) - 1), 0, -1):
        for end in range(len(token_ids) - 1, length - 1, -1):
            if token_ids[end - length : end] == token_ids[-length:]:
                return length, end
    return 0, None


@pytest.mark.parametrize("vocab", [[0, 1], [7, 300, 0xD800, 0xDC00, 262_143], list(range(40))])
def test_the_match_is_the_longest_and_then_the_latest(vocab):
    rng = random.Random(0)
    token_ids = [vocab[0]]
    matcher = ContextMatcher(token_ids)
    lengths = set()
    for _ in range(150):
        length, end = slow_match(token_ids)
        lengths.add(length)
        assert matcher.match_length == length
        if 0 < length < MAX_MATCH_LENGTH:
            assert list(matcher.continuation(5)) == (token_ids[end:] * 5)[:5]
        if length and rng.random() < 0.6:
            token_ids += matcher.continuation(rng.randint(1, 6))
        token_ids += rng.choices(vocab, k=rng.randint(0, 1))
        matcher.catch_up(token_ids)
    assert {0, MAX_MATCH_LENGTH} < lengths


def test_the_search_looks_only_so_far_back(monkeypatch):
    monkeypatch.setattr(matcher_module, "_MAX_SEARCHED_TOKENS", 10)
    assert ContextMatcher([*range(9), 0]).match_length == 1
    assert ContextMatcher([*range(10), 0]).match_length == 0


def make_policy(*, adaptive=True, steps_in_flight=1):
    limits = SchedulerLimits(
        512, 512, 64, 4096, max_lookup_tokens=15, steps_in_flight=steps_in_flight
    )
    return LookupPolicy(SimpleNamespace(limits=limits, adaptive=adaptive, fast_paths=FastPaths()))


def request_with_match(length):
    return Request(Job("a", [*range(100), 999, *range(length)], max_tokens=4000))


def test_a_longer_match_gets_more_lookups_and_a_larger_batch_fewer():
    def num_lookups(match_length, batch_size=1):
        requests = [request_with_match(match_length) for _ in range(batch_size)]
        return len(make_policy().choose(requests, DraftLength(0)).get(requests[0], ()))

    assert 0 == num_lookups(0) < num_lookups(1) < num_lookups(2) < num_lookups(20) == 15
    assert 0 == num_lookups(4, batch_size=64) < num_lookups(20, batch_size=64) < 15


@pytest.mark.parametrize("adaptive", [False, True])
def test_beside_a_drafter_only_a_long_match_takes_over(adaptive):
    short, long = request_with_match(7), request_with_match(8)
    lookups = make_policy(adaptive=adaptive).choose([short, long], DraftLength(7))
    assert list(lookups) == [long]
    assert lookups[long][:3] == (8, 9, 10)


def test_lookups_stop_where_matches_have_proved_wrong():
    policy = make_policy()
    request = request_with_match(3)
    assert policy.choose([request], DraftLength(0))
    for fresh_id in range(1000, 1300):  # each time, a token follows that never did before
        request.token_ids += [fresh_id, 0, 1, 2]
        lookups = policy.choose([request], DraftLength(0))
    assert not lookups


def test_one_copying_request_does_not_take_a_large_batch_off_overlap():
    policy = make_policy(steps_in_flight=2)
    requests = [request_with_match(20), *(request_with_match(0) for _ in range(15))]
    assert policy.choose(requests[:2], DraftLength(0))
    assert not policy.choose(requests, DraftLength(0))
    assert make_policy().choose(requests, DraftLength(0))


def test_the_drafter_gets_neither_the_lookups_tokens_nor_their_time():
    policy = make_policy()
    plan = StepPlan(decodes=(DecodeItem(0, 0, (1,) * 15), DecodeItem(1, 0)))
    drafted = SampledTokens([1], num_draft_tokens=1)
    copied = SampledTokens([1] * 16, num_draft_tokens=15)
    output = StepOutput([copied, drafted], draft_stats=DraftStats(seconds=1))
    policy.record(output, seconds=11)
    rest, seconds = policy.without_lookups(plan, output, seconds=11)
    assert rest.decodes == [drafted]
    assert 1 < seconds < 1 + 10 / 3


@pytest.mark.parametrize(
    ("speculative", "max_lookups"),
    [
        ({"model": None}, 15),  # the bundled drafter does not fit this model
        ({"model": None, "adaptive": False}, 0),
        ({"model": "none"}, 0),
        ({"model": "ngram", "adaptive": False, "num_speculative_tokens": 5}, 5),
        ({"model": None, "method": "NGram", "adaptive": False}, 15),
        ({}, 15),
        ({"lookup": False}, 0),
        ({"adaptive": False}, 0),
        ({"num_speculative_tokens": 2}, 2),
        ({"num_speculative_tokens": 2, "lookup": True}, 15),
        ({"kv_layout": "dense"}, 3),
    ],
)
def test_the_settings_give_so_many_lookups(tiny, speculative, max_lookups):
    overrides = {f"speculative.{key}": value for key, value in speculative.items()}
    config = load_config(flags=tiny.settings | overrides)
    deployment = resolve(config, find_models(config))
    assert deployment.engines["decode"].limits.max_lookup_tokens == max_lookups
    assert deployment.engines["prefill"].limits.max_lookup_tokens == 0
    assert not any("no effect" in note for note in deployment.notes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ONLY_LOOKUPS | {"speculative.lookup": False}, "lookup is false, but the drafter is ngram"),
        (ONLY_LOOKUPS | {"speculative.method": "eagle3"}, "method is eagle3, .* family ngram"),
        ({"speculative.method": "ngram"}, "method is ngram, .* family dflash"),
    ],
)
def test_settings_that_clash_with_lookups_are_refused(tiny, settings, message):
    with pytest.raises(SetupError, match=message):
        Rig(tiny.settings | settings)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_an_answer_that_repeats_itself_takes_few_steps(tiny, adaptive, overlap):
    settings = {"speculative.adaptive": adaptive, "scheduler.overlap": overlap}
    rig = Rig(tiny.settings | ONLY_LOOKUPS | settings)
    constraints = Constraints(logit_bias={50: 100.0})
    result = rig.generate(random_prompt(9), 200, constraints=constraints)
    assert result.tokens == [50] * 200
    assert len(result.trace) < 60
    assert adaptive or max(result.trace) == 16
    rig.assert_clean()


@pytest.mark.parametrize("coupled", [False, True])
def test_lookups_alone_leave_a_seeds_text_and_logprobs_as_they_are(tiny, coupled):
    def generate(settings):
        rig = Rig(tiny.settings | settings)
        samplings = [SamplingOptions(1.0, seed=seed, coupled=coupled) for seed in range(4)]
        fields = {"constraints": REPEATS, "logprobs": 1}
        return rig.finish(*(rig.submit([9], 40, sampling=each, **fields) for each in samplings))

    def logprobs(result):
        return [logprob for output in result.outputs for logprob in output.logprobs]

    for plain, result in zip(
        generate({"speculative.model": "none"}), generate(ONLY_LOOKUPS), strict=True
    ):
        assert result.tokens == plain.tokens
        assert logprobs(result) == logprobs(plain)
        assert max(result.trace) > 1


@pytest.mark.parametrize("family", [None, "eagle3"])
def test_lookups_and_uneven_drafts_keep_to_a_grammar(tiny, settings_for, family):
    """Scripted lookups break the grammar at a random place, and the drafter's are cut unevenly."""
    fields = {
        "constraints": Constraints(grammar=r"start: /id: [0-9]{3}, name: [a-z]{9,20}, (yes|no)/"),
        "stop_token_ids": frozenset([EOS]),
    }
    all_fields = [fields if seed % 3 else {} for seed in range(9)]

    def generate(rig):
        jobs = enumerate(all_fields)
        return rig.finish(*(rig.submit(random_prompt(9, seed), 50, **each) for seed, each in jobs))

    plain = generate(Rig(tiny.settings | {"speculative.model": "none"}, grammars=True))
    answers = {result.job.id: result.tokens for result in plain}
    settings = settings_for(family) if family else tiny.settings | ONLY_LOOKUPS
    rig = Rig(settings | {"speculative.lookup": True}, grammars=True)
    script_lookups(rig, lambda job: answers[job.id])
    if family:
        rig.decode.engine.draft_length_policy.choose = lambda _: DraftLength(3, 0.2)
    results = generate(rig)
    assert {result.job.id: result.tokens for result in results} == answers
    assert max(max(result.trace) for result in results if result.job.constraints) > 4


@pytest.mark.parametrize("settings", [ONLY_LOOKUPS, {"speculative.lookup": True}])
def test_on_a_gpu_lookups_leave_the_graphs_and_never_wait(tiny, settings):
    settings = tiny.settings | settings | {"scheduler.overlap": True, "scheduler.max_running": 4}
    rig = Rig(settings, fast=FastPaths(graphs=True, side_store=True, folded_commit=True))
    script_lookups(rig, lambda job: tiny.ref(job.prompt_token_ids, job.max_tokens))
    runner = rig.decode.engine.runner
    runner.run = forbid_host_waits()(runner.run)
    plans = []
    on_each_plan(rig.decode, plans.append)
    for result in rig.finish(*(rig.submit(random_prompt(9, seed), 60) for seed in range(3))):
        assert result.tokens == tiny.ref(result.job.prompt_token_ids, 60)
    assert 0 < rig.decode.status().eager_steps == sum(plan.has_lookups for plan in plans)
    rig.assert_clean()


def test_lookups_keep_within_the_steps_tokens_and_the_last_position(tiny):
    limits = {"max_model_len": 64, "kv_cache.max_tokens": 128, "scheduler.max_batch_tokens": 12}
    rig = Rig(tiny.settings | ONLY_LOOKUPS | limits)
    script_lookups(rig, lambda job: tiny.ref(job.prompt_token_ids, job.max_tokens))
    step_sizes = []

    def count_tokens(plan):
        step_sizes.append(sum(1 + len(item.lookup_token_ids) for item in plan.decodes))

    on_each_plan(rig.decode, count_tokens)
    for result in rig.finish(*(rig.submit(random_prompt(9, seed), 55) for seed in range(4))):
        assert result.tokens == tiny.ref(result.job.prompt_token_ids, 55)
    assert max(step_sizes) == 12
    rig.assert_clean()


def test_on_a_gpu_the_drafters_host_time_is_no_part_of_the_costs(tiny):
    """A graph repeats the time of its capture, which may be more than its whole step takes."""
    settings = {"speculative.lookup": True, "scheduler.max_running": 1}
    rig = Rig(tiny.settings | settings, fast=FastPaths(graphs=True))
    drafter_seconds = []
    policy = rig.decode.engine.lookup_policy
    policy.record = lambda output, _: drafter_seconds.append(output.draft_stats.seconds)
    policy.without_lookups = lambda _, output, seconds: (output, seconds)
    rig.generate(random_prompt(9), 8)
    assert set(drafter_seconds) == {0}


def test_lookups_preempt_nobody_for_the_pages_of_a_windowed_drafter(tiny):
    settings = {
        "speculative.lookup": True,
        "speculative.window": 12,  # with the lookahead, this just fills a page
        "speculative.kv_layout": "unpaired",
        "scheduler.max_running": 3,
        "prefill.replicas": 0,
    }
    rig = Rig(tiny.settings | settings)
    script_lookups(rig, lambda job: [])  # all are wrong, so their pages lie idle
    rig.finish(*(rig.submit(random_prompt(length), 60) for length in (9, 14, 20)))
    assert rig.decode.scheduler.num_preemptions == 0


def test_two_ranks_verify_the_lookups_of_several_choices_under_a_grammar(tiny, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    fields = {
        "constraints": Constraints(grammar=r"start: /(id: [01], ){9}/"),
        "sampling": SamplingOptions(1.0, seed=1, coupled=True),
        "stop_token_ids": frozenset([EOS]),
        "siblings": {"second": 2},
    }

    def generate(rig):
        rig.submit(random_prompt(9), 50, **fields)
        return rig.finish(*rig.results.values())

    settings = tiny.settings | {"prefill.replicas": 0}
    plain = generate(Rig(settings | {"speculative.model": "none"}, grammars=True))
    sharded = settings | ONLY_LOOKUPS | {"decode.tensor_parallel": 2}
    with Rig(sharded, transport=NixlTransport, grammars=True) as rig:
        results = generate(rig)
    assert [result.tokens for result in results] == [result.tokens for result in plain]
    assert all(max(result.trace) > 2 for result in results)


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        (ONLY_LOOKUPS, "Drafter: none, with up to 15 lookups"),
        ({"speculative.model": "none"}, "Drafter: none"),
    ],
)
def test_the_start_up_log_says_whether_there_are_lookups(tiny, caplog, settings, ending):
    with caplog.at_level(logging.INFO, "splitflash.assembly.worker"):
        Rig(tiny.settings | settings | {"prefill.replicas": 0})
    assert any(message.endswith(ending) for message in caplog.messages)
