"""Sends jobs to workers, and hands each job's outputs to whoever waits for them."""

import asyncio
import logging
from dataclasses import dataclass, field

import zmq
import zmq.asyncio

from splitflash.config.schema import RoleName
from splitflash.messages import Abort, Hello, Job, Message, Output, Status, Submit, decode, encode
from splitflash.router.errors import ApiError

log = logging.getLogger(__name__)

_GREETING_TIMEOUT_S = 30


@dataclass(frozen=True)
class WorkerAddress:
    name: str
    role: RoleName
    pid: int
    endpoint: str


@dataclass(eq=False)
class Link:
    address: WorkerAddress
    socket: zmq.asyncio.Socket
    status: Status = field(default_factory=Status)
    ready: bool = False

    def send(self, message: Message) -> None:
        self.socket.send(encode([message]))  # never waits: the socket has no high-water mark


class Ticket:
    """The outputs of one request's jobs, in order. Closing it aborts those that have not ended."""

    def __init__(self, dispatcher: "Dispatcher", ids: list[str]) -> None:
        self._dispatcher, self._ids = dispatcher, ids
        self._inbox: list[Output] = []  # bounded by the jobs' max_tokens, if the client never reads
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def deliver(self, output: Output) -> None:
        self._inbox.append(output)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def outputs(self) -> list[Output]:
        """All that have come, and at least one."""
        while not self._inbox:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        outputs, self._inbox = self._inbox, []
        return outputs

    def drop(self, id: str) -> None:
        self._dispatcher.abort(id)

    def close(self) -> None:
        for id in self._ids:
            self.drop(id)


class Dispatcher:
    """Belongs to one event loop."""

    def __init__(self, max_queue: int) -> None:
        self.links: list[Link] = []
        self._max_queue = max_queue
        self._context = zmq.asyncio.Context()
        self._open: dict[str, tuple[Ticket, Link]] = {}  # by job
        self._queued: set[str] = set()  # the jobs that have no token yet
        self._readers: list[asyncio.Task[None]] = []

    @property
    def can_serve(self) -> bool:
        return self._ready("decode") is not None

    async def connect(self, addresses: list[WorkerAddress]) -> None:
        """Returns when every worker has answered."""
        links = [Link(address, self._socket(address.endpoint)) for address in addresses]
        async with asyncio.timeout(_GREETING_TIMEOUT_S):
            for link in links:
                link.send(Hello())
                self._take(link, await link.socket.recv())
                link.ready = True
                self._readers.append(asyncio.create_task(self._read(link)))
        self.links = links

    def disconnect(self) -> None:
        for reader in self._readers:
            reader.cancel()
        self._context.destroy(linger=0)

    def check_room(self) -> None:
        if len(self._queued) >= self._max_queue:
            raise ApiError("The queue is full. Try again shortly.", status=429)

    def submit(self, jobs: list[Job]) -> Ticket:
        prefill, decode = self._ready("prefill"), self._ready("decode")
        if decode is None:
            raise ApiError("No decode worker is ready.", status=503)
        self.check_room()
        ticket = Ticket(self, [id for job in jobs for id in (job.id, *job.siblings)])
        for job in jobs:
            if prefill and job.max_tokens == 1:  # nothing is left to decode, so no page need travel
                link, source = prefill, None
            else:
                link, source = decode, prefill.address.name if prefill else None
            link.send(Submit(job, source))
            self._queued.add(job.id)
            self._open |= dict.fromkeys((job.id, *job.siblings), (ticket, link))
        return ticket

    def abort(self, id: str) -> None:
        self._queued.discard(id)
        if id in self._open and not (link := self._open.pop(id)[1]).socket.closed:
            link.send(Abort(id))

    def lose(self, name: str) -> None:
        for link in self.links:
            if link.address.name == name:
                link.ready, link.status = False, Status()
        for ticket, link in self._open.values():
            if not link.ready:
                ticket.fail(ApiError(f"The worker {name} has ended.", status=503))

    def _ready(self, role: RoleName) -> Link | None:
        return next((link for link in self.links if link.ready and link.address.role == role), None)

    def _socket(self, endpoint: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(zmq.DEALER)
        socket.identity, socket.sndhwm, socket.rcvhwm = b"router", 0, 0
        socket.connect(endpoint)
        return socket

    async def _read(self, link: Link) -> None:
        while True:
            self._take(link, await link.socket.recv())

    def _take(self, link: Link, frame: bytes) -> None:
        for message in decode(frame):
            if isinstance(message, Status):
                link.status = message
            elif isinstance(message, Output) and message.id in self._open:
                self._queued.discard(message.id)
                self._open[message.id][0].deliver(message)
                if message.finish_reason:
                    del self._open[message.id]
