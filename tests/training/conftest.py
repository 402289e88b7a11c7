import os

import pytest
import torch

from splitflash.training.config import TrainingConfig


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
