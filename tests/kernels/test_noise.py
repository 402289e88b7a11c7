"""The counter-based noise is uniform, even for seeds and counters that are far from random."""

import pytest
import torch
from scipy.stats import chisquare, kstest

from splitflash.kernels.noise import gumbel, uniform

VOCAB_SIZE = 200
COUNTING = torch.arange(20_000)
SEEDS_AND_COUNTERS = {
    "one seed": (torch.full_like(COUNTING, 7), COUNTING),
    "one counter": (COUNTING, torch.full_like(COUNTING, 27)),
    "both small": (COUNTING // 100, COUNTING % 100),
    "high bits only": (COUNTING << 32, torch.zeros_like(COUNTING)),
}


@pytest.mark.parametrize("pattern", SEEDS_AND_COUNTERS)
def test_the_seeds_that_people_choose_favour_no_token(pattern):
    seeds, counters = SEEDS_AND_COUNTERS[pattern]
    winners = gumbel(seeds, counters, VOCAB_SIZE).argmax(dim=1)
    # A weak hash could also make the winner follow the seed or the counter.
    for values in (winners, winners - counters, winners - seeds):
        counts = (values % VOCAB_SIZE).bincount(minlength=VOCAB_SIZE)
        assert chisquare(counts).pvalue > 1e-4
    assert kstest(uniform(seeds, counters), "uniform").pvalue > 1e-4
