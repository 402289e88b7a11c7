"""Judges how many workers of two generations can run at once."""

import psutil

from splitflash.cluster.placement import live_node_resources, shortfall
from splitflash.cluster.rollout import Replicas, Step
from splitflash.cluster.worker_pool import WorkerPool


class Room:
    """Holds what the cluster had as an update began. `running` counts the old workers then."""

    def __init__(self, old: WorkerPool, new: WorkerPool, running: Replicas) -> None:
        self._placements = (old.placement, new.placement)
        self._running = running
        self._nodes = live_node_resources()
        # Ray does not count memory. On this host, a new worker should need what an old one has.
        self._free_bytes = psutil.virtual_memory().available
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


def _resident_bytes(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.NoSuchProcess:
        return 0
