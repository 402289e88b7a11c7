"""Runs the loop that keeps each generation's workers as they are wanted, and carries out scale."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from splitflash.cluster.generation import Events, Generation
from splitflash.cluster.raylet import RAYLET_DIED, LocalRaylet
from splitflash.cluster.rollout import Replicas
from splitflash.cluster.worker_pool import WorkerPool
from splitflash.config.schema import RoleName
from splitflash.errors import SetupError
from splitflash.router.api.update import BusyError
from splitflash.router.server import HttpServer

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

_POLL_INTERVAL_S = 0.5


class Supervisor:
    """Has the workers of every generation started and drained. Only an update makes a second.

    The thread that calls `run` owns the state. The router's threads call only `scale` and
    `progress`, and an update's thread works through `call`.
    """

    def __init__(
        self, worker_pool: WorkerPool, http: HttpServer, events: Events, raylet: LocalRaylet
    ) -> None:
        self._raylet = raylet
        self._http = http
        self._events = events
        self._generations: list[Generation] = []
        # The router describes this generation's model to clients, and `scale` applies to it.
        self.current = self.add_generation(worker_pool)
        self.current.adopt_first_workers()
        self.topology = self.current.wanted.copy()
        self._is_updating = False
        self._topology_lock = threading.Lock()  # so that no update begins in the middle of a scale
        # The margin lets waiting requests time out first, so that their clients hear the cause.
        self._give_up_after_s = worker_pool.config.cluster.failover_timeout_s + 2

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for generation in self._generations:
            generation.pool.close()

    def run(self) -> bool:
        """Supervise until the router has stopped, and then return True.

        Returns False if the raylet has died, or there has been no decode worker for too long. The
        server should then exit, so that systemd or Kubernetes can start it afresh.
        """
        last_served_at = time.monotonic()
        while self._http.running:
            if self._raylet.has_died:
                log.error(RAYLET_DIED)
                return False
            # An update may be without a decode worker on purpose. It has deadlines of its own.
            if self._is_updating or self.current.serving["decode"]:
                last_served_at = time.monotonic()
            elif time.monotonic() - last_served_at > self._give_up_after_s:
                log.error("No decode worker has come back in %g s", self._give_up_after_s)
                return False
            for generation in self._generations:
                generation.reconcile()
            try:
                event = self._events.get(timeout=_POLL_INTERVAL_S)
            except queue.Empty:
                continue
            if isinstance(event, str):
                self._on_gone(event)
            else:
                event()
        return True

    def call(self, function: Callable[[], ResultT]) -> ResultT:
        """Have the supervisor's thread call a function, and return its result."""
        result: Future[ResultT] = Future()
        self._events.put(lambda: result.set_result(function()))
        return result.result()

    def add_generation(self, worker_pool: WorkerPool) -> Generation:
        """Supervise a pool's workers from now on, and forget the generations that have ended."""
        self._generations = [
            each for each in self._generations if each.wanted.total() or each.has_surplus
        ]
        self._generations.append(Generation(worker_pool, self._http, self._events))
        return self._generations[-1]

    def begin_update(self) -> None:
        """Hold the topology until `end_update`, or raise BusyError if an update holds it."""
        with self._topology_lock:
            self._refuse_during_update()
            self._is_updating = True

    def end_update(self) -> None:
        self._is_updating = False

    def scale(self, replicas: dict[RoleName, int]) -> None:
        """Set how many workers the given roles should have, or raise SetupError if they cannot."""
        with self._topology_lock:
            self._refuse_during_update()
            pool = self.current.pool
            if replicas.get("prefill") and "prefill" not in pool.config.roles:
                raise SetupError(
                    "This server began aggregated, so its workers have no transport. One that "
                    "begins with a prefill worker can be scaled to none, and back."
                )
            topology = +Replicas(dict(self.topology) | replicas)  # `+` drops a role that has none
            pool.placement.check(list(topology.elements()))
            log.info("Scaling to %dP%dD", topology["prefill"], topology["decode"])
            self.topology = topology
            self.current.set_wanted(topology)

    def progress(self) -> dict[str, Any]:
        """Return the body of `GET /scale`: what is wanted, and whether it has been reached."""
        return {
            "prefill": self.topology["prefill"],
            "decode": self.topology["decode"],
            "reached": self.current.serving == self.topology and not self.current.has_surplus,
            "error": self.current.error,
        }

    def _refuse_during_update(self) -> None:
        if self._is_updating:
            raise BusyError("An update is under way. Try again once it has ended.")

    def _on_gone(self, name: str) -> None:
        for generation in self._generations:
            if name in generation.pool:
                generation.on_gone(name)
