import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from splitflash.training import training_phase
from splitflash.training.config import TrainingConfig
from splitflash.training.run import train_draft
from splitflash.training.trainer import Trainer


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    """Return the options for a run of about a second on the tiny model, with one thread."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: {0})
    yield TrainingConfig(
        model=tiny.model,
        revision=None,
        out=tmp_path / "out",
        prompts=["Why?", "x" * 2000],  # the second is longer than the model's context
        minutes=0.02,
        family="eagle3",
        device="auto",
    )
    torch.set_flush_denormal(False)  # a run turns this on for the whole process


@pytest.fixture
def run_for_steps(monkeypatch):
    """Give a function that runs `train_draft` up to a number of steps, however long they take.

    It generates only the few tokens that any run needs, and none in a folder that has some.
    """

    def run(config, num_steps):
        minutes = 10
        real_step = Trainer.step

        def step(trainer, time_left_fraction):
            real_step(trainer, time_left_fraction)
            if trainer.num_steps == num_steps:
                later = time.monotonic() + 60 * minutes
                monkeypatch.setattr(
                    training_phase, "time", SimpleNamespace(monotonic=lambda: later)
                )

        monkeypatch.setattr(TrainingConfig, "generation_budget_s", 0)
        monkeypatch.setattr(Trainer, "step", step)
        return train_draft(replace(config, minutes=minutes))

    return run
