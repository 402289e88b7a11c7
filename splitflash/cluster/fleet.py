"""Starts and ends a deployment's workers, as Ray actors."""

import itertools
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitflash.assembly.deployment import resolve, resolve_dtype
from splitflash.assembly.models import Models
from splitflash.cluster.actor import WorkerActor
from splitflash.cluster.placement import Placement
from splitflash.cluster.ray_calls import gather
from splitflash.config.schema import Config, RoleName
from splitflash.errors import SetupError
from splitflash.router.dispatch.link import WorkerAddress
from splitflash.transfer.handshake import common_groups
from splitflash.wire import Keys
from splitflash.worker.rendezvous import Rendezvous

log = logging.getLogger(__name__)

_REMOVAL_TIMEOUT_S = 5
_RemoteWorker: Any = ray.remote(WorkerActor)


class _Place(NamedTuple):
    host: str
    gpu: str
    pid: int
    meeting: Rendezvous | None


@dataclass
class _Member:
    name: str
    role: RoleName
    group: PlacementGroup
    actors: list[Any] = field(default_factory=list)  # by rank
    places: list[_Place] = field(default_factory=list)


class Fleet:
    """Needs a Ray instance. Entering starts the configured workers, and leaving ends them all.

    `add` and `remove` may be called from any thread. No name is ever used twice.
    """

    def __init__(self, config: Config, models: Models, keys: Keys) -> None:
        self._config, self._models, self._keys = config, models, keys
        self.placement = Placement(config)
        self._members: dict[str, _Member] = {}
        self._numbers: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._lock = threading.Lock()
        self._gather = partial(gather, timeout_s=config.cluster.start_timeout_s)

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # If Ray itself is gone, a removal blocks for a minute, deaf to signals.
        removal = threading.Thread(target=self._remove_all, daemon=True)
        removal.start()
        removal.join(_REMOVAL_TIMEOUT_S)

    def add(self, role: RoleName) -> WorkerAddress:
        """One more worker, which must fit the deployment as it was resolved."""
        member = self._reserve(role)
        try:
            (verified,) = self._prepare([member])
            cache = self.deployment.engines[role].cache
            for group in cache.groups.values():
                model = "draft" if group.for_drafter else "target"
                if cache.pool_of[group.name].page_size not in verified[model]:
                    raise SetupError(f"{member.name} fails the check of {model} pages' size")
            self._load([member])
            (address,) = self._open([member])
            for first in self.first_workers:
                if first.role != role and first.peer_metadata and address.peer_metadata:
                    cards = {first.role: first.peer_metadata, role: address.peer_metadata}
                    common_groups(cards["prefill"], cards["decode"])
            _run(member.actors[0])
        except BaseException:
            self.remove(member.name)
            raise
        return address

    def remove(self, name: str) -> None:
        with self._lock:
            member = self._members.pop(name, None)
        if member:
            for actor in member.actors:
                ray.kill(actor)
            remove_placement_group(member.group)

    def _remove_all(self) -> None:
        for name in list(self._members):
            self.remove(name)

    def _start(self) -> None:
        config = self._config
        roles = [role for role in config.roles for _ in range(config.role(role).replicas)]
        self.placement.check(roles)
        if missing := self.placement.shortfall(roles):
            log.warning("Waiting for nodes: %s", missing)
        members = [self._reserve(role) for role in roles]
        log.info("Starting %s", ", ".join(member.name for member in members))

        verified = list(zip(roles, self._prepare(members), strict=True))
        capabilities = {
            role: _common([own for its_role, own in verified if its_role == role])
            for role in config.roles
        }
        resolved = partial(resolve, config, self._models, self.placement.device, capabilities)
        self.deployment = resolved()
        for line in self.deployment.fast_paths:
            log.info(line)

        log.info("Loading the weights of %s", config.model)
        self._load(members)
        if self.placement.device == "cuda":
            self.deployment = resolved(self._room(members))
        for note in self.deployment.notes:
            log.warning(note)
        self.first_workers = self._open(members)
        self._gather(
            reader.actors[0].probe.remote(source.peer_metadata)
            for reader in members
            for source in self.first_workers
            if (source.role, reader.role) == ("prefill", "decode")
        )
        for member in members:
            _run(member.actors[0])

    def _reserve(self, role: RoleName) -> _Member:
        with self._lock:
            name = f"{role}-{next(self._numbers[role])}"
            member = self._members[name] = _Member(name, role, self.placement.reserve(role))
        return member

    def _prepare(self, members: list[_Member]) -> list[dict[str, frozenset[int]]]:
        """Start the processes. Returns the page sizes that each one's kernels pass with."""
        everyone = list(self._members.values())
        self.placement.wait([member.group for member in members], [m.role for m in everyone])
        config = self._config.model_copy(update={"api_key": None})
        for member in members:
            for rank, claim in enumerate(self.placement.bundles(member.role)):
                options = _RemoteWorker.options(
                    num_cpus=claim.pop("CPU"),
                    num_gpus=claim.pop("GPU", 0),
                    resources=claim,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(member.group, rank),
                )
                member.actors.append(options.remote(member.name, member.role, rank, config))
        for member, places in self._on_all_ranks(members, lambda _, actor: actor.place.remote()):
            member.places = [_Place(*place) for place in places]
        ranks_on = Counter(place.host for member in everyone for place in member.places)

        def verify(member: _Member, actor: Any) -> "ray.ObjectRef[Any]":
            return actor.choose_kernels.remote(
                self.placement.device,
                resolve_dtype(self._config, self._models),
                ranks_on[member.places[0].host],
                self._models.architectures(member.role),
            )

        return [_common(verified) for _, verified in self._on_all_ranks(members, verify)]

    def _load(self, members: list[_Member]) -> None:
        specs = self.deployment.engines
        self._on_all_ranks(
            members, lambda m, actor: actor.load.remote(specs[m.role], m.places[0].meeting)
        )

    def _room(self, members: list[_Member]) -> dict[RoleName, int]:
        """All workers of a role have pools of one size, so that any can take over from another."""
        sharing = Counter((place.host, place.gpu) for m in members for place in m.places)
        rooms: defaultdict[RoleName, list[int]] = defaultdict(list)
        for member, own in self._on_all_ranks(
            members, lambda _, actor: actor.available_gpu_bytes.remote()
        ):
            for place, room in zip(member.places, own, strict=True):
                rooms[member.role].append(room // sharing[place.host, place.gpu])
        return {role: min(own) for role, own in rooms.items()}

    def _open(self, members: list[_Member]) -> list[WorkerAddress]:
        specs, addresses = self.deployment.engines, []
        shared = self._models.vocabulary, self._keys
        for member, ((endpoint, peer_metadata), *_) in self._on_all_ranks(
            members, lambda m, actor: actor.open.remote(specs[m.role], *shared)
        ):
            for follower in member.actors[1:]:
                _run(follower)
            pids = tuple(place.pid for place in member.places)
            addresses.append(
                WorkerAddress(member.name, member.role, pids[0], endpoint, peer_metadata, pids)
            )
        return addresses

    def _on_all_ranks(
        self, members: list[_Member], call: Callable[[_Member, Any], "ray.ObjectRef[Any]"]
    ) -> list[tuple[_Member, list[Any]]]:
        results = iter(self._gather(call(m, actor) for m in members for actor in m.actors))
        return [(member, [next(results) for _ in member.actors]) for member in members]


def _common(verified: list[dict[str, frozenset[int]]]) -> dict[str, frozenset[int]]:
    return {group: frozenset.intersection(*(v[group] for v in verified)) for group in verified[0]}


def _run(actor: Any) -> None:
    """The router notices a worker's end. The worker logs its own error, if it has one."""
    actor.run.options(num_returns=0).remote()
