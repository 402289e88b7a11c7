"""Runs the engine to fill a corpus with answers, and the hidden states that they came from."""

import itertools
from collections.abc import Iterator

import torch

from splitflash.assembly.runner import RunnerBuilder
from splitflash.engine.cache.block_table import BlockTable
from splitflash.engine.cache.spec import CacheSpec, pages_for
from splitflash.engine.core import Engine
from splitflash.engine.request import Request
from splitflash.engine.runner.recorder import HiddenStateRecorder
from splitflash.engine.spec import EngineSpec, SchedulerLimits
from splitflash.kernels.interface import Kernels
from splitflash.messages import Job
from splitflash.models.cache_groups import (
    RECORDED_HIDDEN_STATES,
    recorded_hidden_states_group,
    target_groups,
)
from splitflash.models.spec import ModelSpec
from splitflash.training.corpus import Sample
from splitflash.training.prompts import PromptSource

_PAGE_SIZE = 8
_BATCH_TOKENS = 512
_MAX_RUNNING = {"cpu": 48, "cuda": 128}  # enough for the products to outweigh reading the weights


class Generator:
    """Keeps an engine full of samples. A job's id is its sample's id."""

    def __init__(
        self,
        model: ModelSpec,
        aux_layer_ids: tuple[int, ...],
        prompts: PromptSource,
        kernels: Kernels,
        device: str,
    ) -> None:
        spec = _engine_spec(model, aux_layer_ids, prompts.max_length, device)
        self._engine = Engine(RunnerBuilder(spec, kernels).build(spec))
        self._scheduler = self._engine.scheduler
        self._prompts = prompts
        # For some samples, the model first writes the question that it will then answer.
        self._questions: set[Request] = set()
        # A finished request has given up its block table, so each one's is noted while it runs.
        self._block_tables: dict[Request, BlockTable] = {}
        self._engine.on_plan = lambda plan: self._note_block_tables()

    def steps(self, done: set[int]) -> Iterator[dict[int, Sample]]:
        """After each step, yield the samples that it finished, by ids that are not yet `done`."""
        sample_ids = (sample_id for sample_id in itertools.count() if sample_id not in done)
        self._fill(sample_ids)
        for outputs in self._engine.run_until_idle():
            samples = {}
            for output in outputs:
                if output.finish_reason and (sample := self._finish(output.request)):
                    samples[int(output.request.job.id)] = sample
            yield samples
            self._fill(sample_ids)

    def unfinished(self) -> dict[int, Sample]:
        """Return the answers under way, as far as they have come."""
        return {
            int(request.job.id): self._to_sample(request)
            for request in self._block_tables
            if request.block_tables  # otherwise it has been preempted
            and request.num_computed_tokens == len(request.token_ids) - 1
            and request.num_output_tokens > 1
        }

    def _fill(self, sample_ids: Iterator[int]) -> None:
        scheduler = self._scheduler
        while len(scheduler.running) + len(scheduler.waiting) < scheduler.limits.max_running:
            sample_id = next(sample_ids)
            if question := self._prompts.question(sample_id):
                self._questions.add(self._start(question))
            else:
                self._start(self._prompts.answer(sample_id))

    def _start(self, job: Job) -> Request:
        request = Request(job)
        self._scheduler.add_request(request)
        return request

    def _note_block_tables(self) -> None:
        pool = self._engine.spec.cache.pool_of[RECORDED_HIDDEN_STATES]
        for request in self._scheduler.running:
            if request not in self._questions:
                self._block_tables[request] = request.block_tables[pool.name]

    def _finish(self, request: Request) -> Sample | None:
        if request in self._questions:
            self._questions.remove(request)
            self._start(self._prompts.answer(int(request.job.id), request.output_token_ids))
            return None
        # The request's pages are free by now, but keep their contents until the next step.
        sample = self._to_sample(request) if request.num_output_tokens > 1 else None
        self._block_tables.pop(request, None)
        return sample

    def _to_sample(self, request: Request) -> Sample:
        hidden_states = HiddenStateRecorder.read(
            self._engine.runner.caches,
            page_ids=self._block_tables[request].page_ids,
            num_tokens=len(request.token_ids) - 1,  # the last token has not been through the model
        )
        return Sample(
            token_ids=torch.tensor(request.token_ids),
            aux_hidden_states=hidden_states.to("cpu", torch.bfloat16),
            num_prompt_tokens=len(request.job.prompt_token_ids),
        )


def _engine_spec(
    model: ModelSpec, aux_layer_ids: tuple[int, ...], max_length: int, device: str
) -> EngineSpec:
    architecture = model.architecture
    # The last of the ids is the last layer, which is recorded after the final norm.
    recorded_layer_ids = (*aux_layer_ids[:-1], len(architecture.layers))
    groups = (
        *target_groups(architecture),
        recorded_hidden_states_group(architecture, len(recorded_layer_ids)),
    )
    max_running = _MAX_RUNNING[device]
    # Most samples are far shorter than the longest, so the cache has room for a third as many.
    num_pages = (max_running // 3 + 1) * pages_for(max_length + 1, _PAGE_SIZE)
    limits = SchedulerLimits(
        max_batch_tokens=_BATCH_TOKENS,
        prefill_chunk=_BATCH_TOKENS,
        max_running=max_running,
        max_model_len=max_length,
    )
    return EngineSpec(
        model=model,
        drafter=None,
        limits=limits,
        cache=CacheSpec.without_windows(groups, _PAGE_SIZE, num_pages, num_states=max_running),
        dtype=model.dtype,
        device=device,
        recorded_layer_ids=recorded_layer_ids,
    )
