"""Reserves Ray resources for each worker, and explains what is missing when they cannot be had."""

import logging
import math
from collections import Counter

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from splitflash.config.schema import Config, RoleName
from splitflash.errors import SetupError

log = logging.getLogger(__name__)

Resources = dict[str, float]
"""Amounts of Ray resources by name, such as {"CPU": 0.1, "GPU": 1}."""

_CPUS_PER_RANK = 0.1  # a nominal claim, so that a small machine holds any topology
_ROUNDING_TOLERANCE = 1e-6
_RAYS_OWN_RESOURCES = ("node:", "memory", "object_store")  # prefixes that messages leave out


class Placement:
    """Places workers on the Ray instance that this process is connected to.

    Each worker has a placement group of its own, on one node, so that it can be replaced or drained
    without the others. A `roles` argument has one entry for each worker.
    """

    def __init__(self, config: Config, device: str | None = None) -> None:
        """With `device: auto` on a cluster that was joined, this waits for the workers' nodes.

        An update gives the `device` that the server has chosen already.
        """
        self._config = config
        self.is_embedded = config.cluster.ray_address is None
        self.device: str = device or config.device
        if self.device == "auto":
            self.device = self._choose_device()
        self._gpus_per_rank = self._choose_gpus_per_rank(int(ray.cluster_resources().get("GPU", 0)))

    @property
    def shares_gpus(self) -> bool:
        return self.device == "cuda" and self._gpus_per_rank < 1

    def bundles(self, role: RoleName) -> list[Resources]:
        """Return what each rank of a worker claims. One also claims the role's `resources`."""
        role_config = self._config.role(role)
        per_rank = {"CPU": _CPUS_PER_RANK}
        if self.device == "cuda":
            per_rank["GPU"] = self._gpus_per_rank
        bundles = [dict(per_rank) for _ in range(role_config.tensor_parallel)]
        bundles[0].update(role_config.resources)
        return bundles

    def check(self, roles: list[RoleName]) -> None:
        """Raise SetupError if the workers do not fit an embedded Ray, which cannot grow.

        A cluster that was joined always passes, because more nodes may be on their way.
        """
        if self.is_embedded and (problem := self.shortfall(roles)):
            raise SetupError(problem)

    def shortfall(self, roles: list[RoleName]) -> str | None:
        """Return why the workers do not fit the cluster's live nodes, or None if they do."""
        nodes = ray.nodes()
        claims = [(role, self.total_claim(role)) for role in roles]
        problem = shortfall(claims, [node["Resources"] for node in nodes if node["Alive"]])
        live_hosts = {node["NodeManagerAddress"] for node in nodes if node["Alive"]}
        dead_hosts = {node["NodeManagerAddress"] for node in nodes} - live_hosts
        if problem and dead_hosts:
            problem += f" The raylet has died, or was stopped, on {', '.join(sorted(dead_hosts))}."
        return problem

    def reserve(self, role: RoleName) -> PlacementGroup:
        """Ask Ray for one worker's placement group. This does not wait for it."""
        return placement_group(self.bundles(role), strategy="STRICT_PACK")

    def wait(self, groups: list[PlacementGroup], roles: list[RoleName]) -> None:
        """Wait until Ray has placed the groups, or raise SetupError with the reason.

        `roles` includes the workers that already run, since they take room too.
        """
        timeout_s = self._config.cluster.placement_timeout_s
        placed = [group.ready() for group in groups]
        _, pending = ray.wait(placed, num_returns=len(groups), timeout=timeout_s)
        if not pending:
            return
        problem = self.shortfall(roles)
        if problem is None:
            free = _format_resources(_without_rays_own(ray.available_resources()))
            problem = f"other jobs hold the cluster, which has {free} free."
        raise SetupError(f"{problem} Nothing came in cluster.placement_timeout_s={timeout_s:g}.")

    def _choose_device(self) -> str:
        """Return cuda if a node that could take a worker has a GPU.

        The router may start before the workers' nodes join, and until then sees none of their GPUs.
        """
        roles = configured_roles(self._config)
        if not self.is_embedded:
            self._wait_for_nodes(roles)
        nodes = live_node_resources()
        claims = [self.total_claim(role) for role in set(roles)]
        if any(node.get("GPU") and _fits(claim, node) for node in nodes for claim in claims):
            return "cuda"
        if not self.is_embedded:
            log.info(
                "The workers' nodes have no GPU, so they use the CPU. To wait for nodes that have "
                "one, use --device cuda."
            )
        return "cpu"

    def _wait_for_nodes(self, roles: list[RoleName]) -> None:
        """Wait until the workers fit the cluster. They claim no GPU while the device is `auto`."""
        problem = self.shortfall(roles)
        if problem is None:
            return
        log.warning("Waiting for nodes: %s", problem)
        # An autoscaler adds nodes only for what Ray has been asked for, so these groups stand in
        # for the workers. After a failure, they end with this process.
        groups = [self.reserve(role) for role in roles]
        self.wait(groups, roles)
        for group in groups:
            remove_placement_group(group)

    def _choose_gpus_per_rank(self, num_gpus: int) -> float:
        """Let an embedded Ray's workers share GPUs, so that 1P1D starts on a single card."""
        role_configs = [self._config.role(role) for role in self._config.roles]
        # NCCL refuses ranks that share a card.
        is_sharded = any(role_config.tensor_parallel > 1 for role_config in role_configs)
        if not self.is_embedded or not num_gpus or is_sharded:
            return 1.0
        num_workers = sum(role_config.replicas for role_config in role_configs)
        workers_per_gpu = math.ceil(num_workers / num_gpus)
        return 100 // workers_per_gpu / 100  # rounded down, so that the shares fit in one GPU

    def total_claim(self, role: RoleName) -> Resources:
        """Return all that a worker of this role needs on its node."""
        total: Resources = {}
        for bundle in self.bundles(role):
            for name, amount in bundle.items():
                total[name] = total.get(name, 0) + amount
        return total


def live_node_resources() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def configured_roles(config: Config) -> list[RoleName]:
    """Return the role of each worker that a server starts with."""
    return [role for role in config.roles for _ in range(config.role(role).replicas)]


def shortfall(claims: list[tuple[RoleName, Resources]], nodes: list[Resources]) -> str | None:
    """Return why the workers do not fit the nodes, or None if they do.

    `claims` has each worker's role, and all that the worker needs on one node.
    """
    free_by_node = [dict(node) for node in nodes]

    def nodes_with_room(claim: Resources) -> list[Resources]:
        return [free for free in free_by_node if _fits(claim, free)]

    # The workers that fit the fewest nodes go first, so that no other takes their only place.
    ordered_claims = sorted(claims, key=lambda item: len(nodes_with_room(item[1])))
    num_unplaced = Counter[RoleName]()
    for role, claim in ordered_claims:
        if candidates := nodes_with_room(claim):
            for name, amount in claim.items():
                candidates[0][name] -= amount
        else:
            num_unplaced[role] += 1
    if not num_unplaced:
        return None

    role, count = num_unplaced.most_common(1)[0]
    claim = dict(claims)[role]
    totals = {name: sum(node.get(name, 0) for node in nodes) for name in claim}
    workers = "worker" if count == 1 else "workers"
    advice = f"Add nodes, or lower {role}.replicas or its ranks."
    if "prefill" in dict(claims):  # vLLM's -tp 8 on eight GPUs ends here.
        advice += " `--topology aggregated` needs no prefill worker."
    return (
        f"the cluster has no room for {count} {role} {workers}. Each needs "
        f"{_format_resources(claim)} on one node, and its {len(nodes)} node(s) have "
        f"{_format_resources(totals)} in all. {advice}"
    )


def _fits(claim: Resources, free: Resources) -> bool:
    return all(free.get(name, 0) + _ROUNDING_TOLERANCE >= amount for name, amount in claim.items())


def _format_resources(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())


def _without_rays_own(resources: Resources) -> Resources:
    """Leave out what Ray adds for each node and placement group, which would bury the rest."""
    return {
        name: amount
        for name, amount in resources.items()
        if not name.startswith(_RAYS_OWN_RESOURCES) and "_group_" not in name
    }
