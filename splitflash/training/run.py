"""This is the entry point of `splitflash train-draft`. It generates a corpus, and then trains."""

import logging
import os
import threading

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from splitflash.assembly.models import Models
from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.router.text.chat_template import ChatSettings
from splitflash.signals import first_signal_calls
from splitflash.training.config import TrainingConfig
from splitflash.training.context import RunContext
from splitflash.training.corpus import choose_aux_layer_ids
from splitflash.training.generation_phase import generate_corpus
from splitflash.training.prompts import check_chats
from splitflash.training.run_folder import RunFolder, RunIdentity, check_output_folder
from splitflash.training.summary import RunSummary
from splitflash.training.training_phase import train_student

log = logging.getLogger(__name__)


def train_draft(config: TrainingConfig) -> RunSummary | None:
    """Train a drafter into `config.out`, or resume the run that is there.

    The result is None if a signal interrupted the run, whose progress is then saved.
    """
    check_output_folder(config.out)  # before the download, which may take long
    target = describe_model(Checkpoint.find(config.model, config.revision))
    chat_settings = ChatSettings(
        template=config.chat_template, default_variables=config.chat_template_kwargs
    )
    models = Models(target, {}, chat_settings)
    check_chats(models, config)
    models.download()
    device = _resolve_device(config.device)

    identity = RunIdentity.compute(config.model, target.checkpoint, config.prompts, chat_settings)
    folder = RunFolder(config.out, identity)
    if folder.is_resumed:
        log.info("Resuming the run in %s", config.out)

    run = RunContext(
        config=config,
        models=models,
        aux_layer_ids=choose_aux_layer_ids(len(target.architecture.layers)),
        folder=folder,
        device=device,
        num_threads=len(os.sched_getaffinity(0)),
        progress=_make_progress_display(),
        interrupted=threading.Event(),
    )
    with first_signal_calls(run.interrupted.set), run.progress:
        generate_corpus(run)
        if run.interrupted.is_set():
            return None
        return train_student(run)


def _resolve_device(requested: str) -> str:
    if requested == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if requested == "cuda" and not torch.cuda.is_available():
        raise SetupError("--device is cuda, but torch finds no GPU. Use --device cpu.")
    return requested


def _make_progress_display() -> Progress:
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[note]}"),
        console=Console(stderr=True),
    )
