"""The Ray actor that hosts one rank of a worker. Ray places, starts and ends it, and no more."""

import gc
import logging
import os

import ray

from splitflash.assembly.worker import WorkerBuilder
from splitflash.config.schema import Config, RoleName
from splitflash.decode_worker.worker import DecodeWorker
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.spec import EngineSpec
from splitflash.errors import SetupError
from splitflash.logs import configure_logging
from splitflash.messages import PeerMetadata
from splitflash.models.spec import Architecture
from splitflash.transfer.nixl_agent import open_transport, ucx_advice
from splitflash.transfer.transport import TransferError
from splitflash.wire import Keys
from splitflash.worker.loop import SocketLoop
from splitflash.worker.rendezvous import Rendezvous

log = logging.getLogger(__name__)


class WorkerActor:
    """Takes a `WorkerBuilder` through its stages, and gives the worker NIXL and its sockets."""

    def __init__(self, name: str, role: RoleName, rank: int, config: Config) -> None:
        configure_logging()
        self._port_range = config.cluster.port_range
        if self._port_range:
            first_port, last_port = self._port_range
            os.environ["UCX_TCP_PORT_RANGE"] = f"{first_port}-{last_port}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._builder = WorkerBuilder(name, role, config, rank)

    def place(self) -> tuple[str, str, int, Rendezvous | None]:
        """Return the host, the GPU there, the pid, and where a first rank awaits the others."""
        host = ray.util.get_node_ip_address()
        return host, str(ray.get_gpu_ids()), os.getpid(), self._builder.rendezvous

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
        self._builder.load(spec, rendezvous)

    def available_gpu_bytes(self) -> int:
        return self._builder.available_gpu_bytes()

    def open(
        self, spec: EngineSpec, vocabulary: Vocabulary, keys: Keys
    ) -> tuple[str, PeerMetadata | None] | None:
        """Allocate the cache. The first rank also listens, and returns how it is reached."""
        builder = self._builder
        builder.allocate(spec, vocabulary, open_transport)
        if builder.rank > 0:
            self._serve = builder.build_follower().run
            return None
        self._worker = builder.build_worker()
        host = ray.util.get_node_ip_address()
        loop = SocketLoop(self._worker, host, self._port_range, keys, builder.leader)
        self._serve = loop.run
        peer_metadata = self._worker.peer_metadata() if self._worker.transport else None
        return loop.endpoint, peer_metadata

    def probe(self, peer: PeerMetadata) -> None:
        assert isinstance(self._worker, DecodeWorker)
        try:
            self._worker.probe(peer)
        except TransferError as error:
            raise SetupError(
                f"{self._worker.name} cannot read from {peer.name} ({error}). {ucx_advice()}"
            ) from None

    def run(self) -> None:
        gc.freeze()  # a full collection over torch's modules would pause a step for 100 ms
        try:
            self._serve()
        except Exception:
            where = f" on rank {self._builder.rank}" if self._builder.rank else ""
            log.exception("%s has failed%s", self._builder.name, where)
