"""Keeps the wanted number of workers in each role: replaces lost workers, adds and drains."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from splitflash.cluster.raylet import RAYLET_DIED, LocalRaylet
from splitflash.cluster.worker_pool import WorkerPool
from splitflash.config.schema import Config, RoleName
from splitflash.errors import SetupError
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.server import HttpServer

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.5
_FIRST_BACKOFF_S = 1
_MAX_BACKOFF_S = 30
_MAX_CONCURRENT_STARTS = 8  # in each role

Events = queue.SimpleQueue[str | Callable[[], None]]
"""An event is the name of a worker that is gone, or a function for the supervisor to call."""


@dataclass
class _StartState:
    """Tracks the starts of one role's workers, so that its failures do not delay the other role."""

    num_starting: int = 0
    backoff_s: float = _FIRST_BACKOFF_S
    retry_at: float = 0.0  # on the monotonic clock
    last_error: str = ""


class Supervisor:
    """Starts and drains workers until those that serve match those that are wanted.

    The thread that calls `run` owns the state. Starting or removing a worker blocks, so each gets
    a thread of its own, which reports back through `events`. The router's thread calls only `scale`
    and `progress`.
    """

    def __init__(
        self,
        config: Config,
        worker_pool: WorkerPool,
        http: HttpServer,
        events: Events,
        raylet: LocalRaylet,
    ) -> None:
        self._raylet = raylet
        self._worker_pool = worker_pool
        self._http = http
        self._events = events
        self._wanted = {role: config.role(role).replicas for role in config.roles}
        self._start_states = {role: _StartState() for role in config.roles}
        # This has the role of each serving worker by name, from the oldest to the youngest.
        self._serving = {worker.name: worker.role for worker in worker_pool.first_workers}
        self._draining: set[str] = set()
        # A worker can be lost before the event that reports its start has been handled.
        self._lost_while_starting: set[str] = set()
        # The margin lets waiting requests time out first, so that their clients hear the cause.
        self._give_up_after_s = config.cluster.failover_timeout_s + 2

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
            if "decode" in self._serving.values():
                last_served_at = time.monotonic()
            elif time.monotonic() - last_served_at > self._give_up_after_s:
                log.error("No decode worker has come back in %g s", self._give_up_after_s)
                return False
            for role, num_wanted in self._wanted.items():
                self._reconcile(role, num_wanted)
            try:
                event = self._events.get(timeout=_POLL_INTERVAL_S)
            except queue.Empty:
                continue
            if isinstance(event, str):
                self._on_gone(event)
            else:
                event()
        return True

    def scale(self, replicas: dict[RoleName, int]) -> None:
        """Set how many workers the given roles should have, or raise SetupError if they cannot."""
        if "prefill" not in self._wanted:
            num_prefill = replicas.pop("prefill", 0)
            if num_prefill:
                raise SetupError(
                    "This server began aggregated, so its workers have no transport. One that "
                    "begins with a prefill worker can be scaled to none, and back."
                )
        wanted = self._wanted | replicas
        self._worker_pool.placement.check(list(Counter(wanted).elements()))
        log.info("Scaling to %dP%dD", wanted.get("prefill", 0), wanted["decode"])
        self._wanted = wanted
        for state in self._start_states.values():
            state.last_error = ""
            state.retry_at = 0.0

    def progress(self) -> dict[str, Any]:
        """Return the body of `GET /scale`: what is wanted, and whether it has been reached."""
        # The list is a snapshot, since the supervisor's thread may change the dict meanwhile.
        serving = Counter(list(self._serving.values()))
        wanted = Counter(self._wanted)
        is_starting = any(state.num_starting for state in self._start_states.values())
        roles_with_too_few = wanted - serving
        errors = [self._start_states[role].last_error for role in roles_with_too_few]
        return {
            "prefill": wanted["prefill"],
            "decode": wanted["decode"],
            "reached": serving == wanted and not self._draining and not is_starting,
            "error": next(filter(None, errors), None),
        }

    def _reconcile(self, role: RoleName, num_wanted: int) -> None:
        """Drain the role's surplus workers, or begin to start its missing ones."""
        names = [name for name, its_role in self._serving.items() if its_role == role]
        # The youngest workers go, because they have the least in their prefix caches.
        for name in names[num_wanted:]:
            self._draining.add(name)
            del self._serving[name]
            self._http.drain_worker(name)

        state = self._start_states[role]
        if time.monotonic() < state.retry_at:
            return
        num_missing = num_wanted - len(names)
        while state.num_starting < min(num_missing, _MAX_CONCURRENT_STARTS):
            state.num_starting += 1
            threading.Thread(target=self._start_worker, args=(role,), daemon=True).start()

    def _start_worker(self, role: RoleName) -> None:
        """Start a worker and connect the router to it. This runs on a thread of its own."""
        try:
            worker = self._worker_pool.add(role)
            if not self._http.add_worker(worker):
                raise SetupError(f"{worker.name} did not answer the router")
            self._events.put(partial(self._on_started, worker))
        except Exception as error:
            self._events.put(partial(self._on_start_failed, role, str(error)))

    def _on_started(self, worker: WorkerAddress) -> None:
        state = self._start_states[worker.role]
        if worker.name not in self._lost_while_starting:
            log.info("%s is ready", worker.name)
            self._serving[worker.name] = worker.role
            state.backoff_s = _FIRST_BACKOFF_S
            state.last_error = ""
        state.num_starting -= 1

    def _on_start_failed(self, role: RoleName, error: str) -> None:
        log.error("A %s worker did not start: %s", role, error)
        state = self._start_states[role]
        state.num_starting -= 1
        state.last_error = error
        state.retry_at = time.monotonic() + state.backoff_s
        state.backoff_s = min(2 * state.backoff_s, _MAX_BACKOFF_S)

    def _on_gone(self, name: str) -> None:
        """Forget a worker that was lost or has drained, and end its processes."""
        if name in self._serving:
            del self._serving[name]
        elif name not in self._draining:
            self._lost_while_starting.add(name)
        threading.Thread(target=self._remove_worker, args=(name,), daemon=True).start()

    def _remove_worker(self, name: str) -> None:
        """End a worker's processes. This runs on a thread of its own."""
        self._worker_pool.remove(name)
        self._events.put(partial(self._draining.discard, name))
