"""Holds what a generation's first workers have settled, and holds every later worker to it."""

import threading

from splitflash.assembly.deployment import Deployment, page_size_candidates, resolve
from splitflash.assembly.models import Models
from splitflash.assembly.served_model import worker_profile
from splitflash.config.schema import Config, RoleName
from splitflash.errors import SetupError
from splitflash.messages import PROTOCOL_VERSION
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.dispatch.profile import WorkerProfile
from splitflash.transfer.handshake import common_groups

PageSizes = dict[str, frozenset[int]]
"""The page sizes at which attention passed its check, for the "target" and the "draft" model."""


class Agreement:
    """Resolves the deployment from the workers' findings. Several starting threads may use it.

    An update may start with a decode worker alone. Until a prefill worker has loaded, it is taken
    to have the same kernels and memory.
    """

    deployment: Deployment
    """This exists once the page sizes are settled. On a GPU, the memory then sizes its pools."""

    def __init__(self, config: Config, models: Models, device: str) -> None:
        self._config = config
        self._models = models
        self._device = device
        self._page_sizes: dict[RoleName, PageSizes] = {}
        self._gpu_bytes: dict[RoleName, int] = {}  # for the KV cache of each of a role's ranks
        self._fingerprint = ""  # of the target's tensors, as the first worker has read them
        self._first_of_role: dict[RoleName, WorkerAddress] = {}
        self._lock = threading.Lock()

    def settle_page_sizes(self, passed: dict[RoleName, PageSizes]) -> None:
        any_size = dict.fromkeys(("target", "draft"), page_size_candidates(self._config))
        self._page_sizes = {"prefill": any_size | passed["decode"], **passed}
        self.deployment = resolve(self._config, self._models, self._device, self._page_sizes)

    def needs_gpu_bytes(self, role: RoleName) -> bool:
        return self._device == "cuda" and role not in self._gpu_bytes

    def settle_gpu_bytes(self, available_bytes: dict[RoleName, int]) -> None:
        """Size the pools of the roles that are new. Those of the others stay as they are."""
        with self._lock:
            settled = available_bytes | self._gpu_bytes
            assumed: dict[RoleName, int] = {"prefill": settled["decode"], **settled}
            self.deployment = resolve(
                self._config, self._models, self._device, self._page_sizes, assumed
            )
            self._gpu_bytes = settled

    def profile(self, role: RoleName, generation: int) -> WorkerProfile:
        """Describe a role's workers to the router. Little is known until one has loaded."""
        if not self._fingerprint:
            return WorkerProfile(generation)
        return worker_profile(self._config, self.deployment, role, generation, self._fingerprint)

    def check_page_sizes(self, name: str, role: RoleName, passed: PageSizes) -> None:
        """Refuse a later worker whose kernels fail at a page size that the deployment uses."""
        cache = self.deployment.engines[role].cache
        for group in cache.groups.values():
            model = "draft" if group.for_drafter else "target"
            if cache.pool_of[group.name].page_size not in passed[model]:
                raise SetupError(f"{name} fails the check of {model} pages' size")

    def check_weights(self, name: str, fingerprint: str) -> None:
        """Refuse a worker whose weights are not its generation's. Answers would move onto them."""
        self._fingerprint = self._fingerprint or fingerprint
        if fingerprint != self._fingerprint:
            raise SetupError(
                f"{name} has loaded other weights from {self._config.model} than the workers "
                "before it. If the files have changed, put them back, or run `splitflash update` "
                "to serve the new ones. They must be the same on every host."
            )

    def check_handshake(self, new: WorkerAddress) -> None:
        """Refuse a worker whose cache groups differ from those of the other role."""
        with self._lock:
            for other in self._first_of_role.values():
                if other.role != new.role and other.peer_metadata and new.peer_metadata:
                    metadata = {other.role: other.peer_metadata, new.role: new.peer_metadata}
                    common_groups(metadata["prefill"], metadata["decode"])
            self._first_of_role.setdefault(new.role, new)


def check_protocol_version(name: str, version: int) -> None:
    """Refuse a worker that has imported another splitflash than the router has."""
    if version != PROTOCOL_VERSION:
        raise SetupError(
            f"{name} and the router disagree on protocol_version: {version} against "
            f"{PROTOCOL_VERSION}. Install the same splitflash on all hosts, and restart."
        )
