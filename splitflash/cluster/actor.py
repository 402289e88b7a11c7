"""The Ray actor that hosts one rank of a worker. Ray places, starts and ends it, and no more."""

import gc
import logging
import os
import uuid

import ray
import torch

from splitflash.config.schema import Config, DraftTransfer, RoleName
from splitflash.decode_worker.worker import DecodeWorker
from splitflash.engine.core import Engine
from splitflash.engine.runner.loader import load_networks
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.runner.warmup import Trial, warm_up
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.spec import TARGET, EngineSpec
from splitflash.errors import SetupError
from splitflash.kernels.select import select_kernels, verified_page_sizes
from splitflash.logs import configure_logging
from splitflash.messages import PeerMetadata
from splitflash.models.spec import Architecture
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.prefill_worker.worker import PrefillWorker
from splitflash.transfer.nixl_agent import open_transport, ucx_advice
from splitflash.transfer.transport import RankCaches, TransferError, Transport
from splitflash.wire import Keys
from splitflash.worker.base import Worker
from splitflash.worker.loop import SocketLoop
from splitflash.worker.ranks import Crew, Follower
from splitflash.worker.rendezvous import Meeting, Venue

log = logging.getLogger(__name__)


class WorkerActor:
    """Its methods are the stages of a start, in order. A worker's ranks take each together."""

    def __init__(self, name: str, role: RoleName, rank: int, config: Config) -> None:
        configure_logging()
        self._name, self._role, self._rank, self._config = name, role, rank, config
        self._count = config.role(role).tensor_parallel
        self._venue = Venue() if self._count > 1 and rank == 0 else None
        if ports := config.cluster.port_range:
            os.environ["UCX_TCP_PORT_RANGE"] = f"{ports[0]}-{ports[1]}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    def place(self) -> tuple[str, str, int, Meeting | None]:
        """The host, the GPU there, the pid, and where the first rank awaits any others."""
        host, gpu = ray.util.get_node_ip_address(), str(ray.get_gpu_ids())
        return host, gpu, os.getpid(), self._venue.meeting if self._venue else None

    def choose_kernels(
        self,
        device: str,
        dtype: str,
        ranks_here: int,
        architectures: dict[str, Architecture],
        page_sizes: frozenset[int],
    ) -> dict[str, frozenset[int]]:
        """Returns, by cache group, those of the page sizes that the kernels pass their check at."""
        # Workers take a share each of a large host. On a small one, the busy worker needs it all.
        cores = len(os.sched_getaffinity(0))
        share = min(max(1, min(cores, 2) // self._count, cores // ranks_here), 16)
        self._threads, kind = self._config.role(self._role).threads or share, getattr(torch, dtype)
        self._kernels = select_kernels(self._config.kernels.backend, device, kind, self._threads)

        def verify(arch: Architecture) -> frozenset[int]:
            ranks = 1 if arch.obstacle(self._count) else self._count  # then it will not be loaded
            geometry = *arch.heads_of_a_rank(ranks), arch.head_dim
            return verified_page_sizes(self._kernels, page_sizes, geometry, kind, device)

        return {group: verify(arch) for group, arch in architectures.items()}

    def load(self, spec: EngineSpec, meeting: Meeting | None) -> None:
        """The sizes of the spec's pools are not final."""
        # The group outlives an error here. Its end would fail the other ranks, and hide the cause.
        self._ranks, self._meeting = SINGLE_RANK, meeting
        if meeting:
            timeout_s = self._config.cluster.start_timeout_s
            self._ranks = TensorParallelGroup.join(
                self._rank, self._count, meeting.store, spec.device, timeout_s
            )
        self._networks = load_networks(spec, self._kernels, tp_group=self._ranks)
        self._trial = Trial(spec, self._kernels, self._networks) if spec.device == "cuda" else None

    def room(self) -> int:
        assert self._trial
        return self._trial.room(self._config.role(self._role).kv_cache.gpu_memory_fraction)

    def open(
        self, spec: EngineSpec, draft_kv: DraftTransfer, vocabulary: Vocabulary, keys: Keys
    ) -> tuple[str, PeerMetadata | None] | None:
        """The first rank returns the worker's endpoint and card."""
        if self._trial:
            self._trial.end()
        runner = ModelRunner(spec, self._kernels, vocabulary, self._networks)
        if self._trial:
            warm_up(runner)
        _ = vocabulary.compiled  # now, and not in the middle of others' streams
        incarnation, transport = uuid.uuid4().hex[:12], None
        if "prefill" in self._config.roles:
            caches = {TARGET: runner.caches[TARGET]} if draft_kv == "off" else runner.caches
            pools = RankCaches(caches, runner.first_heads, self._rank)
            transport = open_transport(f"{self._name}-{incarnation}", pools)
        if self._meeting and self._rank:
            self._serve = Follower(self._meeting.attend(self._rank), runner, transport).run
            return None
        return self._lead(Engine(runner), transport, incarnation, draft_kv == "full", keys)

    def probe(self, peer: PeerMetadata) -> None:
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
            self._serve()
        except Exception:
            log.exception(
                "%s has failed%s", self._name, f" on rank {self._rank}" * bool(self._rank)
            )

    def _lead(
        self, engine: Engine, transport: Transport | None, incarnation: str, whole: bool, keys: Keys
    ) -> tuple[str, PeerMetadata | None]:
        config, crew = self._config, None
        timeout_s, identity = config.transfer.timeout_s, (self._name, incarnation, engine)
        if self._venue:
            crew = Crew(self._venue.admit(self._count - 1), transport, timeout_s)
            engine.on_plan, transport = crew.run, transport and crew
        self._worker: Worker = (
            PrefillWorker(*identity, transport, whole_draft=whole, timeout_s=timeout_s)
            if self._role == "prefill" and transport
            else DecodeWorker(*identity, transport, whole_draft=whole, timeout_s=timeout_s)
        )
        host = ray.util.get_node_ip_address()
        loop = SocketLoop(self._worker, host, config.cluster.port_range, keys, crew)
        self._serve = loop.run
        self._announce(engine.runner.spec)
        return loop.endpoint, self._worker.peer_metadata(transport.addresses) if transport else None

    def _announce(self, spec: EngineSpec) -> None:
        kernels = getattr(self._kernels, "level", self._kernels.name)
        drafter = (
            f"{spec.drafter.checkpoint.name}, {spec.limits.layout}" if spec.drafter else "none"
        )
        ranks = f"{self._count} ranks of " * (self._count > 1)
        log.info(
            "%s: %s on %s, %s kernels, %s%d threads, a KV cache of %d tokens. Drafter: %s",
            *(self._name, spec.dtype, spec.device, kernels, ranks, self._threads),
            *(spec.limits.target.pages * spec.limits.target.page_size, drafter),
        )
