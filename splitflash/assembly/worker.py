"""Assembles a worker from the settings, for the Ray actors, `LLM` and the tests alike."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import torch

from splitflash.assembly.deployment import Deployment, page_size_candidates, resolve, resolve_dtype
from splitflash.assembly.models import Models
from splitflash.assembly.runner import RunnerBuilder
from splitflash.config.schema import Config, RoleName
from splitflash.decode_worker.worker import DecodeWorker
from splitflash.engine.cache.memory import pool_bytes
from splitflash.engine.cache.spec import PoolSpec
from splitflash.engine.core import Engine
from splitflash.engine.runner.device import Device
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.spec import EngineSpec
from splitflash.engine.tiers.folder import check_folder
from splitflash.engine.tiers.host import check_host_memory
from splitflash.engine.tiers.store import PageStore
from splitflash.kernels.driver import outdated_driver
from splitflash.kernels.interface import Kernels
from splitflash.kernels.select import select_kernels, verified_page_sizes
from splitflash.models.spec import Architecture
from splitflash.models.tensor_parallel import SINGLE_RANK
from splitflash.prefill_worker.worker import PrefillWorker
from splitflash.transfer.transport import RankCaches, Transport
from splitflash.worker.base import Worker
from splitflash.worker.collectives import join_ranks
from splitflash.worker.ranks import FollowerRank, LeaderRank
from splitflash.worker.rendezvous import Rendezvous, RendezvousHost

log = logging.getLogger(__name__)

_MAX_DEFAULT_THREADS = 16


class WorkerBuilder:
    """Builds one rank of a worker. Its methods are the stages of a start, in order.

    The stages are separate because the deployment is resolved again between them, from what all
    workers have found out. A worker's ranks take each stage together.
    """

    def __init__(self, name: str, role: RoleName, config: Config, rank: int = 0) -> None:
        self.name = name
        self.role = role
        self.rank = rank
        self.world_size = config.role(role).tensor_parallel
        self.transport: Transport | None = None
        self.store: PageStore | None = None
        self.leader: LeaderRank | None = None
        self._config = config
        self._incarnation = uuid.uuid4().hex[:12]
        self._rendezvous_host = None
        if self.world_size > 1 and rank == 0:
            self._rendezvous_host = RendezvousHost()

    @property
    def rendezvous(self) -> Rendezvous | None:
        """The first of several ranks has the address at which it awaits the others."""
        return self._rendezvous_host.address if self._rendezvous_host else None

    def choose_kernels(self, device: str, dtype: str, num_ranks_on_host: int = 1) -> Kernels:
        self._device_name = device
        self._dtype = getattr(torch, dtype)
        num_threads = self._config.role(self.role).threads
        self._num_threads = num_threads or _default_threads(self.world_size, num_ranks_on_host)
        self.kernels = select_kernels(
            self._config.kernels.backend,
            device,
            self._dtype,
            self._num_threads,
            fp8_activations=self._config.kernels.fp8_activations,
            int8_activations=self._config.kernels.int8_activations,
        )
        return self.kernels

    def verify_page_sizes(
        self, architectures: dict[str, Architecture]
    ) -> dict[str, frozenset[int]]:
        """Return, for each model, the page sizes at which this device's attention is right."""
        candidates = page_size_candidates(self._config)
        verified = {}
        for model, architecture in architectures.items():
            # A model that these ranks cannot divide is refused or left out later, by name.
            world_size = 1 if architecture.find_indivisible(self.world_size) else self.world_size
            attentions = architecture.attention_specs.values()
            shapes = {attention.local_shape(world_size) for attention in attentions}
            sizes_by_shape = [
                verified_page_sizes(self.kernels, candidates, shape, self._dtype, self._device_name)
                for shape in shapes
            ]
            verified[model] = frozenset.intersection(*sizes_by_shape)
        return verified

    def load(
        self, spec: EngineSpec, rendezvous: Rendezvous | None = None, device: Device | None = None
    ) -> None:
        """Join the other ranks, and load the weights. The sizes of the pools are not yet final."""
        self._rendezvous = rendezvous
        # The group outlives an error here. Its end would fail the other ranks, and hide the cause.
        self._tp_group = SINGLE_RANK
        if rendezvous:
            timeout_s = self._config.cluster.start_timeout_s
            self._tp_group = join_ranks(
                self.rank, self.world_size, rendezvous.store_path, spec.device, timeout_s
            )
        self._disk_path = check_folder(spec.tiers.disk_path) if spec.tiers.disk_path else None
        self._runner_builder = RunnerBuilder(
            spec, self.kernels, tp_group=self._tp_group, device=device
        )
        if spec.device == "cuda":
            self._runner_builder.profile_memory()

    def available_gpu_bytes(self) -> int:
        """Return what this GPU has left for pools. Ask once all workers on it have loaded."""
        memory_fraction = self._config.role(self.role).kv_cache.gpu_memory_fraction
        return self._runner_builder.profile_memory().available_bytes(memory_fraction)

    def allocate(
        self,
        spec: EngineSpec,
        vocabulary: Vocabulary | None,
        open_transport: Callable[[str, RankCaches], Transport] | None = None,
    ) -> None:
        """Allocate the KV cache, open its tiers, and register the groups that travel."""
        self.runner = self._runner_builder.build(spec)
        # On a CPU, a host tier would only be a second copy in the same memory.
        host_bytes = spec.tiers.host_bytes if self.runner.device.is_asynchronous else 0
        check_host_memory(host_bytes)
        if host_bytes or self._disk_path:
            self.store = PageStore(self.runner, host_bytes, self._disk_path)
        self._vocabulary = vocabulary
        if vocabulary and self.rank == 0:
            _ = vocabulary.compiled  # now, and not in the middle of other requests' streams
        groups = [spec.cache.groups[name] for name in spec.cache.transferred_groups]
        if groups:
            assert open_transport
            caches = RankCaches(
                tensors={group.name: self.runner.caches[group.name] for group in groups},
                first_heads={g.name: self._tp_group.local_ids(g.num_heads).start for g in groups},
                rank=self.rank,
            )
            self.transport = open_transport(f"{self.name}-{self._incarnation}-{self.rank}", caches)

    def build_follower(self) -> FollowerRank:
        """Finish a rank other than the first."""
        assert self._rendezvous
        connection = self._rendezvous.connect(self.rank)
        return FollowerRank(connection, self.runner, self.transport, self.store)

    def build_worker(
        self, clock: Callable[[], float] = time.monotonic, executor: Executor | None = None
    ) -> Worker:
        """Finish the first rank, which has the scheduler. It waits for the others to connect."""
        engine = Engine(self.runner, clock, executor, self._vocabulary, self.store)
        timeout_s = self._config.transfer.timeout_s
        transport = self.transport
        if self._rendezvous_host:
            connections = self._rendezvous_host.accept(self.world_size - 1)
            self.leader = LeaderRank(connections, transport, timeout_s)
            engine.on_plan = self.leader.broadcast_plan
            if tiers := engine.tiers:
                tiers.start_task = partial(self.leader.start_tier_task, tiers.start_task)
            if transport:
                transport = self.leader  # it reads on every rank
        self._log_summary(engine.spec)
        if self.role == "prefill":
            assert transport
            return PrefillWorker(self.name, self._incarnation, engine, transport, timeout_s)
        return DecodeWorker(self.name, self._incarnation, engine, transport, timeout_s)

    def _log_summary(self, spec: EngineSpec) -> None:
        threads = f"{self._num_threads} threads"
        if self.world_size > 1:
            threads = f"{self.world_size} ranks of {threads}"
        cache = f"a KV cache of {spec.cache.num_target_tokens} tokens"
        if state_pool := spec.cache.state_pool:
            cache += f", and {state_pool.num_pages} recurrent states"
        precision = spec.dtype
        if spec.quantization:
            precision += f" with {spec.quantization.name.lower()} weights"
        drafter = "none"
        if spec.drafter:
            drafter = f"{spec.drafter.checkpoint.name}, {spec.cache.draft_layout}"
        if spec.limits.max_lookup_tokens:
            drafter += f", with up to {spec.limits.max_lookup_tokens} lookups"
        log.info(
            "%s: %s on %s, %s kernels, %s, %s. Drafter: %s",
            self.name,
            precision,
            spec.device,
            getattr(self.kernels, "level", self.kernels.name),
            threads,
            cache,
            drafter,
        )
        if len(spec.cache.pools) > 1:
            for pool in spec.cache.pools:
                log.info("%s: %s", self.name, _describe_pool(spec, pool))
        if self.store and self.store.host:
            log.info("%s: a host tier of %g GiB", self.name, spec.tiers.host_bytes / 2**30)
        if self.store and self.store.disk:
            log.info(
                "%s: a disk tier in %s, with %.2f of %g GiB in use",
                self.name,
                self._disk_path,
                self.store.used_bytes()["disk"] / 2**30,
                spec.tiers.disk_bytes / 2**30,
            )


def build_local_worker(config: Config, models: Models) -> tuple[Deployment, DecodeWorker]:
    """Build an aggregated worker of one rank in the caller's process. It has no sockets."""
    assert config.roles == ("decode",) and config.decode.tensor_parallel == 1
    device: str = config.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if problem := outdated_driver():
            log.warning("The model runs on the CPU. %s", problem)
    resolve(config, models, device)  # most refusals need no weights
    models.download()

    builder = WorkerBuilder("decode", "decode", config)
    builder.choose_kernels(device, resolve_dtype(config, models))
    page_sizes = builder.verify_page_sizes(models.architectures("decode"))
    deployment = resolve(config, models, device, {"decode": page_sizes})
    builder.load(deployment.engines["decode"])
    if device == "cuda":
        available = builder.available_gpu_bytes()
        deployment = resolve(config, models, device, {"decode": page_sizes}, {"decode": available})
    for note in deployment.notes:
        log.warning(note)
    builder.allocate(deployment.engines["decode"], models.vocabulary)
    worker = builder.build_worker()
    assert isinstance(worker, DecodeWorker)
    return deployment, worker


def _describe_pool(spec: EngineSpec, pool: PoolSpec) -> str:
    room = f"{pool.num_pages * pool.page_size} tokens"
    if pool.holds_states:
        room = f"{pool.num_pages} states"
    groups = ", ".join(group.name for group in pool.groups)
    size = f"{pool_bytes(spec, pool) / 2**20:.1f} MiB"
    if spec.world_size > 1:
        size += " on each rank"
    return f"pool {pool.name} holds {room} of {groups}, in {size}"


def _default_threads(world_size: int, num_ranks_on_host: int) -> int:
    """Give each rank its share of a large host. On a small one, the busy worker needs it all."""
    num_cores = len(os.sched_getaffinity(0))
    at_least = max(1, min(num_cores, 2) // world_size)
    return min(max(at_least, num_cores // num_ranks_on_host), _MAX_DEFAULT_THREADS)
