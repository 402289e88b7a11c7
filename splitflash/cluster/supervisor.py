"""Keeps the wanted number of workers of each role: replaces the lost, adds and drains."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from splitflash.cluster.fleet import Fleet
from splitflash.config.schema import Config, RoleName
from splitflash.errors import SetupError
from splitflash.router.link import WorkerAddress
from splitflash.router.server import HttpServer

log = logging.getLogger(__name__)

_TICK_S = 0.5
_MAX_BACKOFF_S = 30
_STARTS_AT_A_TIME = 8  # of one role

Events = queue.SimpleQueue[str | Callable[[], None]]
"""The name of a worker that is gone, or something to do on the supervisor's thread."""


class Supervisor:
    """Its state belongs to the thread that calls `run`. A start waits on a thread of its own."""

    def __init__(self, config: Config, fleet: Fleet, http: HttpServer, events: Events) -> None:
        self._fleet, self._http, self._events = fleet, http, events
        self._wanted = {role: config.role(role).replicas for role in config.roles}
        self._serving = {worker.name: worker.role for worker in fleet.first_workers}  # oldest first
        self._patience_s = (
            config.cluster.failover_timeout_s + _TICK_S * 4
        )  # after the requests' own
        self._draining: set[str] = set()
        self._starting: Counter[RoleName] = Counter()
        self._failures, self._retry_at, self._error = 0, 0.0, ""

    def run(self) -> bool:
        """Until the router has stopped. False if it gave up, for whatever runs it to try afresh."""
        served_at = time.monotonic()
        while self._http.running:
            if "decode" in self._serving.values():
                served_at = time.monotonic()
            elif time.monotonic() - served_at > self._patience_s:
                log.error("No decode worker has come back in %g s", self._patience_s)
                return False
            self._reconcile()
            try:
                event = self._events.get(timeout=_TICK_S)
            except queue.Empty:
                continue
            self._gone(event) if isinstance(event, str) else event()
        return True

    def scale(self, replicas: dict[RoleName, int]) -> None:
        if "prefill" not in self._wanted and replicas.pop("prefill", 0):
            raise SetupError(
                "This server began aggregated, so its workers have no transport. One that begins "
                "with a prefill worker can be scaled to none, and back."
            )
        wanted = self._wanted | replicas
        self._fleet.placement.check(list(Counter(wanted).elements()))
        log.info("Scaling to %dP%dD", wanted.get("prefill", 0), wanted["decode"])
        self._wanted, self._error, self._retry_at = wanted, "", 0.0

    def progress(self) -> dict[str, Any]:
        serving = Counter(list(self._serving.values()))
        reached = serving == +Counter(self._wanted) and not self._draining and not +self._starting
        wanted = {role: self._wanted.get(role, 0) for role in get_args(RoleName)}
        return wanted | {"reached": reached, "error": self._error or None}

    def _reconcile(self) -> None:
        for role, wanted in self._wanted.items():
            names = [name for name, its_role in self._serving.items() if its_role == role]
            for name in names[wanted:]:  # the youngest have the coldest caches
                self._draining.add(name)
                del self._serving[name]
                self._http.drain_worker(name)
            missing = min(wanted - len(names), _STARTS_AT_A_TIME) - self._starting[role]
            for _ in range(missing if time.monotonic() >= self._retry_at else 0):
                self._starting[role] += 1
                threading.Thread(target=self._start, args=(role,), daemon=True).start()

    def _start(self, role: RoleName) -> None:
        try:
            self._events.put(partial(self._started, self._fleet.add(role)))
        except Exception as error:
            self._events.put(partial(self._failed, role, str(error)))

    def _started(self, worker: WorkerAddress) -> None:
        if not self._http.add_worker(worker):
            self._failed(worker.role, f"{worker.name} did not answer the router")
            return
        log.info("%s is ready", worker.name)
        self._serving[worker.name] = worker.role
        self._starting[worker.role] -= 1
        self._failures, self._error = 0, ""

    def _failed(self, role: RoleName, error: str) -> None:
        log.error("A %s worker did not start: %s", role, error)
        self._starting[role] -= 1
        self._retry_at = time.monotonic() + min(2**self._failures, _MAX_BACKOFF_S)
        self._failures, self._error = min(self._failures + 1, 10), error

    def _gone(self, name: str) -> None:
        self._serving.pop(name, None)
        self._fleet.remove(name)
        self._draining.discard(name)
