"""What each worker claims of the cluster, and what is missing if it cannot have that."""

from collections import Counter
from collections.abc import Iterable

import ray
from ray.util.placement_group import PlacementGroup, placement_group

from splitflash.config.schema import Config, RoleName
from splitflash.errors import SetupError

Resources = dict[str, float]

_CPUS_PER_RANK = 0.1  # a token claim, so that a small machine holds any topology
_ROUNDING = 1e-6


class Placement:
    def __init__(self, config: Config) -> None:
        self._config, self._embedded = config, config.cluster.ray_address is None
        gpus = int(ray.cluster_resources().get("GPU", 0))
        self.device = config.device if config.device != "auto" else "cuda" if gpus else "cpu"
        self._gpu_share, roles = 1.0, [config.role(role) for role in config.roles]
        # A first try on one card should still get its 1P1D. NCCL refuses ranks that share a card.
        if self._embedded and gpus and all(role.tensor_parallel == 1 for role in roles):
            self._gpu_share = 100 // -(-sum(role.replicas for role in roles) // gpus) / 100

    def bundles(self, role: RoleName) -> list[Resources]:
        """One for each rank. The first also claims the role's own resources."""
        gpu = {"GPU": self._gpu_share} if self.device == "cuda" else {}
        rank, own = {"CPU": _CPUS_PER_RANK} | gpu, self._config.role(role)
        return [rank | own.resources, *(dict(rank) for _ in range(1, own.tensor_parallel))]

    def claim(self, role: RoleName) -> Resources:
        bundles = self.bundles(role)
        return {key: sum(bundle.get(key, 0) for bundle in bundles) for key in bundles[0]}

    def check(self, roles: list[RoleName]) -> None:
        """Refuse at once if the cluster cannot grow. A joined one may have nodes on their way."""
        if self._embedded and (missing := self.shortfall(roles)):
            raise SetupError(missing)

    def shortfall(self, roles: list[RoleName]) -> str | None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return shortfall([(role, self.claim(role)) for role in roles], nodes)

    def reserve(self, role: RoleName) -> PlacementGroup:
        """A group for each worker, so that one is replaced or drained without the others."""
        return placement_group(self.bundles(role), strategy="STRICT_PACK")

    def wait(self, groups: list[PlacementGroup], roles: list[RoleName]) -> None:
        """`roles` has every worker, those that run already included."""
        timeout_s = self._config.cluster.placement_timeout_s
        _, pending = ray.wait(
            [g.ready() for g in groups], num_returns=len(groups), timeout=timeout_s
        )
        if pending:
            free = _listed(ray.available_resources().items())
            problem = (
                self.shortfall(roles) or f"other jobs hold the cluster, which has {free} free."
            )
            raise SetupError(
                f"{problem} Nothing came in cluster.placement_timeout_s={timeout_s:g}."
            )


def shortfall(claims: list[tuple[RoleName, Resources]], nodes: list[Resources]) -> str | None:
    """Why the workers do not fit on the nodes, if they don't. The choosiest are placed first."""
    free, unplaced = [dict(node) for node in nodes], Counter[RoleName]()

    def fitting(claim: Resources) -> list[Resources]:
        return [n for n in free if all(n.get(k, 0) + _ROUNDING >= v for k, v in claim.items())]

    for role, claim in sorted(claims, key=lambda item: len(fitting(item[1]))):
        if room := fitting(claim):
            room[0].update({key: room[0][key] - amount for key, amount in claim.items()})
        else:
            unplaced[role] += 1
    if not unplaced:
        return None
    role, count = unplaced.most_common(1)[0]
    claim = dict(claims)[role]
    totals = {key: sum(node.get(key, 0) for node in nodes) for key in claim}
    return (
        f"the cluster has no room for {count} {role} worker{'s' * (count > 1)}. Each needs "
        f"{_listed(claim.items())} on one node, and its {len(nodes)} node(s) have "
        f"{_listed(totals.items())} in all. Add nodes, or lower {role}.replicas or its ranks."
    )


def _listed(resources: Iterable[tuple[str, float]]) -> str:
    shown = [(k, v) for k, v in resources if not k.startswith(("node:", "memory", "object_store"))]
    return ", ".join(f"{amount:g} {key}" for key, amount in shown if "_group_" not in key)
