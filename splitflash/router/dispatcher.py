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
    """One job's outputs, in order. Closing it before the end aborts the job."""

    def __init__(self, dispatcher: "Dispatcher", job: Job, link: Link) -> None:
        self.job, self.link, self._dispatcher = job, link, dispatcher
        self.inbox: asyncio.Queue[Output | ApiError] = asyncio.Queue()  # at most max_tokens long

    def close(self) -> None:
        self._dispatcher.close(self)

    async def next(self) -> Output:
        if isinstance(item := await self.inbox.get(), ApiError):
            raise item
        return item


class Dispatcher:
    """Belongs to one event loop."""

    def __init__(self, max_queue: int) -> None:
        self.links: list[Link] = []
        self._max_queue = max_queue
        self._context = zmq.asyncio.Context()
        self._tickets: dict[str, Ticket] = {}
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

    def submit(self, job: Job) -> Ticket:
        prefill, link = self._ready("prefill"), self._ready("decode")
        if link is None:
            raise ApiError("No decode worker is ready.", status=503)
        if link.status.waiting > self._max_queue:
            raise ApiError("The queue is full.", status=429)
        if prefill and job.max_tokens == 1:  # nothing is left to decode, so no page need travel
            link = prefill
            prefill = None
        link.send(Submit(job, prefill.address.name if prefill else None))
        ticket = self._tickets[job.id] = Ticket(self, job, link)
        return ticket

    def close(self, ticket: Ticket) -> None:
        if self._tickets.pop(ticket.job.id, None) and not ticket.link.socket.closed:
            ticket.link.send(Abort(ticket.job.id))

    def lose(self, name: str) -> None:
        for link in self.links:
            if link.address.name == name:
                link.ready, link.status = False, Status()
        for ticket in list(self._tickets.values()):
            if not ticket.link.ready:
                del self._tickets[ticket.job.id]
                ticket.inbox.put_nowait(ApiError(f"The worker {name} has ended.", status=503))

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
            elif isinstance(message, Output) and (ticket := self._tickets.get(message.id)):
                ticket.inbox.put_nowait(message)
                if message.finish_reason:
                    del self._tickets[message.id]
