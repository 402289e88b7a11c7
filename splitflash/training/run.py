"""One `train-draft`: generation and then training, each within its share of the time."""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from splitflash.assembly.models import Models
from splitflash.errors import SetupError
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.select import select_kernels
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.models.weights import Weights
from splitflash.signals import first_signal_calls
from splitflash.training.corpus import Sample, choose_taps
from splitflash.training.generate import Generator
from splitflash.training.prompts import Curriculum
from splitflash.training.run_folder import Recipe, Workspace, check_free
from splitflash.training.trainer import Trainer

log = logging.getLogger(__name__)

_GENERATION_SHARE = 0.5
_SAVE_EVERY_S = 60
_EXAMS, _EXAM_SHARE = 5, 0.1  # at most, in a run and of its time
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.04, 48


@dataclass(frozen=True)
class TrainingConfig:
    model: str
    revision: str | None
    out: Path
    prompts: Sequence[str]
    minutes: float
    family: str
    device: str


def train_draft(order: TrainingConfig) -> float | None:
    """The drafter's acceptance length on held-out answers, or None if a signal came first."""
    check_free(order.out)
    models = Models(describe_model(Checkpoint.find(order.model, order.revision)), {})
    models.download()
    run = _Run(order, models)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, TextColumn("{task.fields[note]}"), console=Console(stderr=True))
    with first_signal_calls(run.stop.set), bar:
        run.generate(bar)
        return None if run.stop.is_set() else run.train(bar)


class _Run:
    def __init__(self, order: TrainingConfig, models: Models) -> None:
        self.order, self.model, self.stop = order, models.target, threading.Event()
        self.device, self.threads = _device(order.device), len(os.sched_getaffinity(0))
        self.curriculum = Curriculum(models, order.prompts)
        self.taps = choose_taps(len(self.model.architecture.layers))
        weights = Weights(self.model.checkpoint, ReferenceKernels(), torch.float32, "cpu")
        prompts = hashlib.sha256(json.dumps(order.prompts).encode()).hexdigest()[:16]
        self.files = Workspace(order.out, Recipe(order.model, weights.fingerprint(), prompts))
        if self.files.resumed:
            log.info("Resuming the run in %s", order.out)

    def generate(self, bar: Progress) -> None:
        files, corpus = self.files, self.files.corpus
        budget_s = self.order.minutes * 60 * _GENERATION_SHARE
        if files.generation_s >= budget_s and len(corpus.samples) > 1:
            return
        task, started = bar.add_task("Generating", total=budget_s, note=""), time.monotonic()
        dtype = getattr(torch, self.model.dtype)
        old_gpu = self.device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
        kernels = select_kernels(
            "reference" if old_gpu else "auto", self.device, dtype, self.threads
        )
        generator = Generator(self.model, self.taps, self.curriculum, kernels, self.device)
        pending: dict[int, Sample] = {}
        before_s = saved_s = files.generation_s
        for finished in generator.steps(done=set(corpus.sources)):
            pending |= finished
            spent_s = before_s + time.monotonic() - started
            out_of_room = files.disk_is_full
            last = self.stop.is_set()  # a resumed run starts the answers under way anew
            if not last and (spent_s >= budget_s or out_of_room):
                pending |= generator.unfinished()
                # However short the time, training needs a sample, and its exam another.
                last = len({*corpus.sources, *pending}) > 1
            tokens = corpus.answer_tokens + sum(s.answer_length for s in pending.values())
            bar.update(task, completed=spent_s, note=f"{tokens:,} tokens")
            if last or (spent_s - saved_s > _SAVE_EVERY_S and spent_s < budget_s):
                corpus.add(pending)
                pending, files.generation_s = {}, (saved_s := spent_s)
                if last or not bar.console.is_terminal:
                    log.info(
                        "Generated %s tokens in %d answers", f"{tokens:,}", len(corpus.samples)
                    )
            if last:
                if out_of_room:
                    log.warning("Generation ends early: the disk of %s is nearly full", files.out)
                return

    def train(self, bar: Progress) -> float | None:
        files, family, started = self.files, self.order.family, time.monotonic()
        torch.set_num_threads(self.threads)
        torch.set_flush_denormal(True)  # small gradients would slow a CPU many times over
        held_out, samples = self._split()
        trainer = Trainer(family, self.model, self.taps, samples, self.device)
        if state := files.load_state(family):
            trainer.resume(state)
        total_s = self.order.minutes * 60
        budget_s = total_s - min(files.generation_s, total_s * _GENERATION_SHARE)
        earlier_drafter = files.has_drafter  # it stands until this one is finished
        task = bar.add_task("Training", total=budget_s, note="")
        before_s = saved_s = examined_s = trainer.seconds
        exam_s = 0.0  # how long one takes, so that the last fits in the budget
        while not self.stop.is_set() and (trainer.seconds + exam_s < budget_s or not trainer.steps):
            trainer.step(share_left=max(1 - (trainer.seconds + exam_s) / budget_s, 0.01))
            pause_s = max(budget_s / _EXAMS, exam_s / _EXAM_SHARE)
            if examined_s + pause_s < trainer.seconds < budget_s - pause_s / 2:
                begun = time.monotonic()
                self._examine(trainer, held_out, save=not earlier_drafter)
                exam_s = time.monotonic() - begun
                examined_s = trainer.seconds + exam_s
            trainer.seconds = before_s + time.monotonic() - started
            passes = trainer.samples_seen / len(samples)
            bar.update(task, completed=trainer.seconds, note=f"{passes:.1f} passes")
            if trainer.seconds - saved_s > _SAVE_EVERY_S:
                files.save_state(family, trainer.state())
                saved_s = trainer.seconds
        if not (interrupted := self.stop.is_set()):
            trainer.seconds = max(trainer.seconds, budget_s)
            bar.update(task, completed=budget_s)
        files.save_state(family, trainer.state())
        return None if interrupted else self._examine(trainer, held_out, save=True)

    def _examine(self, trainer: Trainer, held_out: list[Sample], *, save: bool) -> float:
        if save:
            self.files.save_drafter(trainer.student.config(), trainer.student.tensors())
        length = trainer.acceptance_length(held_out)
        log.info(
            "Step %d: acceptance length %.2f on %d held-out answers",
            *(trainer.steps, length, len(held_out)),
        )
        return length

    def _split(self) -> tuple[list[Sample], list[Sample]]:
        """By each sample's number, so that more generation moves none to the other side."""
        corpus, every = self.files.corpus, round(1 / _HELD_OUT_SHARE)
        held = [
            n for n in sorted(corpus.sources) if n % every == 0 and self.curriculum.is_greedy(n)
        ]
        held = held[: min(_MOST_HELD_OUT, len(corpus.sources) - 1)] or [min(corpus.sources)]
        pairs = list(zip(corpus.sources, corpus.samples, strict=True))
        return [s for n, s in pairs if n in held], [s for n, s in pairs if n not in held]


def _device(name: str) -> str:
    if name == "cuda" and not torch.cuda.is_available():
        raise SetupError("--device is cuda, but torch finds no GPU. Use --device cpu.")
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
