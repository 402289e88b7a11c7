"""Keeps the wanted number of one generation's workers: replaces lost workers, adds and drains."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from splitflash.cluster.rollout import Replicas
from splitflash.cluster.worker_pool import WorkerPool
from splitflash.config.schema import RoleName
from splitflash.errors import SetupError
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.server import HttpServer

log = logging.getLogger(__name__)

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


class Generation:
    """Holds the workers that have one set of settings and weights, and says how many are wanted.

    The supervisor's thread owns the state, and other threads may read the properties. Starting or
    removing a worker blocks, so each gets a thread of its own, which reports through `events`.
    """

    def __init__(self, pool: WorkerPool, http: HttpServer, events: Events) -> None:
        self.pool = pool
        self.wanted = Replicas()
        self._http = http
        self._events = events
        self._start_states = {role: _StartState() for role in pool.config.roles}
        # This has the role of each serving worker by name, from the oldest to the youngest.
        self._serving: dict[str, RoleName] = {}
        self._draining: set[str] = set()
        # A worker can be lost before the event that reports its start has been handled.
        self._lost_while_starting: set[str] = set()

    @property
    def serving(self) -> Replicas:
        # The list is a snapshot, since the supervisor's thread may change the dict meanwhile.
        return Replicas(list(self._serving.values()))

    @property
    def has_surplus(self) -> bool:
        """This is true while it has more workers than are wanted, be they starting or draining."""
        # The states are read in the order in which a worker has them, so none slips between two.
        starting = Replicas({role: each.num_starting for role, each in self._start_states.items()})
        return bool(self.serving + starting - self.wanted or self._draining)

    @property
    def is_as_wanted(self) -> bool:
        return self.serving == self.wanted and not self.has_surplus

    @property
    def error(self) -> str | None:
        """This says why the last start has failed, in a role that has too few workers."""
        errors = [self._start_states[role].last_error for role in self.wanted - self.serving]
        return next(filter(None, errors), None)

    def adopt_first_workers(self) -> None:
        """Want the workers that the pool has started with. The router has connected to them."""
        for worker in self.pool.first_workers:
            self.wanted[worker.role] += 1
            if worker.name not in self._lost_while_starting:
                self._serving[worker.name] = worker.role

    def set_wanted(self, wanted: Replicas) -> None:
        self.wanted = wanted.copy()
        for state in self._start_states.values():
            state.last_error = ""
            state.retry_at = 0.0

    def reconcile(self) -> None:
        """Drain the surplus workers, and begin to start the missing ones."""
        for role in self._start_states:
            self._reconcile_role(role, self.wanted[role])

    def on_gone(self, name: str) -> None:
        """Forget a worker that was lost or has drained, and end its processes."""
        if name in self._serving:
            del self._serving[name]
        elif name not in self._draining:
            self._lost_while_starting.add(name)
        threading.Thread(target=self._remove_worker, args=(name,), daemon=True).start()

    def _reconcile_role(self, role: RoleName, num_wanted: int) -> None:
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
            worker = self.pool.add(role)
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

    def _remove_worker(self, name: str) -> None:
        """End a worker's processes. This runs on a thread of its own."""
        self.pool.remove(name)
        self._events.put(partial(self._draining.discard, name))
