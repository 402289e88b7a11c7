"""The first phase of a run adds the target's answers to the corpus until its time is spent."""

import logging
import time

import torch

from splitflash.kernels.select import select_kernels
from splitflash.training.context import RunContext
from splitflash.training.corpus import Sample
from splitflash.training.generate import Generator
from splitflash.training.prompts import PromptSource
from splitflash.training.run_folder import SAVE_INTERVAL_S

log = logging.getLogger(__name__)

# However short the run is, it needs one sample to train on and another to evaluate on.
_MIN_SAMPLES = 2
_MIN_TRITON_CAPABILITY = (8, 0)


def generate_corpus(run: RunContext) -> None:
    """Generate samples until the time is spent, the disk is nearly full or a signal arrives.

    The time that earlier runs spent in the same folder counts, so there may be nothing to do.
    """
    folder = run.folder
    corpus = folder.corpus
    budget_s = run.config.generation_budget_s
    if folder.generation_s >= budget_s and len(corpus.samples) >= _MIN_SAMPLES:
        return

    bar = run.progress.add_task("Generating", total=budget_s, note="")
    start_time = time.monotonic()
    earlier_runs_s = folder.generation_s
    generator = _make_generator(run)
    unsaved: dict[int, Sample] = {}

    for finished in generator.steps(done=set(corpus.sample_ids)):
        unsaved |= finished
        elapsed_s = earlier_runs_s + time.monotonic() - start_time
        is_out_of_time = elapsed_s >= budget_s
        is_out_of_disk = folder.is_disk_nearly_full()

        # After an interrupt the unfinished answers are dropped, since a resumed run generates them
        # in full. When the phase ends for good, they are kept as far as they have come.
        should_stop = run.interrupted.is_set()
        if not should_stop and (is_out_of_time or is_out_of_disk):
            unsaved |= generator.unfinished()
            should_stop = len({*corpus.sample_ids, *unsaved}) >= _MIN_SAMPLES

        num_unsaved_tokens = sum(sample.num_answer_tokens for sample in unsaved.values())
        num_tokens = corpus.num_answer_tokens + num_unsaved_tokens
        run.progress.update(bar, completed=elapsed_s, note=f"{num_tokens:,} tokens")

        is_save_due = elapsed_s - folder.generation_s > SAVE_INTERVAL_S and not is_out_of_time
        if should_stop or is_save_due:
            corpus.add_shard(unsaved)
            folder.save_generation_time(elapsed_s)
            unsaved = {}
            # On a terminal the bar shows the progress, so only the total is logged.
            if should_stop or not run.progress.console.is_terminal:
                log.info(
                    "Generated %s tokens in %d answers", f"{num_tokens:,}", len(corpus.samples)
                )

        if should_stop:
            if is_out_of_disk:
                log.warning("Generation ends early: the disk of %s is nearly full", folder.out)
            return


def _make_generator(run: RunContext) -> Generator:
    target = run.models.target
    backend = "auto"
    if run.device == "cuda" and torch.cuda.get_device_capability() < _MIN_TRITON_CAPABILITY:
        backend = "reference"
    kernels = select_kernels(backend, run.device, getattr(torch, target.dtype), run.num_threads)
    prompt_source = PromptSource(run.models, run.config.prompts)
    return Generator(target, run.aux_layer_ids, prompt_source, kernels, run.device)
