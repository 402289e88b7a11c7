import random
from collections import Counter

import pytest

from splitflash.engine.plan import Sampled
from splitflash.engine.width import AdaptiveWidth, ConfidentWidth


@pytest.mark.parametrize(
    ("acceptance", "cost_per_draft", "best"),
    [(0.9, 0.01, {7}), (0.1, 0.3, {1}), (0.6, 0.12, {2, 3})],
)
def test_it_settles_on_the_most_tokens_a_second(acceptance, cost_per_draft, best):
    policy, rng, chosen = AdaptiveWidth(7), random.Random(0), Counter()
    for _ in range(2000):
        width, accepted = policy.choose(blocks=1).most, 0
        while accepted < width and rng.random() < acceptance:
            accepted += 1
        hiccup = 5 if rng.random() < 0.03 else rng.uniform(0.99, 1.01)
        block = Sampled([0] * (accepted + 1), drafts=width)
        policy.record([block], (1 + cost_per_draft * width) * hiccup)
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
        block = Sampled([0] * (accepted + 1), drafts=width, promised=promised)
        record([block], took * (5 if rng.random() < 0.03 else 1))
        tokens, seconds = tokens + accepted + 1, seconds + took
    return tokens / seconds


@pytest.mark.parametrize(("cost_per_draft", "boast"), [(0.01, 1), (0.15, 1), (0.6, 1), (0.2, 3)])
def test_confidence_comes_near_the_best_fixed_bar(cost_per_draft, boast):
    policy, case = ConfidentWidth(7), (cost_per_draft, boast)
    fixed = [tokens_a_second(lambda b=b: b / 10, lambda *_: None, *case) for b in range(11)]
    ours = tokens_a_second(lambda: policy.choose(1).bar, policy.record, *case)
    assert ours > 0.97 * max(fixed) > 1.05 * min(fixed)
