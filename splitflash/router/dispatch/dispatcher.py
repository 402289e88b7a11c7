"""Sends jobs to workers, and sees each one through, whatever becomes of its worker."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

import zmq.asyncio
from msgspec.structs import replace

from splitflash.config.schema import Config
from splitflash.messages import Abort, Job, JobOutput, Submit
from splitflash.router.api.errors import ApiError
from splitflash.router.dispatch.link import Link, WorkerAddress
from splitflash.router.dispatch.roster import Roster, Route
from splitflash.router.dispatch.ticket import Ticket
from splitflash.wire import Keys

log = logging.getLogger(__name__)

# A job gets a strike when its worker is lost, and is cleared by its next token. With more strikes
# it is tried among ever fewer other suspects, and it is failed only when it was tried alone.
_SUSPECTS_AT_A_TIME = {2: 16, 3: 4, 4: 1}  # by strikes
_FAILED_AT = 5
_MAX_LOSSES = 16  # in a job's life, progress or not
_POLL_S = 0.1


@dataclass(eq=False)
class _Flight:
    """One choice. Until its first token, a sibling rides on its first choice's route."""

    job: Job
    ticket: Ticket
    route: Route | None = None
    answer: list[int] = field(default_factory=list)
    backlog: int = 0  # what it adds to its computer's
    moved: bool = False
    strikes: int = 0
    losses: int = 0


class Dispatcher:
    """Belongs to one event loop. `on_gone` is told of each worker that is lost, or has drained."""

    def __init__(self, config: Config, keys: Keys, on_gone: Callable[[str], object]) -> None:
        self._config, self._keys, self._on_gone = config, keys, on_gone
        self._context, self._roster = zmq.asyncio.Context(), Roster(config)
        self._flights: dict[str, _Flight] = {}  # by job
        self._queued: set[str] = set()  # the prompts that have no token yet
        self._parked: dict[_Flight, float] = {}  # they have no worker. With when they give up.
        self._on_trial: set[_Flight] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._serving: dict[Link, asyncio.Task[None]] = {}
        self.failovers = 0

    @property
    def links(self) -> list[Link]:
        return sorted(self._roster.loads, key=lambda link: link.role != "prefill")

    @property
    def can_serve(self) -> bool:
        return bool(self._roster.ready("decode"))

    # Workers

    async def connect(self, address: WorkerAddress) -> bool:
        """Returns when the worker has answered, or has been given up."""
        link = Link(address, self._context, self._keys)
        serving = self._serving[link] = self._spawn(self._serve(link))
        greeting = asyncio.create_task(link.greeted.wait())
        await asyncio.wait([serving, greeting], return_when=asyncio.FIRST_COMPLETED)
        greeting.cancel()
        if serving.done():
            return False
        self._roster.add(link)
        self._dispatch_parked()
        return True

    def drain(self, name: str) -> None:
        """Send a worker nothing new. What is left on it after the timeout moves to the others."""
        for link in self._roster.loads:
            if link.name == name and not link.draining:
                link.draining = True
                self._spawn(self._drain(link))

    async def disconnect(self) -> None:
        for task in self._tasks:
            task.cancel()
        for link in self._serving:
            link.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._context.destroy(linger=0)

    async def _serve(self, link: Link) -> None:
        try:
            reason = await link.serve(self._take, self._config.cluster.stall_timeout_s)
            log.error("%s is lost: %s", link.name, reason)
        except Exception:
            log.exception("%s is lost: its messages make no sense", link.name)
        self._remove(link, blame=True)

    async def _drain(self, link: Link) -> None:
        deadline = time.monotonic() + self._config.cluster.drain_timeout_s
        while link in self._roster.loads:
            load = self._roster.loads[link]
            if not (load.streams or load.backlog) or time.monotonic() > deadline:
                log.info("%s has drained", link.name)
                self._remove(link, blame=False)
            await asyncio.sleep(_POLL_S)

    def _remove(self, link: Link, *, blame: bool) -> None:
        stranded = [f for f in self._flights.values() if f.route and f.route.owner is link]
        blamed = set() if not blame else self._on_trial.intersection(stranded) or set(stranded)
        for flight in stranded:
            self._unroute(flight)
        if link in self._roster.loads:
            self._roster.remove(link)
        self._serving.pop(link).cancel()
        link.close()  # now, so that no late output of it is taken
        self._on_gone(link.name)
        for flight in stranded:
            if flight in blamed:
                flight.strikes, flight.losses = flight.strikes + 1, flight.losses + 1
            if flight.strikes >= _FAILED_AT or flight.losses >= _MAX_LOSSES:
                log.error("[%s] is given up: workers keep dying under it", flight.job.id)
                self._fail(flight, ApiError("Workers keep failing on this request.", status=500))
            else:
                log.info("[%s] moves on after %d tokens", flight.job.id, len(flight.answer))
                self.failovers += 1
                flight.moved = True
                self._park(flight)
        self._dispatch_parked()

    # Jobs

    def check_room(self) -> None:
        if len(self._queued) >= self._config.router.max_queue:
            raise ApiError("The queue is full. Try again shortly.", status=429)

    def submit(self, jobs: list[Job]) -> Ticket:
        self.check_room()
        choices = [choice for job in jobs for choice in job.choices()]
        ticket = Ticket([choice.id for choice in choices], self._abort)
        self._flights |= {choice.id: _Flight(choice, ticket) for choice in choices}
        for job in jobs:
            self._queued.add(job.id)
            if not self._dispatch(flight := self._flights[job.id]):
                self._park(flight)
        return ticket

    def fail_all(self, error: ApiError) -> None:
        for flight in self._flights.values():
            flight.ticket.fail(error)

    def _dispatch(self, flight: _Flight) -> bool:
        job, suspect = flight.job, flight.strikes in _SUSPECTS_AT_A_TIME
        if suspect and any(
            len(self._on_trial) >= _SUSPECTS_AT_A_TIME[f.strikes] for f in (flight, *self._on_trial)
        ):
            return False
        if flight.answer:
            job = replace(job, output_token_ids=flight.answer, siblings={})
        if not (route := self._roster.route(job, local=suspect)):
            return False
        if suspect:
            self._on_trial.add(flight)
        flight.route, flight.backlog = route, len(job.prompt_token_ids) + len(job.output_token_ids)
        self._roster.loads[route.owner].streams += 1
        self._roster.loads[route.computer].backlog += flight.backlog
        route.owner.send(Submit(job, route.prefill.name if route.prefill else None, flight.moved))
        return True

    def _take(self, output: JobOutput) -> None:
        if (flight := self._flights.get(output.id)) is None:
            return
        if flight.backlog:
            self._begin(flight)
        flight.answer += output.token_ids
        flight.ticket.deliver(output)
        if output.finish_reason:
            self._land(flight)

    def _begin(self, flight: _Flight) -> None:
        """Its first output from this worker: the prompt is computed, and has killed nobody."""
        assert flight.route
        for id in flight.job.siblings if not flight.answer else ():
            if sibling := self._flights.get(id):
                sibling.route = flight.route
                self._roster.loads[flight.route.owner].streams += 1
        self._queued.discard(flight.job.id)
        self._clear_backlog(flight)
        flight.strikes = 0

    def _abort(self, id: str) -> None:
        if flight := self._flights.get(id):
            if flight.route:
                # The worker may have forked the siblings, with the news still on its way.
                for choice in (id, *(() if flight.answer else flight.job.siblings)):
                    flight.route.owner.send(Abort(choice))
            self._land(flight)

    def _fail(self, flight: _Flight, error: ApiError) -> None:
        flight.ticket.fail(error)
        self._land(flight)

    def _land(self, flight: _Flight) -> None:
        self._unroute(flight)
        self._queued.discard(flight.job.id)
        self._parked.pop(flight, None)
        del self._flights[flight.job.id]

    def _unroute(self, flight: _Flight) -> None:
        if flight.route:
            self._clear_backlog(flight)
            self._roster.loads[flight.route.owner].streams -= 1
            flight.route = None

    def _clear_backlog(self, flight: _Flight) -> None:
        if flight.route and (load := self._roster.loads.get(flight.route.computer)):
            load.backlog -= flight.backlog
        flight.backlog = 0
        if flight in self._on_trial:
            self._on_trial.remove(flight)
            asyncio.get_running_loop().call_soon(self._dispatch_parked)

    # Jobs without a worker

    def _park(self, flight: _Flight) -> None:
        if not self._parked:
            self._spawn(self._expire_parked())
        self._parked[flight] = time.monotonic() + self._config.cluster.failover_timeout_s

    def _dispatch_parked(self) -> None:
        for flight in list(self._parked):
            if self._dispatch(flight):
                del self._parked[flight]

    async def _expire_parked(self) -> None:
        while self._parked:
            flight, deadline = next(iter(self._parked.items()))
            if time.monotonic() > deadline and not self.can_serve:  # else it awaits its trial
                self._fail(flight, ApiError("No decode worker came back in time.", status=503))
            else:
                await asyncio.sleep(_POLL_S)

    def _spawn(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
