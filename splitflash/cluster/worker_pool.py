"""Starts and ends a generation's workers. Each rank of a worker is a Ray actor (actor.py)."""

import itertools
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitflash.assembly.deployment import Deployment, resolve_dtype
from splitflash.assembly.models import Models
from splitflash.cluster.actor import RankInfo, WorkerActor
from splitflash.cluster.agreement import Agreement, PageSizes, check_protocol_version
from splitflash.cluster.first_answer import check_first_answer
from splitflash.cluster.gpus import advice_on_shared_gpus, order_by_gpu
from splitflash.cluster.placement import Placement, configured_roles
from splitflash.cluster.probes import Link, check_later_worker, log_rates, probe_links
from splitflash.cluster.ray_calls import gather
from splitflash.config.schema import Config, RoleName
from splitflash.errors import OutOfGpuMemoryError, SetupError
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.dispatch.profile import WorkerProfile
from splitflash.wire import Keys
from splitflash.worker.rendezvous import Rendezvous

log = logging.getLogger(__name__)

_REMOVAL_TIMEOUT_S = 5
_MIN_PROBE_TIMEOUT_S = 10  # a probe also has to connect
_MIN_FIRST_ANSWER_TIMEOUT_S = 30  # a first step may have kernels to compile
_TIMING_TIMEOUT_S = 10  # rates are only logged, so a start does not wait long for them
_RemoteWorkerActor: Any = ray.remote(WorkerActor)


@dataclass
class _WorkerHandle:
    """Holds Ray's handles for one worker. Both lists are by rank, and fill as the worker starts."""

    name: str
    role: RoleName
    placement_group: PlacementGroup
    actors: list[Any] = field(default_factory=list)
    ranks: list[RankInfo] = field(default_factory=list)
    rendezvous: Rendezvous | None = None  # if it has several ranks
    address: WorkerAddress | None = None  # once it answers messages


class WorkerPool:
    """Owns one generation's processes, on the Ray instance that this process is connected to.

    Entering starts the configured workers, and leaving ends all workers. In between, any thread may
    call `add` and `remove`. No worker's name is ever used twice, even by a successor.
    """

    def __init__(
        self, config: Config, models: Models, keys: Keys, device: str | None = None
    ) -> None:
        self.placement = Placement(config, device)
        self.config = config
        self.models = models
        self.generation = 0
        self.first_workers: list[WorkerAddress] = []
        self._keys = keys
        self._workers: dict[str, _WorkerHandle] = {}
        self._serials = {role: itertools.count() for role in config.roles}
        self._lock = threading.Lock()
        self._agreement = Agreement(config, models, self.placement.device)
        # While this pool takes over, its predecessor's ranks tell how many will share each host.
        self._predecessors_ranks_by_host = Counter[str]()

    def __enter__(self) -> Self:
        try:
            self.start(configured_roles(self.config))
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __contains__(self, name: str) -> bool:
        return name in self._workers

    @property
    def deployment(self) -> Deployment:
        """These are the settings as they were resolved for the first workers."""
        return self._agreement.deployment

    def start(self, roles: list[RoleName]) -> None:
        """Start the first workers, of which one must decode. After a failure, call `close`."""
        with self._advising_on_shared_gpus():
            self._start_first_workers(roles)

    def close(self) -> None:
        """End all workers."""
        # If Ray itself is gone, a removal blocks for a minute and ignores signals. So it runs on a
        # thread that can be abandoned.
        removal = threading.Thread(target=self._remove_all, daemon=True)
        removal.start()
        removal.join(_REMOVAL_TIMEOUT_S)

    def successor(self, config: Config, models: Models, generation: int) -> "WorkerPool":
        """Return a pool for an update's workers, on the same device. It has none of them yet."""
        pool = WorkerPool(config, models, self._keys, self.placement.device)
        pool.generation = generation
        pool._serials = self._serials
        pool._predecessors_ranks_by_host = self._ranks_by_host()
        return pool

    def end_succession(self) -> None:
        """Note that this pool has all its workers, so that only they count from now on."""
        self._predecessors_ranks_by_host = Counter()

    def addresses(self) -> list[WorkerAddress]:
        """Return the workers that answer messages."""
        return [worker.address for worker in self._all_workers() if worker.address]

    def profile(self, role: RoleName) -> WorkerProfile:
        return self._agreement.profile(role, self.generation)

    def check_first_answer(self) -> None:
        """Raise SetupError unless a first decode worker computes numbers for a test prompt."""
        prompt_token_id = self.models.tokenizer.plain_token_ids[0]
        timeout_s = max(self.config.cluster.stall_timeout_s, _MIN_FIRST_ANSWER_TIMEOUT_S)
        worker = next(each for each in self.first_workers if each.role == "decode")
        check_first_answer(worker, prompt_token_id, self._keys, timeout_s)

    def add(self, role: RoleName) -> WorkerAddress:
        """Start one more worker, and return once it serves. If it fails, nothing of it is left."""
        worker = self._reserve(role)
        try:
            self._start_actors([worker])
            page_sizes = self._choose_kernels([worker])[role]
            self._agreement.check_page_sizes(worker.name, role, page_sizes)
            self._load_weights([worker])
            (address,) = self._open([worker])
            self._agreement.check_handshake(address)
            results = self._probe(self._start_answering(worker, address))
            is_only = self._is_only_decode_worker(worker)
            check_later_worker(worker.name, results, is_only_decode_worker=is_only)
        except BaseException:
            self.remove(worker.name)
            raise
        return address

    def remove(self, name: str) -> None:
        """Kill a worker's ranks, and free its resources. An unknown name is ignored."""
        with self._lock:
            worker = self._workers.pop(name, None)
        if worker is None:
            return
        for actor in worker.actors:
            ray.kill(actor)
        remove_placement_group(worker.placement_group)

    def _remove_all(self) -> None:
        for name in list(self._workers):
            self.remove(name)

    def _start_first_workers(self, roles: list[RoleName]) -> None:
        """Take the first workers through each stage together, and resolve the deployment."""
        self.placement.check(roles)
        if problem := self.placement.shortfall(roles):
            log.warning("Waiting for nodes: %s", problem)
        workers = [self._reserve(role) for role in roles]
        log.info("Starting %s", ", ".join(worker.name for worker in workers))
        self._start_actors(workers)
        if advice := self._advice_on_shared_gpus():
            log.warning(advice)

        self._agreement.settle_page_sizes(self._choose_kernels(workers))
        for line in self.deployment.fast_paths:
            log.info(line)

        log.info("Loading the weights of %s", self.config.model)
        self._load_weights(workers)
        for note in self.deployment.notes:
            log.warning(note)

        self.first_workers = self._open(workers)
        links = []
        for worker, address in zip(workers, self.first_workers, strict=True):
            self._agreement.check_handshake(address)
            links += self._start_answering(worker, address)
        for error in filter(None, self._probe(links)):
            raise SetupError(error)

    @contextmanager
    def _advising_on_shared_gpus(self) -> Iterator[None]:
        """A worker that runs out of memory does not know that others have copies on its GPU."""
        try:
            yield
        except OutOfGpuMemoryError as error:
            if advice := self._advice_on_shared_gpus():
                raise SetupError(f"{error} {advice}") from None
            raise

    def _advice_on_shared_gpus(self) -> str | None:
        return advice_on_shared_gpus({worker.name: worker.ranks for worker in self._all_workers()})

    def _reserve(self, role: RoleName) -> _WorkerHandle:
        """Name a new worker, and ask Ray for its resources."""
        with self._lock:
            name = f"{role}-{next(self._serials[role])}"
            worker = _WorkerHandle(name, role, self.placement.reserve(role))
            self._workers[name] = worker
        return worker

    def _all_workers(self) -> list[_WorkerHandle]:
        """Return a snapshot, which other threads' additions and removals do not change."""
        with self._lock:
            return list(self._workers.values())

    def _start_actors(self, workers: list[_WorkerHandle]) -> None:
        """Wait for the workers' resources, and start a process for each of their ranks."""
        all_roles = [worker.role for worker in self._all_workers()]
        self.placement.wait([worker.placement_group for worker in workers], all_roles)

        # Only the router needs the keys.
        config = self.config.model_copy(update={"api_key": None, "admin_key": None})
        for worker in workers:
            for index, bundle in enumerate(self.placement.bundles(worker.role)):
                num_cpus = bundle.pop("CPU")
                num_gpus = bundle.pop("GPU", 0)
                actor_class = _RemoteWorkerActor.options(
                    num_cpus=num_cpus,
                    num_gpus=num_gpus,
                    resources=bundle,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(
                        worker.placement_group, placement_group_bundle_index=index
                    ),
                )
                worker.actors.append(actor_class.remote(worker.name, worker.role, config))

        versions = self._call_all_ranks(workers, lambda _, actor: actor.protocol_version.remote())
        for worker in workers:
            check_protocol_version(worker.name, versions[worker.name][0])

        infos = self._call_all_ranks(workers, lambda _, actor: actor.rank_info.remote())
        for worker in workers:
            order = order_by_gpu(infos[worker.name])
            worker.ranks = [infos[worker.name][index] for index in order]
            worker.actors = [worker.actors[index] for index in order]

        def take_rank(worker: _WorkerHandle, actor: Any) -> "ray.ObjectRef[Any]":
            return actor.take_rank.remote(worker.actors.index(actor))

        rendezvous = self._call_all_ranks(workers, take_rank)
        for worker in workers:
            worker.rendezvous = rendezvous[worker.name][0]

    def _ranks_by_host(self) -> Counter[str]:
        return Counter(rank.host for worker in self._all_workers() for rank in worker.ranks)

    def _choose_kernels(self, workers: list[_WorkerHandle]) -> dict[RoleName, PageSizes]:
        """Have each rank choose and check its kernels. Return what all of a role's ranks passed."""
        num_ranks_by_host = self._ranks_by_host() | self._predecessors_ranks_by_host

        def choose(worker: _WorkerHandle, actor: Any) -> "ray.ObjectRef[Any]":
            return actor.choose_kernels.remote(
                device=self.placement.device,
                dtype=resolve_dtype(self.config, self.models),
                num_ranks_on_host=num_ranks_by_host[worker.ranks[0].host],
                architectures=self.models.architectures(worker.role),
            )

        results = self._call_all_ranks(workers, choose)
        passed_by_role: dict[RoleName, PageSizes] = {}
        for worker in workers:
            passed_by_all = passed_by_role.setdefault(worker.role, {})
            for passed_by_rank in results[worker.name]:
                for model, sizes in passed_by_rank.items():
                    passed_by_all[model] = passed_by_all.get(model, sizes) & sizes
        return passed_by_role

    def _load_weights(self, workers: list[_WorkerHandle]) -> None:
        def load(worker: _WorkerHandle, actor: Any) -> "ray.ObjectRef[Any]":
            spec = self.deployment.engines[worker.role]
            return actor.load.remote(spec, worker.rendezvous)

        self._call_all_ranks(workers, load)
        if any(self._agreement.needs_gpu_bytes(worker.role) for worker in workers):
            # Only now is it known how much memory the weights have left for the KV cache.
            self._agreement.settle_gpu_bytes(self._available_gpu_bytes(workers))

    def _available_gpu_bytes(self, workers: list[_WorkerHandle]) -> dict[RoleName, int]:
        """Return the GPU memory that each rank of a role may give its KV cache.

        That is the least that any of the role's ranks has, because workers of one role need equal
        caches to take over each other's requests. Ranks that share a GPU split its memory evenly.
        """
        num_ranks_by_gpu = Counter[tuple[str, str | None]]()
        for worker in workers:
            num_ranks_by_gpu.update((rank.host, rank.gpu_id) for rank in worker.ranks)
        results = self._call_all_ranks(workers, lambda _, actor: actor.available_gpu_bytes.remote())
        shares_by_role: defaultdict[RoleName, list[int]] = defaultdict(list)
        for worker in workers:
            for rank, available_bytes in zip(worker.ranks, results[worker.name], strict=True):
                num_sharing = num_ranks_by_gpu[rank.host, rank.gpu_id]
                shares_by_role[worker.role].append(available_bytes // num_sharing)
        return {role: min(shares) for role, shares in shares_by_role.items()}

    def _open(self, workers: list[_WorkerHandle]) -> list[WorkerAddress]:
        """Have the workers allocate their caches and listen. All ranks but rank 0 then serve."""

        def open_rank(worker: _WorkerHandle, actor: Any) -> "ray.ObjectRef[Any]":
            spec = self.deployment.engines[worker.role]
            return actor.open.remote(spec, self.models.vocabulary, self._keys)

        results = self._call_all_ranks(workers, open_rank)
        addresses = []
        for worker in workers:
            for follower in worker.actors[1:]:
                _start_serving(follower)
            endpoint, peer_metadata, fingerprint = results[worker.name][0]
            self._agreement.check_weights(worker.name, fingerprint)
            address = WorkerAddress(
                name=worker.name,
                role=worker.role,
                pid=worker.ranks[0].pid,
                endpoint=endpoint,
                peer_metadata=peer_metadata,
                rank_pids=tuple(rank.pid for rank in worker.ranks),
                profile=self.profile(worker.role),
            )
            addresses.append(address)
        return addresses

    def _start_answering(self, worker: _WorkerHandle, address: WorkerAddress) -> list[Link]:
        """Start a worker's loop, and return its links to the workers that answer already."""
        _start_serving(worker.actors[0])
        # Of two workers that start at once, the second finds the first.
        with self._lock:
            worker.address = address
            others = [other.address for other in self._workers.values() if other.address]
        peers = [other for other in others if other.role != address.role]
        if address.role == "prefill":
            return [Link(prefill=address, decode=peer) for peer in peers]
        return [Link(prefill=peer, decode=address) for peer in peers]

    def _probe(self, links: list[Link]) -> list[str | None]:
        """Return each link's error, or None. If all links work, also log how fast they are."""
        timeout_s = max(self.config.transfer.timeout_s, _MIN_PROBE_TIMEOUT_S)
        is_running = self._workers.__contains__
        errors = probe_links(links, self._keys, timeout_s, is_running)
        if not any(errors):
            log_rates(links, self._keys, _TIMING_TIMEOUT_S, is_running)
        return errors

    def _is_only_decode_worker(self, worker: _WorkerHandle) -> bool:
        answering = [each for each in self._all_workers() if each.role == "decode" and each.address]
        return answering == [worker]

    def _call_all_ranks(
        self,
        workers: list[_WorkerHandle],
        call: Callable[[_WorkerHandle, Any], "ray.ObjectRef[Any]"],
    ) -> dict[str, list[Any]]:
        """Make a call on every rank at once. Return the results by worker name, and then rank."""
        calls = []
        for worker in workers:
            calls += [call(worker, actor) for actor in worker.actors]
        results = iter(gather(calls, self.config.cluster.start_timeout_s))
        return {worker.name: [next(results) for _ in worker.actors] for worker in workers}


def _start_serving(actor: Any) -> None:
    """Begin an actor's endless `run`, after which it answers no other call.

    Nothing waits for that call, because the router notices when a worker ends.
    """
    actor.run.options(num_returns=0).remote()
