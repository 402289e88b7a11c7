"""The Ray actor that hosts one worker. Ray starts and watches it, and carries no request."""

import gc
import os
import uuid
from dataclasses import dataclass

import ray
import torch

from splitflash.config.schema import DraftTransfer, RoleName
from splitflash.decode_worker.worker import DecodeWorker
from splitflash.engine.core import Engine
from splitflash.engine.grammar import Vocabulary
from splitflash.engine.runner import Runner
from splitflash.engine.spec import TARGET, EngineSpec
from splitflash.errors import SetupError
from splitflash.kernels.select import select_kernels, verified_page_sizes
from splitflash.logs import configure_logging
from splitflash.models.spec import Architecture
from splitflash.prefill_worker.worker import PrefillWorker
from splitflash.transfer.handshake import Card
from splitflash.transfer.nixl_agent import NixlTransport, ucx_advice
from splitflash.transfer.transport import TransferError
from splitflash.worker.base import Worker
from splitflash.worker.loop import Loop


@dataclass(frozen=True)
class Handoff:
    draft_kv: DraftTransfer
    timeout_s: float


@dataclass(frozen=True)
class Loaded:
    name: str
    role: RoleName
    pid: int
    endpoint: str
    kernels: str
    card: Card | None


class WorkerActor:
    """Its methods are the stages of a start, in order."""

    def __init__(self, name: str, role: RoleName) -> None:
        configure_logging()
        self._name, self._role = name, role

    def host(self) -> str:
        return ray.util.get_node_ip_address()

    def choose_kernels(
        self, backend: str, device: str, dtype: str, threads: int | None, workers_here: int
    ) -> None:
        # Workers take a share each of a large host. On a small one, the busy worker needs it all.
        cores = len(os.sched_getaffinity(0))
        self._threads = threads or min(max(min(cores, 2), cores // workers_here), 16)
        self._device, self._dtype = device, getattr(torch, dtype)
        self._kernels = select_kernels(backend, device, self._dtype, self._threads)

    def verify(
        self, architectures: dict[str, Architecture], page_sizes: frozenset[int]
    ) -> dict[str, frozenset[int]]:
        return {
            group: verified_page_sizes(
                self._kernels,
                page_sizes,
                (arch.heads, arch.kv_heads, arch.head_dim),
                self._dtype,
                self._device,
            )
            for group, arch in architectures.items()
        }

    def load(self, spec: EngineSpec, vocabulary: Vocabulary, handoff: Handoff | None) -> Loaded:
        engine = Engine(Runner(spec, self._kernels, vocabulary))
        _ = vocabulary.compiled  # now, and not in the middle of others' streams
        incarnation, transport = uuid.uuid4().hex[:12], None
        if handoff:
            caches = engine.runner.caches
            travelling = {TARGET: caches[TARGET]} if handoff.draft_kv == "off" else caches
            transport = NixlTransport(f"{self._name}-{incarnation}", travelling)
        self._transport = transport  # a prefill worker never calls it, but it serves the reads
        whole = handoff is not None and handoff.draft_kv == "full"
        timeout_s = handoff.timeout_s if handoff else 0
        self._worker: Worker = (
            PrefillWorker(self._name, incarnation, engine, whole_draft=whole, timeout_s=timeout_s)
            if self._role == "prefill"
            else DecodeWorker(
                self._name, incarnation, engine, transport, whole_draft=whole, timeout_s=timeout_s
            )
        )
        self._loop = Loop(self._worker, self.host())
        card = self._worker.card(transport.address) if transport else None
        level = getattr(self._kernels, "level", None)
        kernels = f"{self._kernels.name}{f' ({level})' if level else ''}, {self._threads} threads"
        return Loaded(self._name, self._role, os.getpid(), self._loop.endpoint, kernels, card)

    def meet(self, peer: Loaded) -> None:
        assert isinstance(self._worker, DecodeWorker) and peer.card
        try:
            self._worker.meet(peer.card)
        except TransferError as error:
            raise SetupError(
                f"{self._name} cannot read from {peer.name} ({error}). {ucx_advice()}"
            ) from None
        self._loop.connect(peer.name, peer.endpoint)

    def run(self) -> None:
        gc.freeze()  # a full collection over torch's modules would pause a step for 100 ms
        self._loop.run()
