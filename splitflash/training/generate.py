"""Runs the engine to fill a corpus.

The states to keep take the place of draft KV. So they are paged with the target's, and a prefix
that many samples share is computed once.
"""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from splitflash.drafters.base import DrafterSpec, DraftKVWriter, Proposer
from splitflash.drafters.config import DrafterConfig
from splitflash.engine.core import Engine
from splitflash.engine.request import PageTable, Request
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import DRAFT, TARGET, EngineSpec, Limits, Paging, pages_for
from splitflash.kernels.base import AttentionMetadata, Kernels
from splitflash.messages import Job
from splitflash.models.spec import AttentionSpec, ModelSpec
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights
from splitflash.training.corpus import Sample
from splitflash.training.prompts import Curriculum

_PAGE_SIZE = 8
_RUNNING = {"cpu": 48, "cuda": 128}  # enough for the products to outweigh reading the weights


@dataclass(frozen=True)
class _Recorder(DrafterSpec):
    """Each tap is a layer of its cache, with half of the state as K and half as V."""

    @classmethod
    def describe(cls, config: DrafterConfig) -> Self:
        raise TypeError("a recorder has no checkpoint")

    def load(self, weights: Weights, target: Transformer, positions: int) -> DraftKVWriter:
        return self

    def store(
        self,
        tokens: Tensor,
        aux_hidden_states: list[Tensor],
        cache: Tensor,
        batch: AttentionMetadata,
    ) -> None:
        states = torch.stack(aux_hidden_states, dim=1).unflatten(2, (2, -1))
        cache[batch.slot_mapping // _PAGE_SIZE, 0, :, :, batch.slot_mapping % _PAGE_SIZE] = states

    def load_proposer(self, weights: Weights, slots: int) -> Proposer:
        raise TypeError("a recorder drafts nothing")


class Generator:
    def __init__(
        self,
        model: ModelSpec,
        taps: tuple[int, ...],
        curriculum: Curriculum,
        kernels: Kernels,
        device: str,
    ) -> None:
        """The last of `taps` is the last layer. It is recorded after the final norm."""
        arch, length, running = model.architecture, curriculum.max_length, _RUNNING[device]
        shape = replace(
            arch,
            num_kv_heads=1,
            head_dim=arch.hidden_size // 2,
            layers=(AttentionSpec(),) * len(taps),
        )
        recorder = _Recorder(model.checkpoint, shape, (*taps[:-1], len(arch.layers)), 0, None)
        paging = Paging(_PAGE_SIZE, (running // 3 + 1) * pages_for(length + 1, _PAGE_SIZE))
        limits = Limits(512, 512, running, length, paging, paging)
        spec = EngineSpec(model, recorder, limits, model.dtype, device)
        self._engine, self._curriculum = Engine(ModelRunner(spec, kernels)), curriculum
        self._step_done = threading.Semaphore(0)
        self._engine.on_step_done = self._step_done.release
        self._questions: set[Request] = set()
        self._tables: dict[Request, PageTable] = {}  # of the answers under way

    def steps(self, done: set[int]) -> Iterator[dict[int, Sample]]:
        """After each step, the samples that it finished, by numbers that are not yet `done`."""
        numbers = (n for n in itertools.count() if n not in done)
        scheduler = self._engine.scheduler
        while True:
            while len(scheduler.admitted) + len(scheduler.waiting) < scheduler.limits.max_running:
                n = next(numbers)
                if question := self._curriculum.question(n):
                    self._questions.add(self._start(question))
                else:
                    self._start(self._curriculum.answer(n))
            yield self._step()

    def unfinished(self) -> dict[int, Sample]:
        """The answers under way, as far as they have come."""
        running = [r for r in self._tables if r.tables and r.computed == len(r.tokens) - 1]
        return {int(r.job.id): self._sample(r) for r in running if r.generated > 1}

    def _start(self, job: Job) -> Request:
        self._engine.scheduler.add(request := Request(job))
        return request

    def _step(self) -> dict[int, Sample]:
        self._engine.launch()
        for request in self._engine.scheduler.admitted:
            if request not in self._questions:
                self._tables[request] = request.tables[TARGET]
        self._step_done.acquire()
        finished = {}
        for request in (e.request for e in self._engine.commit() if e.finish_reason):
            n = int(request.job.id)
            if request in self._questions:
                self._questions.remove(request)
                self._start(
                    self._curriculum.answer(n, request.tokens[len(request.job.prompt_token_ids) :])
                )
                continue
            if request.generated > 1:
                finished[n] = self._sample(request)  # freed pages last until the next launch
            del self._tables[request]
        return finished

    def _sample(self, request: Request) -> Sample:
        pages = self._engine.runner.caches[DRAFT][self._tables[request].pages, 0]
        states = pages.permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(2)[: len(request.tokens) - 1]
        kept = states.to("cpu", torch.bfloat16)
        return Sample(torch.tensor(request.tokens), kept, len(request.job.prompt_token_ids))
