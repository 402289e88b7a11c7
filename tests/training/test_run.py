"""`train-draft` on the tiny model. No assertion rests on how much a few seconds achieve."""

import itertools
import json
import os
import signal
import subprocess
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from splitflash.errors import SetupError
from splitflash.training import run
from splitflash.training.corpus import Corpus, choose_taps
from splitflash.training.generate import Generator
from splitflash.training.run import TrainingConfig, train_draft
from splitflash.training.trainer import Trainer
from tests.support import checkpoints
from tests.support.rig import Rig, random_prompt
from tests.support.server import COMMAND


@pytest.fixture
def order(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    yield TrainingConfig(
        tiny.model, None, tmp_path / "out", ["Why?", "x" * 2000], 0.02, "eagle3", "auto"
    )
    torch.set_flush_denormal(False)


def test_the_corpus_has_the_models_own_answers_and_states(tiny, order):
    assert train_draft(replace(order, minutes=0.04)) >= 1
    corpus = Corpus(order.out / "training")
    for sample in corpus.samples[:12]:
        with torch.no_grad():
            hidden = tiny.target(sample.tokens[None, :-1], output_hidden_states=True).hidden_states
        expected = torch.stack([hidden[tap + 1][0] for tap in choose_taps(3)], dim=1)
        torch.testing.assert_close(sample.states.float(), expected, atol=1e-3, rtol=1e-2)
    first = corpus.samples[corpus.sources.index(0)]  # a prompt of the user's, answered greedily
    prompt, answer = first.tokens.split([first.prompt_length, first.answer_length])
    assert answer.tolist() == tiny.ref(prompt.tolist(), len(answer))


def test_another_family_shares_the_corpus_and_more_minutes_add_to_it(tiny, order):
    train_draft(order)
    before = Corpus(order.out / "training").sources
    train_draft(replace(order, family="dspark"))
    assert Corpus(order.out / "training").sources == before
    rig = Rig(tiny.settings | {"speculative.model": str(order.out), "speculative.method": "dspark"})
    assert rig.generate(random_prompt(9), 12).tokens == tiny.ref(random_prompt(9), 12)

    train_draft(replace(order, minutes=0.06))
    after = Corpus(order.out / "training").sources
    assert after[: len(before)] == before
    assert len(set(after)) == len(after) > len(before)


def signal_at(monkeypatch, owner, method, call):
    original, calls = getattr(owner, method), itertools.count(1)

    def signalling(*args, **keywords):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return original(*args, **keywords)

    monkeypatch.setattr(owner, method, signalling)


def test_an_interrupt_keeps_whole_answers_and_leaves_no_gap(tiny, order, monkeypatch):
    signal_at(monkeypatch, Generator, "_step", 8)
    assert train_draft(replace(order, minutes=10)) is None
    assert 0 not in Corpus(order.out / "training").sources  # it was under way
    signal_at(monkeypatch, Generator, "_step", 180)
    assert train_draft(replace(order, minutes=10)) is None
    corpus = Corpus(order.out / "training")
    first = corpus.samples[corpus.sources.index(0)]
    assert first.answer_length > 8


def test_interrupted_training_goes_on_and_spares_the_earlier_drafter(order, monkeypatch):
    train_draft(order)
    drafter, state = order.out / "model.safetensors", order.out / "training" / "eagle3.safetensors"
    saved, steps = drafter.read_bytes(), load_file(state)["optimizer.steps"]
    monkeypatch.setattr(run, "_GENERATION_SHARE", 0)
    monkeypatch.setattr(run, "_EXAMS", 1e9)
    signal_at(monkeypatch, Trainer, "step", 2)
    assert train_draft(replace(order, minutes=10)) is None
    assert load_file(state)["optimizer.steps"] == steps + 2
    assert drafter.read_bytes() == saved


def test_a_run_never_takes_over_what_is_not_its_own(tiny, order, tmp_path):
    train_draft(replace(order, minutes=0.001))
    checkpoints.save_target(tmp_path / "other", seed=1)
    (tmp_path / "file").touch()
    saved = (order.out / "model.safetensors").read_bytes()
    for changes, named in (
        ({"model": str(tmp_path / "other")}, "a run with another model"),
        ({"prompts": ["Why?"]}, "a run with other prompts"),
        ({"out": tmp_path / "other"}, "already holds a checkpoint"),
        ({"out": tmp_path / "file"}, "is a file"),
        ({"out": tmp_path / "file" / "below"}, "cannot write"),
    ):
        with pytest.raises(SetupError, match=named):
            train_draft(replace(order, **changes))
    for name, named in (("eagle3.safetensors", "train anew"), ("run.json", "start anew")):
        (order.out / "training" / name).write_text("cut sho")
        with pytest.raises(SetupError, match=f"damaged.*{named}"):
            train_draft(replace(order, minutes=0.001))
    assert (order.out / "model.safetensors").read_bytes() == saved


def test_the_command_resumes_after_an_interrupt(tiny, order):
    command = [*COMMAND, "train-draft", f"--model={tiny.model}", f"--out={order.out}"]
    record = order.out / "training" / "run.json"
    with subprocess.Popen([*command, "--minutes=10"], stderr=subprocess.PIPE, text=True) as first:
        while not record.exists():
            assert first.poll() is None
            time.sleep(0.05)
        with pytest.raises(SetupError, match="another train-draft"):
            train_draft(order)
        time.sleep(2)
        first.send_signal(signal.SIGINT)
        assert "The same command resumes" in first.communicate()[1]
    assert first.returncode == 130

    printed = subprocess.check_output([*command, "--minutes=0.01"], text=True)
    assert f"--draft {order.out}" in printed
    assert json.loads(record.read_text())["format"] == 1
    modes = {(order.out / name).stat().st_mode for name in ("config.json", "model.safetensors")}
    assert len(modes) == 1
