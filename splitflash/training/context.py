"""This module defines what the two phases of a training run share."""

import threading
from dataclasses import dataclass

from rich.progress import Progress

from splitflash.assembly.models import Models
from splitflash.training.config import TrainingConfig
from splitflash.training.run_folder import RunFolder


@dataclass(frozen=True)
class RunContext:
    """`train_draft` makes one context, and hands it to each phase."""

    config: TrainingConfig
    models: Models  # the target and its tokenizer
    aux_layer_ids: tuple[int, ...]  # the target layers whose outputs the corpus stores
    folder: RunFolder
    device: str  # "cpu" or "cuda"
    num_threads: int
    progress: Progress  # each phase adds a bar, with a field called `note`
    interrupted: threading.Event  # once this is set, a phase saves its work and returns
