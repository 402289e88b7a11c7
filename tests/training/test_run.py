"""These tests run `train-draft` on the tiny model. None depends on how much a short run learns."""

import itertools
import json
import signal
import subprocess
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from splitflash.errors import SetupError
from splitflash.training import training_phase
from splitflash.training.config import TrainingConfig
from splitflash.training.corpus import Corpus
from splitflash.training.generate import Generator
from splitflash.training.run import train_draft
from splitflash.training.trainer import Trainer
from tests.support import checkpoints, families
from tests.support.rig import Rig, random_prompt
from tests.support.server import COMMAND

SHORTEST_MINUTES = 0.001
NEVER_FINISHING_MINUTES = 10  # for a run that the test interrupts


def read_corpus(config):
    return Corpus(config.out / "training")


def sample_with_id(corpus, sample_id):
    return corpus.samples[corpus.sample_ids.index(sample_id)]


def run_until_interrupted(config, owner, method_name, replacement):
    """Run with a method replaced by one that raises SIGINT, and check that the run says so."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method_name, replacement)
        assert train_draft(replace(config, minutes=NEVER_FINISHING_MINUTES)) is None


def interrupt_generation(config, at_step):
    real_steps = Generator.steps

    def steps(generator, done):
        for step, finished in enumerate(real_steps(generator, done), start=1):
            if step == at_step:
                signal.raise_signal(signal.SIGINT)
            yield finished

    run_until_interrupted(config, Generator, "steps", steps)


def interrupt_training(config, at_step):
    real_step = Trainer.step
    step_numbers = itertools.count(1)

    def step(trainer, time_left_fraction):
        if next(step_numbers) == at_step:
            signal.raise_signal(signal.SIGINT)
        real_step(trainer, time_left_fraction)

    run_until_interrupted(config, Trainer, "step", step)


def test_the_corpus_has_the_targets_own_answers_and_states(tiny, config):
    summary = train_draft(replace(config, minutes=0.04))
    assert summary.acceptance_length >= 1

    corpus = read_corpus(config)
    for sample in corpus.samples[:12]:
        expected = families.aux_hidden_states(tiny.target, sample.token_ids[None, :-1])[0]
        torch.testing.assert_close(sample.aux_hidden_states.float(), expected, atol=1e-3, rtol=1e-2)

    # Sample 0 has one of the user's prompts, and a greedy answer.
    sample = sample_with_id(corpus, 0)
    prompt = sample.token_ids[: sample.num_prompt_tokens].tolist()
    answer = sample.token_ids[sample.num_prompt_tokens :].tolist()
    assert answer == tiny.ref(prompt, len(answer))


def test_another_family_shares_the_corpus_and_more_minutes_add_to_it(tiny, config):
    train_draft(config)
    first_ids = read_corpus(config).sample_ids

    train_draft(replace(config, family="dspark"))
    assert read_corpus(config).sample_ids == first_ids
    drafter_settings = {"speculative.model": str(config.out), "speculative.method": "dspark"}
    rig = Rig(tiny.settings | drafter_settings)
    prompt = random_prompt(9)
    assert rig.generate(prompt, 12).tokens == tiny.ref(prompt, 12)

    train_draft(replace(config, minutes=0.06))
    all_ids = read_corpus(config).sample_ids
    assert all_ids[: len(first_ids)] == first_ids
    assert len(all_ids) > len(first_ids)
    assert len(set(all_ids)) == len(all_ids)


def test_an_interrupt_drops_unfinished_answers_and_the_next_run_generates_them(config):
    interrupt_generation(config, at_step=8)
    assert 0 not in read_corpus(config).sample_ids

    interrupt_generation(config, at_step=180)
    assert sample_with_id(read_corpus(config), 0).num_answer_tokens > 8


def test_interrupted_training_saves_its_steps_and_keeps_the_earlier_drafter(config, monkeypatch):
    train_draft(config)
    drafter_path = config.out / "model.safetensors"
    state_path = config.out / "training" / "eagle3.safetensors"
    earlier_drafter = drafter_path.read_bytes()
    earlier_steps = load_file(state_path)["optimizer.steps"]

    # The next run skips generation and evaluates at once, which is when a drafter could be saved.
    monkeypatch.setattr(TrainingConfig, "generation_budget_s", 0)
    monkeypatch.setattr(training_phase, "_MAX_EVALUATIONS", 1e9)
    interrupt_training(config, at_step=2)

    assert load_file(state_path)["optimizer.steps"] == earlier_steps + 2
    assert drafter_path.read_bytes() == earlier_drafter


def test_a_run_refuses_a_folder_that_is_not_its_own(config, tmp_path):
    train_draft(replace(config, minutes=SHORTEST_MINUTES))
    drafter = (config.out / "model.safetensors").read_bytes()
    other_model = tmp_path / "other"
    checkpoints.save_target(other_model, seed=1)
    plain_file = tmp_path / "file"
    plain_file.touch()

    for changes, message in (
        ({"model": str(other_model)}, "a run with another model"),
        ({"prompts": ["Why?"]}, "a run with other prompts"),
        ({"out": other_model}, "already holds a checkpoint"),
        ({"out": plain_file}, "is a file"),
        ({"out": plain_file / "below"}, "cannot write"),
    ):
        with pytest.raises(SetupError, match=message):
            train_draft(replace(config, **changes))
    assert (config.out / "model.safetensors").read_bytes() == drafter


def test_a_damaged_file_is_reported_with_the_way_out(config):
    config = replace(config, minutes=SHORTEST_MINUTES)
    train_draft(config)
    drafter = (config.out / "model.safetensors").read_bytes()

    for file_name, advice in (("eagle3.safetensors", "train anew"), ("run.json", "start anew")):
        (config.out / "training" / file_name).write_text("cut sho")
        with pytest.raises(SetupError, match=f"damaged.*{advice}"):
            train_draft(config)
    assert (config.out / "model.safetensors").read_bytes() == drafter


def test_the_command_locks_its_folder_and_resumes_after_an_interrupt(tiny, config):
    command = [*COMMAND, "train-draft", f"--model={tiny.model}", f"--out={config.out}"]
    record_path = config.out / "training" / "run.json"

    long_command = [*command, f"--minutes={NEVER_FINISHING_MINUTES}"]
    with subprocess.Popen(long_command, stderr=subprocess.PIPE, text=True) as first_run:
        while not record_path.exists():
            assert first_run.poll() is None
            time.sleep(0.05)
        with pytest.raises(SetupError, match="another train-draft"):
            train_draft(config)
        time.sleep(2)  # so that the signal arrives during generation
        first_run.send_signal(signal.SIGINT)
        _, stderr = first_run.communicate()
    assert "The same command resumes" in stderr
    assert first_run.returncode == 128 + signal.SIGINT

    stdout = subprocess.check_output([*command, "--minutes=0.01"], text=True)
    assert f"--draft {config.out}" in stdout
    assert "Held-out answers: " in stdout
    assert json.loads(record_path.read_text())["format"] == 1
    # safetensors alone would make the weights readable only by their owner.
    weights_mode = (config.out / "model.safetensors").stat().st_mode
    assert weights_mode == (config.out / "config.json").stat().st_mode


@pytest.mark.parametrize("family", ["eagle3", "dflash2", "dspark"])
def test_a_hybrid_target_gets_its_own_states_and_a_drafter(hybrid, config, family):
    train_draft(replace(config, model=hybrid.model, family=family))

    for sample in read_corpus(config).samples[:4]:
        expected = families.aux_hidden_states(hybrid.target, sample.token_ids[None, :-1])[0]
        torch.testing.assert_close(sample.aux_hidden_states.float(), expected, atol=1e-3, rtol=1e-2)
    rig = Rig(hybrid.settings | {"speculative.model": str(config.out)})
    prompt = random_prompt(20)
    assert rig.generate(prompt, 20).tokens == hybrid.ref(prompt, 20)
