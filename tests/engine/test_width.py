import math
import random
from collections import Counter

import pytest
import torch

from splitflash.engine.draft_length import ClimbingWidth, ConfidentWidth, WidthOrNone
from splitflash.engine.plan import Drafting, DraftLength, Sampled
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy


@pytest.mark.parametrize(
    ("acceptance", "cost_per_draft", "best"),
    [(0.9, 0.01, {7}), (0.1, 0.3, {1}), (0.6, 0.12, {2, 3})],
)
def test_it_settles_on_the_most_tokens_a_second(acceptance, cost_per_draft, best):
    policy, rng, chosen = ClimbingWidth(7), random.Random(0), Counter()
    for _ in range(2000):
        width, accepted = policy.choose(blocks=1).most, 0
        while accepted < width and rng.random() < acceptance:
            accepted += 1
        hiccup = 5 if rng.random() < 0.03 else rng.uniform(0.99, 1.01)
        block = Sampled([0] * (accepted + 1), drafts=width)
        policy.record(1, [block], (1 + cost_per_draft * width) * hiccup)
        chosen[width] += 1
    assert sum(chosen[width] for width in best) > 1500


def tokens_a_second(choose_bar, record, cost_per_draft, boast):
    """Of a drafter that is sure of some slots, and overstates its chances by `boast`."""
    rng, tokens, seconds = random.Random(0), 0, 0.0
    for _ in range(4000):
        bar, luck = choose_bar(), rng.random()
        chance, width, accepted, promised = 1.0, 0, 0, 0.0
        while width < 7 and (chance := chance * rng.choice([0.2, 0.5, 0.95, 0.95])) >= bar:
            width, promised = width + 1, promised + chance
            accepted += luck < chance / boast
        took = 1 + cost_per_draft * width
        block = Sampled([0] * (accepted + 1), drafts=width, drafting=Drafting(promised, width + 1))
        record(1, [block], took * (5 if rng.random() < 0.03 else 1))
        tokens, seconds = tokens + accepted + 1, seconds + took
    return tokens / seconds


@pytest.mark.parametrize(("cost_per_draft", "boast"), [(0.01, 1), (0.15, 1), (0.6, 1), (0.2, 3)])
def test_confidence_comes_near_the_best_fixed_bar(cost_per_draft, boast):
    policy, case = ConfidentWidth(7), (cost_per_draft, boast)
    fixed = [tokens_a_second(lambda b=b: b / 10, lambda *_: None, *case) for b in range(11)]
    ours = tokens_a_second(lambda: policy.choose(1).bar, policy.record, *case)
    assert ours > 0.97 * max(fixed) > 1.05 * min(fixed)


def gain(policy, blocks, acceptance, drafting, cost_per_draft, steps=3000):
    """Over plain steps, on a machine whose speed drifts, and the share of steps with drafts."""
    rng, tokens, cost, drafted = random.Random(0), 0, 0.0, 0
    for step in range(steps):
        width, sampled = policy.choose(blocks), []
        for _ in range(min(blocks, 256 // (width.most + 1))):  # as the scheduler would
            accepted = 0
            while accepted < width.most and rng.random() < acceptance:
                accepted += 1
            sampled.append(Sampled([0] * (accepted + 1), drafts=width.most))
        took = 1 + drafting * bool(width.most) + cost_per_draft * width.most
        share = len(sampled) / blocks
        noise = 5 if rng.random() < 0.02 else rng.uniform(0.97, 1.03)
        policy.record(width, sampled, took * noise * share * (1 + 0.2 * math.sin(step / 200)))
        tokens, cost = tokens + sum(len(s.tokens) for s in sampled) / len(sampled), cost + took
        drafted += bool(width.most)
    return tokens / cost, drafted / steps


@pytest.mark.parametrize(
    "case",
    [(1, 0, 0.3, 0.03), (1, 0.15, 0.3, 0.03), (128, 0.6, 0.2, 0.9), (4, 0.5, 1.5, 0.1)],
    ids=["random drafter", "poor drafter", "high load", "long context"],
)
def test_g4_verification_narrows_to_none(case):
    ratio, drafted = gain(WidthOrNone(ClimbingWidth(7)), *case)
    assert ratio > 0.98
    assert drafted < 0.15


def test_drafts_come_back_when_they_pay_again():
    policy = WidthOrNone(ClimbingWidth(7))
    gain(policy, 1, 0, 0.3, 0.03)
    ratio, drafted = gain(policy, 1, 0.7, 0.3, 0.03)
    assert ratio > 1.8
    assert drafted > 0.9


@pytest.mark.parametrize("family", ["dflash", "eagle3"])
def test_g4_an_engine_pauses_its_drafter_and_loses_no_draft_kv(tiny, settings_for, family):
    rig, cost = Rig(settings_for(family) | {"speculative.adaptive": True}), 9
    engine, prompt = rig.decode.engine, random_prompt(12)

    learn = engine._learn
    engine._learn = lambda plan, result, _: learn(plan, result, 1 + cost * bool(plan.width.most))
    paused = rig.generate(prompt, 100)
    assert paused.tokens == tiny.ref(prompt, 100)
    assert sum(output.num_draft_tokens > 0 for output in paused.outputs) < 5

    # The next request finds those pages cached, and drafts as if it had computed them itself.
    engine._choose_width, longer = lambda blocks: DraftLength(3), prompt + paused.tokens[:60]
    fresh = Rig(settings_for(family) | {"speculative.adaptive": True})
    fresh.decode.engine._choose_width = engine._choose_width
    spies = [DraftSpy(rig), DraftSpy(fresh)]
    ours, theirs = (r.generate(longer, 8, local=True) for r in (rig, fresh))
    assert ours.prefill_stats.cached_tokens == 64
    assert torch.equal(torch.cat(spies[0].of(ours)), torch.cat(spies[1].of(theirs)))


def test_neither_a_stall_nor_a_stream_of_prompts_stops_the_drafts():
    for seconds in (lambda step: 150 if step == 1 else 1, lambda step: None):
        policy, drafted = WidthOrNone(ClimbingWidth(1)), 0
        for step in range(100):
            width = policy.choose(1)
            policy.record(
                width, [Sampled([0] * (1 + width.most), drafts=width.most)], seconds(step)
            )
            drafted += width.most
        assert drafted >= 75
