"""Judges how many workers of two generations can run at once."""

from pathlib import Path

import psutil

from splitflash.cluster.placement import live_node_resources, shortfall
from splitflash.cluster.rollout import Replicas, Step
from splitflash.cluster.worker_pool import WorkerPool

_CGROUP = Path("/sys/fs/cgroup")


class Room:
    """Holds what the cluster had as an update began. `running` counts the old workers then."""

    def __init__(self, old: WorkerPool, new: WorkerPool, running: Replicas) -> None:
        self._placements = (old.placement, new.placement)
        self._running = running
        self._nodes = live_node_resources()
        # Ray does not count memory. On this host, a new worker should need what an old one has.
        self._free_bytes = _free_bytes()
        self._bytes_by_role = Replicas()
        if old.placement.is_embedded and old.placement.device == "cpu":
            for worker in old.addresses():
                self._bytes_by_role |= {worker.role: sum(map(_resident_bytes, worker.rank_pids))}

    def fits(self, step: Step) -> bool:
        claims = []
        for placement, replicas in zip(self._placements, step, strict=True):
            claims += [(role, placement.total_claim(role)) for role in replicas.elements()]
        if shortfall(claims, self._nodes):
            return False
        extra = step.old + step.new
        extra.subtract(self._running)
        # Workers that share GPUs have divided all their memory, whatever share Ray has left.
        if self._placements[0].shares_gpus and extra.total() > 0:
            return False
        extra_bytes = sum(count * self._bytes_by_role[role] for role, count in extra.items())
        return extra_bytes <= self._free_bytes

    def fits_in_reverse(self, step: Step) -> bool:
        """Judge a step of a rollback, in which the generations have changed places."""
        return self.fits(Step(old=step.new, new=step.old))


def _free_bytes() -> int:
    """Return the memory that this host has free, or its container if that has less."""
    free_on_host = int(psutil.virtual_memory().available)
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # There is no cgroup v2, or its limit is "max".
        return free_on_host
    # Cached files give way, so they do not count.
    return min(free_on_host, max(0, limit - int(usage["anon"]) - int(usage["shmem"])))


def _resident_bytes(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.NoSuchProcess:
        return 0
