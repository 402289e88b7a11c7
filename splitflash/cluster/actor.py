"""Defines the Ray actor that hosts one rank of a worker.

Ray only places, starts and ends it. Jobs and tokens travel over ZeroMQ, and KV pages over NIXL.
"""

import gc
import logging
import os
from typing import NamedTuple

import ray

from splitflash.assembly.worker import WorkerBuilder
from splitflash.config.schema import Config, RoleName
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.spec import EngineSpec
from splitflash.logs import configure_logging
from splitflash.messages import PROTOCOL_VERSION, PeerMetadata
from splitflash.models.spec import Architecture
from splitflash.transfer.nixl_agent import open_transport
from splitflash.transfer.ucx import restrict_ucx_ports
from splitflash.wire import Keys
from splitflash.worker.loop import SocketLoop
from splitflash.worker.rendezvous import Rendezvous

log = logging.getLogger(__name__)


class RankInfo(NamedTuple):
    """Says where a rank runs."""

    host: str
    gpu_id: str | None  # a number or a UUID. Ranks with the same host and id share a GPU
    pid: int


class OpenWorker(NamedTuple):
    """Holds what a worker's first rank reports once it listens."""

    endpoint: str
    peer_metadata: PeerMetadata | None
    target_fingerprint: str


class WorkerActor:
    """Takes a `WorkerBuilder` through its stages, and gives the worker NIXL and its sockets.

    `WorkerPool` calls the methods in the order in which they stand here.
    """

    def __init__(self, name: str, role: RoleName, config: Config) -> None:
        configure_logging()
        self._name = name
        self._role = role
        self._config = config
        self._port_range = config.cluster.port_range
        if self._port_range:
            restrict_ucx_ports(*self._port_range)

    def protocol_version(self) -> int:
        """The installed splitflash may have been replaced since the router started."""
        return PROTOCOL_VERSION

    def rank_info(self) -> RankInfo:
        gpu_ids = ray.get_gpu_ids()
        return RankInfo(
            host=ray.util.get_node_ip_address(),
            gpu_id=str(gpu_ids[0]) if gpu_ids else None,
            pid=os.getpid(),
        )

    def take_rank(self, rank: int) -> Rendezvous | None:
        """Become this rank. The first of several returns where it awaits the others."""
        self._builder = WorkerBuilder(self._name, self._role, self._config, rank)
        return self._builder.rendezvous

    def choose_kernels(
        self,
        device: str,
        dtype: str,
        num_ranks_on_host: int,
        architectures: dict[str, Architecture],
    ) -> dict[str, frozenset[int]]:
        """Return, for each model, the page sizes at which the kernels pass their check."""
        self._builder.choose_kernels(device, dtype, num_ranks_on_host)
        return self._builder.verify_page_sizes(architectures)

    def load(self, spec: EngineSpec, rendezvous: Rendezvous | None) -> None:
        """Join the worker's other ranks, and load this rank's part of the weights."""
        self._builder.load(spec, rendezvous)

    def available_gpu_bytes(self) -> int:
        """Return what this rank's GPU has left for KV caches."""
        return self._builder.available_gpu_bytes()

    def open(self, spec: EngineSpec, vocabulary: Vocabulary, keys: Keys) -> OpenWorker | None:
        """Allocate the KV cache. Rank 0 also listens, and says where."""
        builder = self._builder
        builder.allocate(spec, vocabulary, open_transport)
        if builder.rank > 0:
            self._serve = builder.build_follower().run
            return None
        worker = builder.build_worker()
        host = ray.util.get_node_ip_address()
        loop = SocketLoop(worker, host, self._port_range, keys, builder.leader)
        self._serve = loop.run
        peer_metadata = worker.peer_metadata() if worker.transport else None
        fingerprint = builder.runner.loaded_models.target_fingerprint
        return OpenWorker(loop.endpoint, peer_metadata, fingerprint)

    def run(self) -> None:
        """Serve until the process is killed. A failure is logged here, since no caller waits."""
        gc.freeze()  # a full collection over torch's modules would pause a step for 100 ms
        try:
            self._serve()
        except Exception:
            where = f" on rank {self._builder.rank}" if self._builder.rank else ""
            log.exception("%s has failed%s", self._builder.name, where)
