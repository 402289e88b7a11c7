"""Plans the order in which one generation's workers give way to another's. It calls nothing."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from splitflash.config.schema import RoleName
from splitflash.errors import SetupError

Replicas = Counter[RoleName]

_ROLES: tuple[RoleName, ...] = ("decode", "prefill")  # Only a decode worker can serve by itself.


class Step(NamedTuple):
    """Says how many workers each generation has once the step is done."""

    old: Replicas
    new: Replicas


Fits = Callable[[Step], bool]
"""Tells whether the cluster has room for all those workers at once."""


def plan_rollout(start: Step, goal: Replicas, fits: Fits, *, allow_pause: bool) -> list[Step]:
    """Return the steps from `start` to a new generation of `goal` workers, and no old one.

    A step either adds new workers or retires old ones. There is a decode worker after each,
    unless `allow_pause` is set and there is no other way.
    """
    end = Step(Replicas(), goal)
    if fits(Step(start.old, goal)):
        return [Step(start.old, goal), end]
    steps = []
    old, new = start
    while missing := goal - new:
        # The roles advance together, so that both generations keep workers to pair.
        role = min((each for each in _ROLES if missing[each]), key=lambda r: new[r] / goal[r])
        grown = new + Replicas([role])
        while not fits(Step(old, grown)):
            old = old - Replicas([_choose_retiree(Step(old, new), role, fits, allow_pause)])
            steps.append(Step(old, new))
        new = grown
        steps.append(Step(old, new))
    return [*steps, end]


def _choose_retiree(now: Step, role: RoleName, fits: Fits, allow_pause: bool) -> RoleName:
    """Return the role of an old worker whose room helps a new worker of `role` to start."""
    grown = now.new + Replicas([role])
    # Without prefill workers, decode workers compute the prompts. So only the last of those counts.
    essential = Replicas() if now.new["decode"] else now.old & Replicas(["decode"])
    if not fits(Step(essential, grown)):
        if not fits(Step(Replicas(), grown)):
            raise SetupError(
                f"the cluster would have no room for a new {role} worker, even without the old "
                "workers. Add nodes, or scale down first."
            )
        if not allow_pause:
            raise SetupError(
                "there is no room for a new decode worker until the last old one has ended, and "
                "no request could start in between. Add a node, or give --allow-pause to let "
                "requests wait."
            )
        return "decode"
    spare = now.old - essential
    candidates = sorted(spare, key=lambda each: each != role)
    sufficient = [each for each in candidates if fits(Step(now.old - Replicas([each]), grown))]
    return (sufficient or candidates)[0]
