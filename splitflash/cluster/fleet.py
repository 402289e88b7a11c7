"""Starts and ends a deployment's workers, as Ray actors."""

import itertools
import logging
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitflash.cluster.actor import WorkerActor
from splitflash.cluster.deployment import page_size_candidates, resolve, resolve_dtype
from splitflash.cluster.models import Models
from splitflash.cluster.placement import Placement
from splitflash.cluster.ray_calls import gather
from splitflash.config.schema import Config, RoleName
from splitflash.engine.spec import DRAFT, TARGET
from splitflash.errors import SetupError
from splitflash.router.link import WorkerAddress
from splitflash.transfer.handshake import common_groups
from splitflash.wire import Keys

log = logging.getLogger(__name__)

_REMOVAL_TIMEOUT_S = 5
_RemoteWorker: Any = ray.remote(WorkerActor)


@dataclass
class _Member:
    name: str
    role: RoleName
    group: PlacementGroup
    actor: Any = None
    host: str = ""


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
            for group, paging in self.deployment.engines[role].limits.groups.items():
                if paging.page_size not in verified[group]:
                    raise SetupError(f"{member.host} fails the check of {group} pages' size")
            self._load([member])
            (address,) = self._open([member])
            for first in self.first_workers:
                if first.role != role and first.card and address.card:
                    cards = {first.role: first.card, role: address.card}
                    common_groups(cards["prefill"], cards["decode"])
            self._run(member)
        except BaseException:
            self.remove(member.name)
            raise
        return address

    def remove(self, name: str) -> None:
        with self._lock:
            member = self._members.pop(name, None)
        if member:
            if member.actor:
                ray.kill(member.actor)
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

        capabilities: dict[RoleName, dict[str, frozenset[int]]] = {}
        for member, verified in zip(members, self._prepare(members), strict=True):
            common = capabilities.get(member.role, verified)
            capabilities[member.role] = {group: common[group] & verified[group] for group in common}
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
            reader.actor.probe.remote(source.card)
            for reader in members
            for source in self.first_workers
            if (source.role, reader.role) == ("prefill", "decode")
        )
        for member in members:
            self._run(member)

    def _reserve(self, role: RoleName) -> _Member:
        with self._lock:
            name = f"{role}-{next(self._numbers[role])}"
            member = self._members[name] = _Member(name, role, self.placement.reserve(role))
        return member

    def _prepare(self, members: list[_Member]) -> list[dict[str, frozenset[int]]]:
        """Start the processes. Returns the page sizes that each one's kernels pass with."""
        everyone = list(self._members.values())
        self.placement.wait([member.group for member in members], [m.role for m in everyone])
        for member in members:
            claim = self.placement.claim(member.role)
            member.actor = _RemoteWorker.options(
                num_cpus=claim.pop("CPU"),
                num_gpus=claim.pop("GPU", 0),
                resources=claim,
                scheduling_strategy=PlacementGroupSchedulingStrategy(member.group),
            ).remote(member.name, member.role, self._config.model_copy(update={"api_key": None}))
        for member, host in zip(
            members, self._gather(m.actor.host.remote() for m in members), strict=True
        ):
            member.host = host

        def verify(member: _Member) -> "ray.ObjectRef[Any]":
            architectures = {TARGET: self._models.target.architecture}
            if drafter := self._models.drafters.get(member.role):
                architectures[DRAFT] = drafter.architecture
            return member.actor.choose_kernels.remote(
                self.placement.device,
                resolve_dtype(self._config, self._models),
                sum(other.host == member.host for other in everyone),
                architectures,
                page_size_candidates(self._config),
            )

        return self._gather(map(verify, members))

    def _load(self, members: list[_Member]) -> None:
        self._gather(m.actor.load.remote(self.deployment.engines[m.role]) for m in members)

    def _room(self, members: list[_Member]) -> dict[RoleName, int]:
        """All workers of a role have pools of one size, so that any can take over from another."""
        rooms = self._gather(m.actor.room.remote(self.placement.gpu_share) for m in members)
        return {
            role: min(room for m, room in zip(members, rooms, strict=True) if m.role == role)
            for role in self._config.roles
        }

    def _open(self, members: list[_Member]) -> list[WorkerAddress]:
        deployment, vocabulary = self.deployment, self._models.vocabulary
        loaded = self._gather(
            member.actor.open.remote(
                deployment.engines[member.role], deployment.draft_transfer, vocabulary, self._keys
            )
            for member in members
        )
        return [WorkerAddress(m.name, m.role, *own) for m, own in zip(members, loaded, strict=True)]

    def _run(self, member: _Member) -> None:
        """The router notices a worker's end. The worker logs its own error, if it has one."""
        member.actor.run.options(num_returns=0).remote()
