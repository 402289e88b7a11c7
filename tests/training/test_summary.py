"""A run's summary says how much was held out, and warns when its figure cannot be trusted."""

from dataclasses import replace

import pytest

from splitflash.training.corpus import Corpus
from splitflash.training.summary import RunSummary
from splitflash.training.training_phase import split_corpus

LONG_RUN = RunSummary(
    acceptance_length=2.413,
    num_held_out_answers=48,
    num_held_out_tokens=6100,
    num_training_tokens=250_000,
    num_steps=1200,
    num_epochs=7.2,
)
WARNING = "too short to judge"


def test_a_long_run_gets_its_figures_and_no_warning():
    assert LONG_RUN.describe().splitlines() == [
        "Training steps: 1,200, in 7.2 passes over 250,000 tokens.",
        "Held-out answers: 48, with 6,100 tokens. The drafter's acceptance length on them is 2.41.",
    ]


@pytest.mark.parametrize(
    "shortage", [{"num_steps": 2}, {"num_held_out_answers": 3}, {"num_held_out_tokens": 400}]
)
def test_any_one_shortage_brings_the_warning(shortage):
    assert WARNING in replace(LONG_RUN, **shortage).describe()


def test_a_figure_is_called_too_low_only_if_it_can_be_trusted():
    poor_run = replace(LONG_RUN, acceptance_length=1.1)
    assert "too low" in poor_run.describe()
    assert "too low" not in replace(poor_run, num_steps=2).describe()


def test_a_run_of_two_steps_counts_its_answers_and_warns(config, run_for_steps, monkeypatch):
    # With only two answers, the held-out part would be as large as the other.
    monkeypatch.setattr("splitflash.training.generation_phase._MIN_SAMPLES", 5)
    summary = run_for_steps(config, num_steps=2)

    corpus = Corpus(config.out / "training")
    _, held_out = split_corpus(corpus)
    assert summary.num_steps == 2
    assert summary.num_held_out_answers == len(held_out)
    assert summary.num_held_out_tokens == sum(sample.num_answer_tokens for sample in held_out)
    assert summary.num_training_tokens + summary.num_held_out_tokens == corpus.num_answer_tokens
    assert WARNING in summary.describe()
