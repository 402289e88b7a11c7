"""The second phase of a run trains a student until its time is spent, and saves the drafter."""

import ctypes
import logging
import time

import torch

from splitflash.training.context import RunContext
from splitflash.training.corpus import Corpus, Sample
from splitflash.training.prompts import has_greedy_answer
from splitflash.training.run_folder import SAVE_INTERVAL_S, RunFolder
from splitflash.training.summary import RunSummary
from splitflash.training.trainer import Trainer, design_number_of

log = logging.getLogger(__name__)

_MAX_EVALUATIONS = 5
_MAX_EVALUATION_TIME_FRACTION = 0.1
_MIN_TIME_LEFT_FRACTION = 0.01  # keeps the learning rate of the last steps above zero

_HELD_OUT_ID_INTERVAL = 25
_MAX_HELD_OUT_SAMPLES = 48

# These are from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def train_student(run: RunContext) -> RunSummary | None:
    """Train the configured family, and evaluate it on held-out answers.

    The result is None if a signal came first. The trainer's state is saved in either case, and the
    time that earlier runs spent on this family counts.
    """
    start_time = time.monotonic()
    folder = run.folder
    family = run.config.family
    torch.set_num_threads(run.num_threads)
    torch.set_flush_denormal(True)  # denormal gradients would slow a CPU many times over
    _keep_freed_memory()

    training_samples, held_out = split_corpus(folder.corpus)
    saved_state = folder.load_trainer_state(family)
    trainer = Trainer(
        family,
        run.models.target,
        run.aux_layer_ids,
        training_samples,
        run.device,
        design_number=design_number_of(saved_state),
    )
    if saved_state:
        trainer.load_state_dict(saved_state)

    budget_s = run.config.training_budget_s(folder.generation_s)
    bar = run.progress.add_task("Training", total=budget_s, note="")
    had_drafter = folder.has_drafter()
    earlier_runs_s = trainer.elapsed_s
    last_save_s = trainer.elapsed_s
    last_evaluation_s = trainer.elapsed_s
    evaluation_duration_s = 0.0

    while not run.interrupted.is_set():
        # The final evaluation has to fit in the budget too. However short that is, one step runs.
        committed_s = trainer.elapsed_s + evaluation_duration_s
        if committed_s >= budget_s and trainer.num_steps > 0:
            break
        trainer.step(time_left_fraction=max(1 - committed_s / budget_s, _MIN_TIME_LEFT_FRACTION))

        interval_s = _evaluation_interval_s(budget_s, evaluation_duration_s)
        is_evaluation_due = trainer.elapsed_s > last_evaluation_s + interval_s
        is_final_evaluation_near = trainer.elapsed_s >= budget_s - interval_s / 2
        if is_evaluation_due and not is_final_evaluation_near:
            evaluation_start_time = time.monotonic()
            # An earlier run's drafter may be better than a half-trained one, so it stays for now.
            if not had_drafter:
                _save_drafter(trainer, folder)
            _evaluate(trainer, held_out, is_exact=False)
            evaluation_duration_s = time.monotonic() - evaluation_start_time
            last_evaluation_s = trainer.elapsed_s + evaluation_duration_s

        trainer.elapsed_s = earlier_runs_s + time.monotonic() - start_time
        note = f"{trainer.num_epochs:.1f} passes"
        run.progress.update(bar, completed=trainer.elapsed_s, note=note)
        if trainer.elapsed_s - last_save_s > SAVE_INTERVAL_S:
            folder.save_trainer_state(family, trainer.state_dict())
            last_save_s = trainer.elapsed_s

    if run.interrupted.is_set():
        folder.save_trainer_state(family, trainer.state_dict())
        return None

    # The whole budget is recorded as spent, so that repeating the command trains no further.
    trainer.elapsed_s = max(trainer.elapsed_s, budget_s)
    run.progress.update(bar, completed=budget_s)
    folder.save_trainer_state(family, trainer.state_dict())
    _save_drafter(trainer, folder)
    return RunSummary(
        acceptance_length=_evaluate(trainer, held_out, is_exact=True),
        num_held_out_answers=len(held_out),
        num_held_out_tokens=sum(sample.num_answer_tokens for sample in held_out),
        num_training_tokens=sum(sample.num_answer_tokens for sample in training_samples),
        num_steps=trainer.num_steps,
        num_epochs=trainer.num_epochs,
    )


def split_corpus(corpus: Corpus) -> tuple[list[Sample], list[Sample]]:
    """Return the training samples and the held-out ones, from a corpus of at least two.

    Samples are held out by their id and not at random, so that the split stays as it was when a
    resumed run adds to the corpus. Greedy answers are chosen, because evaluation assumes them.
    """
    eligible_ids = [
        sample_id
        for sample_id in sorted(corpus.sample_ids)
        if sample_id % _HELD_OUT_ID_INTERVAL == 0 and has_greedy_answer(sample_id)
    ]
    max_held_out = min(_MAX_HELD_OUT_SAMPLES, len(corpus.samples) - 1)
    held_out_ids = eligible_ids[:max_held_out]
    if not held_out_ids:
        held_out_ids = [min(corpus.sample_ids)]

    training_samples = []
    held_out = []
    for sample_id, sample in zip(corpus.sample_ids, corpus.samples, strict=True):
        if sample_id in held_out_ids:
            held_out.append(sample)
        else:
            training_samples.append(sample)
    return training_samples, held_out


def _keep_freed_memory() -> None:
    """Make glibc reuse the memory of a step's tensors, and not fault it in anew for each step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
    libc.mallopt(_M_TRIM_THRESHOLD, (2 << 30) - 1)  # the largest int, so it hardly ever trims


def _evaluation_interval_s(budget_s: float, evaluation_duration_s: float) -> float:
    """Return a time between evaluations that limits both their number and their total cost."""
    return max(budget_s / _MAX_EVALUATIONS, evaluation_duration_s / _MAX_EVALUATION_TIME_FRACTION)


def _evaluate(trainer: Trainer, held_out: list[Sample], *, is_exact: bool) -> float:
    acceptance_length = trainer.evaluate(held_out, is_exact=is_exact)
    log.info(
        "Step %d: acceptance length %.2f on %d held-out answers",
        trainer.num_steps,
        acceptance_length,
        len(held_out),
    )
    return acceptance_length


def _save_drafter(trainer: Trainer, folder: RunFolder) -> None:
    folder.save_drafter(trainer.student.export_config(), trainer.student.export_tensors())
