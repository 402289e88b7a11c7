"""The adaptive policies find the draft length with the most tokens a second."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from splitflash.engine.draft_length.base import FixedPolicy
from splitflash.engine.draft_length.confidence import ConfidencePolicy
from splitflash.engine.draft_length.hill_climbing import HillClimbingPolicy
from splitflash.engine.draft_length.pausing import PausingPolicy
from splitflash.engine.outputs import DraftStats, SampledTokens, StepOutput
from splitflash.engine.plan import DraftLength
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

K = 7


def verify(num_draft_tokens, acceptance_rate, rng):
    """Simulate one request's step, in which each draft is accepted at this rate."""
    num_accepted = 0
    while num_accepted < num_draft_tokens and rng.random() < acceptance_rate:
        num_accepted += 1
    return SampledTokens([0] * (num_accepted + 1), num_draft_tokens=num_draft_tokens)


@pytest.mark.parametrize(
    ("acceptance_rate", "cost_per_draft", "best_lengths"),
    [(0.9, 0.01, {7}), (0.1, 0.3, {1}), (0.6, 0.12, {2, 3})],
)
def test_hill_climbing_settles_on_the_best_length(acceptance_rate, cost_per_draft, best_lengths):
    policy = HillClimbingPolicy(K)
    rng = random.Random(0)
    chosen = Counter()
    for _ in range(2000):
        length = policy.choose(batch_size=1)
        sampled = verify(length.max_tokens, acceptance_rate, rng)
        noise = 5 if rng.random() < 0.03 else rng.uniform(0.99, 1.01)
        seconds = (1 + cost_per_draft * length.max_tokens) * noise
        policy.record(length, StepOutput([sampled]), seconds)
        chosen[length.max_tokens] += 1
    assert sum(chosen[length] for length in best_lengths) > 0.75 * chosen.total()


class FixedThreshold(FixedPolicy):
    def __init__(self, threshold):
        self._length = DraftLength(K, verify_threshold=threshold)


def tokens_per_second(policy, cost_per_draft, overconfidence):
    """Simulate a drafter that is sure of some drafts, and overstates its chances by a factor."""
    rng = random.Random(0)
    num_tokens = 0
    total_seconds = 0.0
    for _ in range(4000):
        length = policy.choose(batch_size=1)
        luck = rng.random()
        confidence = 1.0
        confidences = []
        while len(confidences) < K:
            confidence *= rng.choice([0.2, 0.5, 0.95, 0.95])
            if confidence < length.verify_threshold:
                break
            confidences.append(confidence)
        num_accepted = sum(luck < each / overconfidence for each in confidences)
        sampled = SampledTokens([0] * (num_accepted + 1), num_draft_tokens=len(confidences))
        stats = DraftStats(expected_accepted=sum(confidences), num_passes=len(confidences) + 1)
        seconds = 1 + cost_per_draft * len(confidences)
        hiccup = 5 if rng.random() < 0.03 else 1
        policy.record(length, StepOutput([sampled], draft_stats=stats), seconds * hiccup)
        num_tokens += num_accepted + 1
        total_seconds += seconds
    return num_tokens / total_seconds


@pytest.mark.parametrize(
    ("cost_per_draft", "overconfidence"), [(0.01, 1), (0.15, 1), (0.6, 1), (0.2, 3)]
)
def test_confidence_comes_near_the_best_fixed_threshold(cost_per_draft, overconfidence):
    fixed = [
        tokens_per_second(FixedThreshold(tenths / 10), cost_per_draft, overconfidence)
        for tenths in range(11)
    ]
    adaptive = tokens_per_second(ConfidencePolicy(K), cost_per_draft, overconfidence)
    assert adaptive > 0.97 * max(fixed) > 1.05 * min(fixed)


def block_tokens_per_second(policy, batch_size, cost_per_row):
    """Simulate a causal block drafter whose drafts are all verified, and half of them accepted."""
    rng = random.Random(0)
    num_tokens = 0
    total_seconds = 0.0
    for _ in range(2000):
        length = replace(policy.choose(batch_size), batch_size=batch_size)
        decodes = [verify(length.max_tokens, 0.5, rng) for _ in range(batch_size)]
        drafter_s = cost_per_row * (12 + batch_size * (length.max_tokens + 1))
        stats = DraftStats(num_passes=1, seconds=drafter_s)
        seconds = 1 + drafter_s + cost_per_row * batch_size * length.max_tokens
        policy.record(length, StepOutput(decodes, draft_stats=stats), seconds)
        num_tokens += sum(len(sampled.token_ids) for sampled in decodes)
        total_seconds += seconds
    return num_tokens / total_seconds


@pytest.mark.parametrize(("batch_size", "cost_per_row"), [(1, 0.002), (4, 0.02), (16, 0.02)])
def test_a_causal_block_comes_near_its_best_length(batch_size, cost_per_row):
    fixed = [
        block_tokens_per_second(FixedPolicy(length), batch_size, cost_per_row)
        for length in range(1, K + 1)
    ]
    policy = ConfidencePolicy(K, shortens_block=True)
    assert block_tokens_per_second(policy, batch_size, cost_per_row) > 0.96 * max(fixed)
    assert max(fixed) > 1.1 * min(fixed)


def simulate(policy, batch_size, acceptance_rate, drafter_cost, cost_per_draft, num_steps=3000):
    """Return the speed over plain steps, and the share of steps with drafts.

    The machine's speed drifts, and it has hiccups.
    """
    rng = random.Random(0)
    num_tokens = 0
    total_cost = 0.0
    num_drafting_steps = 0
    for step in range(num_steps):
        length = policy.choose(batch_size)
        num_drafts = length.max_tokens
        num_scheduled = min(batch_size, 256 // (num_drafts + 1))  # as the scheduler would
        decodes = [verify(num_drafts, acceptance_rate, rng) for _ in range(num_scheduled)]
        cost = 1
        if num_drafts:
            cost += drafter_cost + cost_per_draft * num_drafts
            num_drafting_steps += 1
        noise = 5 if rng.random() < 0.02 else rng.uniform(0.97, 1.03)
        drift = 1 + 0.2 * math.sin(step / 200)
        seconds = cost * noise * drift * num_scheduled / batch_size
        policy.record(length, StepOutput(decodes), seconds)
        num_tokens += sum(len(sampled.token_ids) for sampled in decodes) / num_scheduled
        total_cost += cost
    return num_tokens / total_cost, num_drafting_steps / num_steps


@pytest.mark.parametrize(
    "case",
    [(1, 0, 0.3, 0.03), (1, 0.15, 0.3, 0.03), (128, 0.6, 0.2, 0.9), (4, 0.5, 1.5, 0.1)],
    ids=["random drafter", "poor drafter", "high load", "long context"],
)
def test_drafting_pauses_where_it_does_not_pay(case):
    speedup, share_drafting = simulate(PausingPolicy(HillClimbingPolicy(K)), *case)
    assert speedup > 0.98
    assert share_drafting < 0.15


def test_drafts_come_back_when_they_pay_again():
    policy = PausingPolicy(HillClimbingPolicy(K))
    costs = {"drafter_cost": 0.3, "cost_per_draft": 0.03}
    simulate(policy, batch_size=1, acceptance_rate=0, **costs)
    speedup, share_drafting = simulate(policy, batch_size=1, acceptance_rate=0.7, **costs)
    assert speedup > 1.8
    assert share_drafting > 0.9


@pytest.mark.parametrize(
    "seconds_of_step",
    [lambda step: 150 if step == 1 else 1, lambda step: None],
    ids=["one stall", "prefill chunks in every step"],
)
def test_steps_that_say_nothing_about_drafts_do_not_pause_them(seconds_of_step):
    policy = PausingPolicy(HillClimbingPolicy(1))
    num_drafts = 0
    for step in range(100):
        length = policy.choose(batch_size=1)
        sampled = verify(length.max_tokens, acceptance_rate=1, rng=random.Random(0))
        policy.record(length, StepOutput([sampled]), seconds_of_step(step))
        num_drafts += length.max_tokens
    assert num_drafts >= 75


@pytest.mark.parametrize("family", ["dflash", "eagle3"])
def test_a_paused_drafter_loses_no_draft_kv(tiny, settings_for, family):
    settings = settings_for(family) | {"speculative.adaptive": True, "speculative.lookup": False}
    rig = Rig(settings)
    policy = rig.decode.engine.draft_length_policy
    record = policy.record
    # A step with drafts is made to seem ten times as slow as a plain one.
    policy.record = lambda length, output, _: record(length, output, 10 if length.max_tokens else 1)
    prompt = random_prompt(12)
    paused = rig.generate(prompt, 100)
    assert paused.tokens == tiny.ref(prompt, 100)
    assert sum(output.num_draft_tokens > 0 for output in paused.outputs) < 5

    # The next request finds those pages cached, and drafts as if it had computed them itself.
    results = []
    logits = []
    for each in (rig, Rig(settings)):
        each.decode.engine.draft_length_policy = FixedPolicy(3)
        spy = DraftSpy(each)
        results.append(each.generate(prompt + paused.tokens[:60], 8, local=True))
        logits.append(torch.cat(spy.of(results[-1])))
    assert [result.prefill_stats.cached_tokens for result in results] == [64, 0]
    assert torch.equal(*logits)
