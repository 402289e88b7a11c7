import pytest
import torch
from scipy.stats import chisquare

from splitflash.kernels.noise import gumbel
from tests.kernels.cases import REFERENCE, assert_same_bits

VOCAB_SIZES = [1, 5, 97, 49152]


def keys(rows):
    return torch.randint(-(1 << 62), 1 << 62, (rows,)), torch.randint(1 << 40, (rows,))


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize("spread", [0, 3])
def test_draw_matches_the_reference(cpu, vocab_size, spread):
    scores = torch.randn(8, 3, vocab_size) * spread
    scores[::3, :, 1::2] = -torch.inf
    arguments = (scores, *keys(8), torch.arange(8) % 4 > 0, 2)
    assert_same_bits(cpu.sample(*arguments), REFERENCE.sample(*arguments))


def test_draw_adds_the_shared_noise_for_small_seeds_too(cpu):
    scores, seeds, counters = torch.zeros(64, 97), torch.arange(64) // 8, torch.arange(64) % 8
    drawn = cpu.sample(scores[:, None], seeds, counters, torch.ones(64, dtype=torch.bool))[:, 0]
    assert_same_bits(drawn, gumbel(seeds, counters, 97).argmax(dim=1))


def test_draw_samples_the_softmax(cpu):
    scores, rows = torch.randn(19), 20_000
    drawn = cpu.sample(scores.repeat(rows, 1, 1), *keys(rows), torch.ones(rows).bool())[:, 0]
    assert chisquare(drawn.bincount(minlength=19), scores.double().softmax(0) * rows).pvalue > 1e-3


@pytest.mark.parametrize("vocab_size", [1, 5, 97])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_hopeless_rows_give_an_index_in_range(cpu, vocab_size, value):
    scores = torch.full((4, vocab_size), value)
    scores[2:, -1] = 0
    cpu.apply_top_k_top_p(scores, torch.tensor([0, 3, 0, 3]), torch.full((4,), 0.5))
    for noisy in (False, True):
        drawn = cpu.sample(scores[:, None], *keys(4), torch.full((4,), noisy))
        assert ((drawn >= 0) & (drawn < vocab_size)).all()


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize("kind", ["plain", "tied", "masked", "flat", "far apart"])
def test_truncate_matches_the_reference(cpu, vocab_size, kind):
    top_k, top_p = torch.cartesian_prod(
        torch.tensor([0.0, 1, 4, 50, 1e6]), torch.tensor([0, 0.31, 0.93, 1])
    ).T.contiguous()
    top_k, scores = top_k.long(), torch.randn(len(top_p), vocab_size) * 3
    if kind == "tied":
        scores = scores.round() + 0
    elif kind == "masked":
        scores[:, 1:][torch.rand(len(scores), vocab_size - 1) < 0.9] = -torch.inf
    elif kind == "flat":
        scores *= 0.01
    elif kind == "far apart":
        scores[:, ::2] -= 10 ** (torch.rand(scores[:, ::2].shape) * 38)

    # Sums round differently, so the cut may lie anywhere between those of two very near top_p.
    actual, narrow, wide = scores.clone(), scores.clone(), scores.clone()
    margin = 1e-5 * (top_p < 1)
    cpu.apply_top_k_top_p(actual, top_k, top_p)
    REFERENCE.apply_top_k_top_p(narrow, top_k, top_p - margin)
    REFERENCE.apply_top_k_top_p(wide, top_k, top_p + margin)
    assert ((actual == narrow) | (actual == wide)).all()

    alone = scores[-2:-1].clone()
    cpu.apply_top_k_top_p(alone, top_k[-2:-1], top_p[-2:-1])
    assert_same_bits(alone, actual[-2:-1])


def test_no_rows(cpu):
    scores, (seeds, counters) = torch.empty(0, 97), keys(0)
    cpu.apply_top_k_top_p(scores, seeds, torch.empty(0))
    assert cpu.sample(scores[:, None], seeds, counters, seeds.bool()).shape == (0, 1)
