import pytest
import torch
from scipy.stats import chisquare, kstest

from splitflash.kernels.noise import gumbel, uniform

COUNT, VOCAB = 20_000, 200
SMALL = torch.arange(COUNT)
KEYS = {
    "one seed": (SMALL * 0 + 7, SMALL),
    "one counter": (SMALL, SMALL * 0 + 27),
    "both small": (SMALL // 100, SMALL % 100),
    "high bits only": (SMALL << 32, SMALL * 0),
}


@pytest.mark.parametrize("keys", KEYS)
def test_the_seeds_that_people_choose_favour_no_token(keys):
    seeds, counters = KEYS[keys]
    winners = gumbel(seeds, counters, VOCAB).argmax(dim=1)
    for tally in (winners, (winners - counters) % VOCAB, (winners - seeds) % VOCAB):
        assert chisquare(tally.bincount(minlength=VOCAB)).pvalue > 1e-4
    assert kstest(uniform(seeds, counters), "uniform").pvalue > 1e-4
