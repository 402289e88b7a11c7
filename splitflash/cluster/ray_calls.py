"""Waits for calls to starting Ray actors, and turns their failures into messages for the user."""

from collections.abc import Iterable
from typing import Any

import ray

from splitflash.errors import SetupError


def gather(calls: Iterable["ray.ObjectRef[Any]"], timeout_s: float | None = None) -> list[Any]:
    """Return the results of the calls, in order.

    A SetupError that an actor raised is raised here unchanged. A timeout, or an actor's death,
    becomes a SetupError too.
    """
    try:
        return ray.get(list(calls), timeout=timeout_s)
    except ray.exceptions.GetTimeoutError:
        raise SetupError(
            f"a worker has been starting for {timeout_s:g} s. If it needs longer, as for a "
            "download, raise cluster.start_timeout_s."
        ) from None
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, SetupError):
            raise error.cause from None
        raise
    except ray.exceptions.RayActorError as error:
        raise SetupError(
            "a worker died as it started. Check that its host has the memory, and the same "
            f"splitflash installed. Ray says: {error}"
        ) from None
