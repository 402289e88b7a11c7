"""Sampling, top-k and top-p on the native back end."""

import pytest
import torch
from scipy.stats import chisquare

from splitflash.kernels.noise import gumbel
from tests.kernels.cases import REFERENCE, assert_same_bits

VOCAB_SIZES = [1, 5, 97, 49152]


def random_seeds_and_counters(num_seqs):
    seeds = torch.randint(-(1 << 62), 1 << 62, (num_seqs,))
    counters = torch.randint(1 << 40, (num_seqs,))
    return seeds, counters


def sample_rows(kernels, scores, seeds, counters, noisy=True):
    """Sample from `[sequence, vocab]`, at draft position 0."""
    return kernels.sample(scores[:, None], seeds, counters, torch.full(seeds.shape, noisy))[:, 0]


def after_top_k_top_p(kernels, scores, top_k, top_p):
    scores = scores.clone()
    kernels.apply_top_k_top_p(scores, top_k, top_p)
    return scores


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize("spread", [0, 3])
def test_sample_matches_the_reference(cpu, vocab_size, spread):
    scores = torch.randn(8, 3, vocab_size) * spread
    scores[::3, :, 1::2] = -torch.inf
    seeds, counters = random_seeds_and_counters(8)
    noisy = torch.arange(8) % 4 > 0
    assert_same_bits(
        cpu.sample(scores, seeds, counters, noisy, first_draft_position=2),
        REFERENCE.sample(scores, seeds, counters, noisy, first_draft_position=2),
    )


def test_sample_adds_the_shared_noise_for_small_seeds_too(cpu):
    seeds = torch.arange(64) // 8
    counters = torch.arange(64) % 8
    sampled_ids = sample_rows(cpu, torch.zeros(64, 97), seeds, counters)
    assert_same_bits(sampled_ids, gumbel(seeds, counters, 97).argmax(dim=1))


def test_samples_follow_the_softmax(cpu):
    scores = torch.randn(19)
    num_samples = 20_000
    seeds, counters = random_seeds_and_counters(num_samples)
    sampled_ids = sample_rows(cpu, scores.repeat(num_samples, 1), seeds, counters)
    expected_counts = scores.double().softmax(0) * num_samples
    assert chisquare(sampled_ids.bincount(minlength=19), expected_counts).pvalue > 1e-3


@pytest.mark.parametrize("vocab_size", [1, 5, 97])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_scores_that_are_not_finite_still_give_a_token_of_the_vocabulary(cpu, vocab_size, value):
    scores = torch.full((4, vocab_size), value)
    scores[2:, -1] = 0
    cpu.apply_top_k_top_p(scores, top_k=torch.tensor([0, 3, 0, 3]), top_p=torch.full((4,), 0.5))
    for noisy in (False, True):
        sampled_ids = sample_rows(cpu, scores, *random_seeds_and_counters(4), noisy)
        assert ((sampled_ids >= 0) & (sampled_ids < vocab_size)).all()


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize("kind", ["plain", "tied", "masked", "flat", "far apart"])
def test_top_k_top_p_matches_the_reference(cpu, vocab_size, kind):
    # The rows have every combination of five top-k and four top-p.
    top_k = torch.tensor([0, 1, 4, 50, 10**6]).repeat_interleave(4)
    top_p = torch.tensor([0, 0.31, 0.93, 1]).repeat(5)
    scores = torch.randn(len(top_p), vocab_size) * 3
    if kind == "tied":
        scores = scores.round() + 0  # adding 0 turns -0.0 into 0.0
    elif kind == "masked":
        scores[:, 1:][torch.rand(len(scores), vocab_size - 1) < 0.9] = -torch.inf
    elif kind == "flat":
        scores *= 0.01
    elif kind == "far apart":
        scores[:, ::2] -= 10 ** (torch.rand(scores[:, ::2].shape) * 38)

    actual = after_top_k_top_p(cpu, scores, top_k, top_p)

    # Sums round differently, so the cut may lie anywhere between those of two very near top-p.
    margin = 1e-5 * (top_p < 1)
    narrow = after_top_k_top_p(REFERENCE, scores, top_k, top_p - margin)
    wide = after_top_k_top_p(REFERENCE, scores, top_k, top_p + margin)
    assert ((actual == narrow) | (actual == wide)).all()

    row = slice(-2, -1)
    assert_same_bits(after_top_k_top_p(cpu, scores[row], top_k[row], top_p[row]), actual[row])


def test_no_sequences_give_no_tokens(cpu):
    scores = torch.empty(0, 97)
    cpu.apply_top_k_top_p(scores, top_k=torch.empty(0, dtype=torch.int64), top_p=torch.empty(0))
    assert sample_rows(cpu, scores, *random_seeds_and_counters(0)).shape == (0,)
