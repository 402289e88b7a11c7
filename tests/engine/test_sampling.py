"""Speculation must not change what is sampled."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from splitflash.engine.draft_length.base import FixedPolicy
from splitflash.engine.lookup import policy as lookup_policy
from splitflash.engine.plan import DraftLength
from splitflash.kernels import composed
from splitflash.messages import SamplingOptions
from tests.support import checkpoints, families
from tests.support.rig import Rig, random_prompt
from tests.support.spies import on_each_plan

VOCAB = 5
LENGTH = 4
DRAWS = 4000
PROMPT = [1, 4, 2]


@pytest.fixture(scope="module")
def five_tokens(tmp_path_factory):
    """With five tokens, a random drafter is often right, and all answers can be listed."""
    folder = tmp_path_factory.mktemp("five_tokens")
    target = checkpoints.save_target(folder / "target", vocab_size=VOCAB)
    target.lm_head.weight.data *= 0.3
    target.save_pretrained(folder / "target")
    checkpoints.make_drafter(target).save_pretrained(folder / "dflash")
    checkpoints.make_drafter(target, dflash=checkpoints.SELECTOR).save_pretrained(
        folder / "dflash2"
    )
    families.save_small_model(target, folder / "draft_model", noise=1.0)
    samples = families.corpus(target, count=16)
    for family in ("dspark", "eagle3"):
        families.train(family, str(folder / "target"), samples, folder / family, steps=3)
    settings = {"model": str(folder / "target"), "speculative.num_speculative_tokens": 3}
    return target, folder, settings | {"kv_cache.max_tokens": 4096, "prefill.replicas": 0}


@torch.no_grad()
def exact_distribution(target, temperature=1.0, top_k=0, top_p=1.0):
    answers = torch.tensor(list(itertools.product(range(VOCAB), repeat=LENGTH)))
    sequences = torch.cat([torch.tensor(PROMPT).expand(len(answers), -1), answers], dim=1)
    scores = target(sequences).logits[:, len(PROMPT) - 1 : -1].flatten(0, 1)
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or VOCAB),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    probs = scores.double().softmax(-1).gather(1, answers.view(-1, 1)).view(answers.shape).prod(1)
    return dict(zip(map(tuple, answers.tolist()), probs.tolist(), strict=True))


class CyclingPolicy(FixedPolicy):
    def __init__(self, lengths):
        self._lengths = itertools.cycle(lengths)

    def choose(self, batch_size):
        return next(self._lengths)


def p_value(
    five_tokens, coupled=False, family="dflash", draws=DRAWS, lengths=None, lookup=False, **options
):
    """Sample many answers, and test their counts against the target's exact distribution."""
    target, folder, settings = five_tokens
    drafter = family if family == "ngram" else str(folder / family)
    rig = Rig(
        settings | {"speculative.model": drafter, "speculative.lookup": lookup}, checked=False
    )
    plans = []
    on_each_plan(rig.decode, plans.append)
    if lengths:
        rig.decode.engine.draft_length_policy = CyclingPolicy(lengths)
    results = [
        rig.submit(PROMPT, LENGTH, sampling=SamplingOptions(seed=seed, coupled=coupled, **options))
        for seed in range(draws)
    ]
    rig.finish(*reversed(results))
    assert {1, 2, 3} <= {count for result in results for count in result.trace}
    num_with_lookups = sum(bool(item.lookup_token_ids) for plan in plans for item in plan.decodes)
    assert (num_with_lookups > draws / 4) == lookup
    seen = Counter(tuple(r.tokens) for r in results)
    exact = exact_distribution(target, **options)
    assert all(exact[answer] > 0 for answer in seen)
    common = [answer for answer, p in exact.items() if p * draws >= 5]
    observed = [seen[a] for a in common]
    expected = [exact[a] * draws for a in common]
    rare = draws - sum(observed), draws - sum(expected)
    if rare[1] > 1e-6:
        observed = [*observed, rare[0]]
        expected = [*expected, rare[1]]
    return chisquare(observed, expected).pvalue


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize(
    "options", [{"temperature": 1.0}, {"temperature": 1.4, "top_k": 4, "top_p": 0.85}]
)
def test_answers_follow_the_targets_distribution(five_tokens, coupled, options):
    assert p_value(five_tokens, coupled, **options) > 0.001


@pytest.mark.parametrize("family", families.FAMILIES[1:])
def test_the_distribution_holds_for_the_other_drafter_families(five_tokens, family):
    assert p_value(five_tokens, family=family, temperature=1.0) > 0.001


def test_the_distribution_holds_where_confidence_ends_each_requests_drafts(five_tokens):
    lengths = [DraftLength(3, verify_threshold=0.2, continue_threshold=0.01)]
    assert p_value(five_tokens, family="eagle3", lengths=lengths, temperature=1.0) > 0.001


@pytest.mark.parametrize("family", ["ngram", *families.FAMILIES])
def test_the_distribution_holds_with_lookups(five_tokens, monkeypatch, family):
    # Only then are these short texts' matches long enough.
    monkeypatch.setattr(lookup_policy, "_MIN_MATCH_BESIDE_DRAFTER", 1)
    monkeypatch.setattr(lookup_policy, "_MIN_FIXED_MATCH", 1)
    assert p_value(five_tokens, family=family, lookup=True, temperature=1.0) > 0.001


def test_the_distribution_holds_at_a_draft_length_that_changes_every_step(five_tokens):
    lengths = [DraftLength(k) for k in (1, 3, 0, 2, 3)]
    assert p_value(five_tokens, lengths=lengths, temperature=1.0) > 0.001


def test_the_chi_squared_test_fails_for_a_verifier_that_accepts_too_readily(
    five_tokens, monkeypatch
):
    fair = composed.uniform
    monkeypatch.setattr(composed, "uniform", lambda *keys: fair(*keys) * 0.7)
    assert p_value(five_tokens, temperature=1.0) < 1e-6


def sample_three_seeds(settings, *, coupled, num_neighbours=0):
    rig = Rig(settings, seed=num_neighbours)
    for other in range(num_neighbours):
        sampling = SamplingOptions(
            other % 3 * 0.6, top_k=other % 2 * 5, seed=other, coupled=other % 4 == 1
        )
        rig.submit(random_prompt(5 + other), 30, sampling=sampling)
    results = [
        rig.submit(random_prompt(20), 30, sampling=SamplingOptions(0.6, 40, 0.95, 0, seed, coupled))
        for seed in (-(2**63), 1, 2**40)
    ]
    rig.finish(*results)
    return [result.tokens for result in results], [result.trace for result in results]


def test_at_fixed_k_a_seed_gives_one_answer_in_any_batch_and_topology(tiny):
    tokens, traces = sample_three_seeds(tiny.settings | {"prefill.replicas": 0}, coupled=False)
    assert sample_three_seeds(tiny.settings, coupled=False, num_neighbours=9) == (tokens, traces)
    assert len(set(map(tuple, tokens))) == 3
    assert max(map(max, traces)) > 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"speculative.num_speculative_tokens": 1},
        {"speculative.adaptive": True},
        {"transfer.draft_kv": "off"},
        {"scheduler.overlap": True, "scheduler.pad_batches": True, "kv_cache.max_tokens": 160},
    ],
)
def test_a_coupled_seed_does_not_depend_on_the_drafter(tiny, settings):
    plain = tiny.settings | {"prefill.replicas": 0, "speculative.model": "none"}
    tokens, traces = sample_three_seeds(tiny.settings | settings, coupled=True, num_neighbours=9)
    assert tokens == sample_three_seeds(plain, coupled=True)[0]
    assert max(map(max, traces)) > 1
