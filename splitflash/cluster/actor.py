"""The Ray actor that hosts one worker. Ray places, starts and ends it, and carries no request."""

import gc
import logging
import os
import uuid

import ray
import torch

from splitflash.config.schema import Config, DraftTransfer, RoleName
from splitflash.decode_worker.worker import DecodeWorker
from splitflash.engine.core import Engine
from splitflash.engine.grammar import Vocabulary
from splitflash.engine.networks import load_networks
from splitflash.engine.runner import Runner
from splitflash.engine.spec import TARGET, EngineSpec
from splitflash.engine.warmup import Trial, warm_up
from splitflash.errors import SetupError
from splitflash.kernels.select import select_kernels, verified_page_sizes
from splitflash.logs import configure_logging
from splitflash.messages import Card
from splitflash.models.spec import Architecture
from splitflash.prefill_worker.worker import PrefillWorker
from splitflash.transfer.nixl_agent import open_transport, ucx_advice
from splitflash.transfer.transport import TransferError
from splitflash.wire import Keys
from splitflash.worker.base import Worker
from splitflash.worker.loop import Loop

log = logging.getLogger(__name__)


class WorkerActor:
    """Its methods are the stages of a start, in order."""

    def __init__(self, name: str, role: RoleName, config: Config) -> None:
        configure_logging()
        self._name, self._role, self._config = name, role, config
        if ports := config.cluster.port_range:
            os.environ["UCX_TCP_PORT_RANGE"] = f"{ports[0]}-{ports[1]}"

    def host(self) -> str:
        return ray.util.get_node_ip_address()

    def choose_kernels(
        self,
        device: str,
        dtype: str,
        workers_here: int,
        architectures: dict[str, Architecture],
        page_sizes: frozenset[int],
    ) -> dict[str, frozenset[int]]:
        """Returns, by cache group, those of the page sizes that the kernels pass their check at."""
        # Workers take a share each of a large host. On a small one, the busy worker needs it all.
        cores = len(os.sched_getaffinity(0))
        share = min(max(min(cores, 2), cores // workers_here), 16)
        self._threads, kind = self._config.role(self._role).threads or share, getattr(torch, dtype)
        self._kernels = select_kernels(self._config.kernels.backend, device, kind, self._threads)
        return {
            group: verified_page_sizes(
                self._kernels, page_sizes, (arch.heads, arch.kv_heads, arch.head_dim), kind, device
            )
            for group, arch in architectures.items()
        }

    def load(self, spec: EngineSpec) -> None:
        """The sizes of the spec's pools are not final."""
        self._networks = load_networks(spec, self._kernels)
        self._trial = Trial(spec, self._kernels, self._networks) if spec.device == "cuda" else None

    def room(self, gpu_share: float) -> int:
        assert self._trial
        fraction = self._config.role(self._role).kv_cache.gpu_memory_fraction
        return self._trial.room(fraction, gpu_share)

    def open(
        self, spec: EngineSpec, draft_kv: DraftTransfer, vocabulary: Vocabulary, keys: Keys
    ) -> tuple[int, str, Card | None]:
        """Returns the worker's pid, endpoint and card."""
        name, config = self._name, self._config
        if self._trial:
            self._trial.end()
        engine = Engine(Runner(spec, self._kernels, vocabulary, self._networks))
        if self._trial:
            warm_up(engine.runner)
        _ = vocabulary.compiled  # now, and not in the middle of others' streams
        incarnation, transport = uuid.uuid4().hex[:12], None
        if "prefill" in config.roles:
            caches = engine.runner.caches
            travelling = {TARGET: caches[TARGET]} if draft_kv == "off" else caches
            transport = open_transport(f"{name}-{incarnation}", travelling)
        whole, timeout_s = draft_kv == "full", config.transfer.timeout_s
        self._worker: Worker = (
            PrefillWorker(
                name, incarnation, engine, transport, whole_draft=whole, timeout_s=timeout_s
            )
            if self._role == "prefill" and transport
            else DecodeWorker(
                name, incarnation, engine, transport, whole_draft=whole, timeout_s=timeout_s
            )
        )
        self._loop = Loop(self._worker, self.host(), config.cluster.port_range, keys)
        self._announce(spec)
        card = self._worker.card(transport.address) if transport else None
        return os.getpid(), self._loop.endpoint, card

    def probe(self, peer: Card) -> None:
        assert isinstance(self._worker, DecodeWorker)
        try:
            self._worker.probe(peer)
        except TransferError as error:
            raise SetupError(
                f"{self._name} cannot read from {peer.name} ({error}). {ucx_advice()}"
            ) from None

    def run(self) -> None:
        gc.freeze()  # a full collection over torch's modules would pause a step for 100 ms
        try:
            self._loop.run()
        except Exception:
            log.exception("%s has failed", self._name)

    def _announce(self, spec: EngineSpec) -> None:
        kernels = getattr(self._kernels, "level", self._kernels.name)
        drafter = (
            f"{spec.drafter.checkpoint.name}, {spec.limits.layout}" if spec.drafter else "none"
        )
        log.info(
            "%s: %s on %s, %s kernels, %d threads, a KV cache of %d tokens. Drafter: %s",
            *(self._name, spec.dtype, spec.device, kernels, self._threads),
            *(spec.limits.target.pages * spec.limits.target.page_size, drafter),
        )
