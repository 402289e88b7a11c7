"""Starts a deployment's workers as Ray actors, and notices when one ends."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import ray

from splitflash.cluster.actor import Handoff, Loaded, WorkerActor
from splitflash.cluster.deployment import page_size_candidates, resolve, resolve_dtype
from splitflash.cluster.models import Models
from splitflash.config.schema import Config, RoleName
from splitflash.engine.spec import DRAFT, TARGET
from splitflash.errors import SetupError

log = logging.getLogger(__name__)

_CPUS_PER_WORKER = 0.1  # a token claim, so that a small machine holds any topology
_PLACEMENT_TIMEOUT_S = 120


class Fleet:
    """Needs a Ray instance. Leaving the `with` block ends the workers."""

    def __init__(self, config: Config, models: Models) -> None:
        self._config, self._models = config, models
        self._roles: dict[str, RoleName] = {
            f"{role}-{index}": role
            for role in config.roles
            for index in range(config.role(role).replicas)
        }
        self._actors: dict[str, Any] = {}
        self._running: dict[ray.ObjectRef[None], str] = {}
        self.workers: list[Loaded] = []

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def ended(self, timeout_s: float) -> str | None:
        """Waits for a worker to end, and returns its name."""
        ended, _ = ray.wait(list(self._running), timeout=timeout_s)
        if not ended:
            return None
        name = self._running.pop(ended[0])
        try:
            ray.get(ended[0])
        except ray.exceptions.RayError as error:
            log.error("%s has ended: %s", name, error)
        return name

    def _start(self) -> None:
        config, device = self._config, self._device()
        log.info("Starting %s", ", ".join(self._roles))
        self._place(device)
        self.deployment = resolve(config, self._models, device, self._capabilities())
        for note in self.deployment.notes:
            log.warning(note)

        log.info("Loading the weights of %s", config.model)
        handoff = None
        if "prefill" in config.roles:
            handoff = Handoff(self.deployment.draft_transfer, config.transfer.timeout_s)
        self.workers = gather(
            self._actors[name].load.remote(
                self.deployment.engines[role], self._models.vocabulary, handoff
            )
            for name, role in self._roles.items()
        )
        gather(
            self._actors[reader.name].meet.remote(source)
            for reader in self.workers
            for source in self.workers
            if (source.role, reader.role) == ("prefill", "decode")
        )
        self._running = {actor.run.remote(): name for name, actor in self._actors.items()}

    def _device(self) -> str:
        has_gpu = ray.cluster_resources().get("GPU", 0) > 0
        if self._config.device == "cuda" and not has_gpu:
            raise SetupError("device is cuda, but Ray sees no GPU. Use --device cpu.")
        return "cuda" if has_gpu and self._config.device != "cpu" else "cpu"

    def _place(self, device: str) -> None:
        config, gpus = self._config, 0.0
        if device == "cuda":
            sharing = -(-len(self._roles) // int(ray.cluster_resources()["GPU"]))
            gpus = 100 // sharing / 100
        actor_class: Any = ray.remote(num_cpus=_CPUS_PER_WORKER, num_gpus=gpus)(WorkerActor)
        self._actors = {name: actor_class.remote(name, role) for name, role in self._roles.items()}
        try:
            hosts = gather((a.host.remote() for a in self._actors.values()), _PLACEMENT_TIMEOUT_S)
        except ray.exceptions.GetTimeoutError:
            raise SetupError(
                f"Ray placed no worker in {_PLACEMENT_TIMEOUT_S} s. Each needs {_CPUS_PER_WORKER} "
                f"CPU and {gpus:g} GPU, and the cluster has {ray.available_resources()} free."
            ) from None
        crowd, dtype = Counter(hosts), resolve_dtype(config, self._models)
        gather(
            self._actors[name].choose_kernels.remote(
                config.kernels.backend, device, dtype, config.role(role).threads, crowd[host]
            )
            for (name, role), host in zip(self._roles.items(), hosts, strict=True)
        )

    def _capabilities(self) -> dict[RoleName, dict[str, frozenset[int]]]:
        def ask(name: str, role: RoleName) -> "ray.ObjectRef[dict[str, frozenset[int]]]":
            architectures = {TARGET: self._models.target.architecture}
            if drafter := self._models.drafters.get(role):
                architectures[DRAFT] = drafter.architecture
            return self._actors[name].verify.remote(
                architectures, page_size_candidates(self._config)
            )

        answers = gather(ask(name, role) for name, role in self._roles.items())
        return dict(zip(self._roles.values(), answers, strict=True))


def gather(calls: Iterable["ray.ObjectRef[Any]"], timeout_s: float | None = None) -> list[Any]:
    """The calls' results. A worker's refusal is raised here as it was there."""
    try:
        return ray.get(list(calls), timeout=timeout_s)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, SetupError):
            raise error.cause from None
        raise
    except ray.exceptions.RayActorError as error:
        raise SetupError(
            "a worker died as it started. Check that its host has the memory, and the same "
            f"splitflash installed. Ray says: {error}"
        ) from None
