"""Watches the raylet through which this process uses Ray. No worker can be started without it."""

import psutil
import ray

RAYLET_DIED = (
    "Ray's raylet on this host has died, and its workers with it. If nobody killed it, look for "
    "the out-of-memory killer in the kernel's log."
)


class LocalRaylet:
    """Finds the raylet's process. Ray itself would take many seconds to tell of its death."""

    def __init__(self) -> None:
        node_id = ray.get_runtime_context().get_node_id()
        # There is none to be found if the raylet is in another container.
        self._processes = [
            process
            for process in psutil.process_iter(["name"])
            if process.info["name"] == "raylet" and f"--node_id={node_id}" in _arguments(process)
        ]

    @property
    def has_died(self) -> bool:
        return any(map(_has_ended, self._processes))


def _arguments(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:  # it is another user's raylet, or has just ended
        return []


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
