import random
from collections import Counter

import pytest

from splitflash.engine.width import AdaptiveWidth


@pytest.mark.parametrize(
    ("acceptance", "cost_per_draft", "best"),
    [(0.9, 0.01, {7}), (0.1, 0.3, {1}), (0.6, 0.12, {2, 3})],
)
def test_it_settles_on_the_most_tokens_a_second(acceptance, cost_per_draft, best):
    policy, rng, chosen = AdaptiveWidth(7), random.Random(0), Counter()
    for _ in range(2000):
        width, accepted = policy.choose(blocks=1), 0
        while accepted < width and rng.random() < acceptance:
            accepted += 1
        policy.record_acceptance(width, accepted)
        hiccup = 5 if rng.random() < 0.03 else rng.uniform(0.99, 1.01)
        policy.record_time(width, 1, (1 + cost_per_draft * width) * hiccup)
        chosen[width] += 1
    assert sum(chosen[width] for width in best) > 1500
