"""Keeps the wanted number of workers of each role: replaces the lost, adds and drains."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from splitflash.cluster.fleet import Fleet
from splitflash.config.schema import Config, RoleName
from splitflash.errors import SetupError
from splitflash.router.dispatch.link import WorkerAddress
from splitflash.router.server import HttpServer

log = logging.getLogger(__name__)

_TICK_S = 0.5
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 1, 30
_STARTS_AT_A_TIME = 8  # of one role

Events = queue.SimpleQueue[str | Callable[[], None]]
"""The name of a worker that is gone, or something to do on the supervisor's thread."""


@dataclass
class _Starts:
    """Of one role, so that trouble with one does not hold up the other."""

    under_way: int = 0
    backoff_s: float = _FIRST_BACKOFF_S
    retry_at: float = 0.0
    error: str = ""


class Supervisor:
    """Its state belongs to the thread that calls `run`. Whatever waits has its own thread."""

    def __init__(self, config: Config, fleet: Fleet, http: HttpServer, events: Events) -> None:
        self._fleet, self._http, self._events = fleet, http, events
        self._wanted = {role: config.role(role).replicas for role in config.roles}
        self._serving = {worker.name: worker.role for worker in fleet.first_workers}  # oldest first
        # A little after the first request's own deadline, so that it hears the cause.
        self._patience_s = config.cluster.failover_timeout_s + 2
        self._draining: set[str] = set()
        self._gone_early: set[str] = set()  # before we heard that they had started
        self._starts = {role: _Starts() for role in config.roles}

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
        self._wanted = wanted
        for starts in self._starts.values():
            starts.error, starts.retry_at = "", 0.0

    def progress(self) -> dict[str, Any]:
        serving, wanted = Counter(list(self._serving.values())), Counter(self._wanted)
        short = [self._starts[role] for role in wanted - serving]
        starting = any(starts.under_way for starts in self._starts.values())
        return {role: wanted[role] for role in get_args(RoleName)} | {
            "reached": serving == wanted and not self._draining and not starting,
            "error": next((starts.error for starts in short if starts.error), None),
        }

    def _reconcile(self) -> None:
        for role, wanted in self._wanted.items():
            names = [name for name, its_role in self._serving.items() if its_role == role]
            for name in names[wanted:]:  # the youngest have the coldest caches
                self._draining.add(name)
                del self._serving[name]
                self._http.drain_worker(name)
            starts = self._starts[role]
            missing = min(wanted - len(names), _STARTS_AT_A_TIME) - starts.under_way
            for _ in range(missing if time.monotonic() >= starts.retry_at else 0):
                starts.under_way += 1
                threading.Thread(target=self._start, args=(role,), daemon=True).start()

    def _start(self, role: RoleName) -> None:
        try:
            worker = self._fleet.add(role)
            if not self._http.add_worker(worker):
                raise SetupError(f"{worker.name} did not answer the router")
            self._events.put(partial(self._started, worker))
        except Exception as error:
            self._events.put(partial(self._failed, role, str(error)))

    def _started(self, worker: WorkerAddress) -> None:
        starts = self._starts[worker.role]
        if worker.name not in self._gone_early:
            log.info("%s is ready", worker.name)
            self._serving[worker.name] = worker.role
            starts.backoff_s, starts.error = _FIRST_BACKOFF_S, ""
        starts.under_way -= 1

    def _failed(self, role: RoleName, error: str) -> None:
        log.error("A %s worker did not start: %s", role, error)
        starts = self._starts[role]
        starts.under_way -= 1
        starts.error, starts.retry_at = error, time.monotonic() + starts.backoff_s
        starts.backoff_s = min(2 * starts.backoff_s, _MAX_BACKOFF_S)

    def _gone(self, name: str) -> None:
        def remove() -> None:
            self._fleet.remove(name)
            self._events.put(partial(self._draining.discard, name))

        if self._serving.pop(name, None) is None and name not in self._draining:
            self._gone_early.add(name)
        threading.Thread(target=remove, daemon=True).start()
