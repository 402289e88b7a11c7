"""A worker of several ranks. The first has the scheduler and the sockets, and the others follow it.

They are on one host, and talk in msgpack over Unix sockets, so each sees another's death at once.
"""

import itertools
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection

import msgspec

from splitflash.engine.plan import Plan
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.messages import AgentMetadata, PeerMetadata, Tagged
from splitflash.transfer.transport import JointRead, PageRead, Read, TransferError, Transport

_READ_POLL_S, _IDLE_POLL_S = 0.001, 1.0


class _Run(Tagged, frozen=True):
    plan: Plan


class _Read(Tagged, frozen=True):
    number: int
    incarnation: str
    peer: PeerMetadata | None  # only the first time, since it is large
    copies: list[PageRead]


class _Publish(Tagged, frozen=True):
    number: int
    group: str
    pages: list[int]


class _Forget(Tagged, frozen=True):
    incarnation: str


class _Ended(Tagged, frozen=True):
    """From a follower, of a read or of publishing."""

    number: int
    error: str = ""


_Order = _Run | _Read | _Publish | _Forget
_orders: "msgspec.msgpack.Decoder[_Order]" = msgspec.msgpack.Decoder(_Order)


@dataclass
class _Task:
    """One that every follower was given."""

    crew: "Crew"
    left: int
    errors: list[str] = field(default_factory=list)

    def done(self) -> bool:
        self.crew.listen()
        if not self.left and self.errors:
            raise TransferError(self.errors[0])
        return not self.left


class Crew:
    """The first rank's side. It is also the whole worker's transport, if that has one."""

    def __init__(self, links: list[Connection], own: Transport | None, timeout_s: float) -> None:
        """`links` are in order of rank."""
        self.links, self._own, self._timeout_s = links, own, timeout_s
        self._tasks: dict[int, _Task] = {}
        self._numbers, self._known = itertools.count(), set[str]()
        greetings = [
            msgspec.msgpack.decode(link.recv_bytes(), type=tuple[list[AgentMetadata], bool])
            for link in links
        ]
        self.addresses = [*(own.addresses if own else []), *(a for g, _ in greetings for a in g)]
        self.stages = any(stages for _, stages in greetings) or bool(own and own.stages)

    def run(self, plan: Plan) -> None:
        self._tell(_Run(plan))

    def listen(self) -> None:
        """Never waits."""
        for rank, link in enumerate(self.links, start=1):
            while link.poll():
                try:
                    ended = msgspec.msgpack.decode(link.recv_bytes(), type=_Ended)
                except (EOFError, OSError):
                    raise RuntimeError(f"rank {rank} is gone") from None
                task = self._tasks[ended.number]
                task.left -= 1
                task.errors += [f"rank {rank}: {ended.error}"] * bool(ended.error)
                if not task.left:
                    del self._tasks[ended.number]

    def read(self, peer: PeerMetadata, copies: list[PageRead]) -> Read:
        assert self._own
        peer_metadata = None if peer.incarnation in self._known else peer
        self._known.add(peer.incarnation)
        theirs = partial(
            self._give, _Read(next(self._numbers), peer.incarnation, peer_metadata, copies)
        )
        return JointRead([theirs, partial(self._own.read, peer, copies)])

    def publish(self, group: str, pages: list[int]) -> None:
        assert self._own
        if not self.stages:
            return
        task = self._give(_Publish(next(self._numbers), group, pages))
        self._own.publish(group, pages)
        deadline = time.monotonic() + self._timeout_s
        while not task.done():
            if time.monotonic() > deadline:
                raise RuntimeError("a rank does not stage its pages")
            time.sleep(_READ_POLL_S)

    def forget(self, peer: PeerMetadata) -> None:
        assert self._own
        self._own.forget(peer)
        if peer.incarnation in self._known:
            self._known.remove(peer.incarnation)
            self._tell(_Forget(peer.incarnation))

    def _give(self, order: _Read | _Publish) -> _Task:
        task = self._tasks[order.number] = _Task(self, len(self.links))
        self._tell(order)
        return task

    def _tell(self, order: _Order) -> None:
        self.listen()  # a follower whose answers are not taken would stop taking orders
        frame = msgspec.msgpack.encode(order)
        for link in self.links:
            link.send_bytes(frame)


class Follower:
    """It samples too. Its logits are the first rank's to the bit, so its slots keep in step."""

    def __init__(self, link: Connection, runner: ModelRunner, transport: Transport | None) -> None:
        self._link, self._runner, self._transport = link, runner, transport
        self._stream = ThreadPoolExecutor(1, thread_name_prefix="steps")
        self._steps: deque[Future[object]] = deque()
        self._reads: dict[int, Read] = {}
        self._peers: dict[str, PeerMetadata] = {}
        self._say((transport.addresses, transport.stages) if transport else ([], False))

    def run(self) -> None:
        """Until the first rank is gone, or a step fails. The link closes then, which tells it."""
        with self._link:
            while True:
                if self._link.poll(_READ_POLL_S if self._reads else _IDLE_POLL_S):
                    try:
                        frame = self._link.recv_bytes()
                    except (EOFError, OSError):
                        return
                    self._obey(_orders.decode(frame))
                while self._steps and self._steps[0].done():
                    self._steps.popleft().result()
                self._tend_reads()

    def _obey(self, order: _Order) -> None:
        if isinstance(order, _Run):
            self._steps.append(self._stream.submit(self._runner.run, order.plan))
            return
        assert self._transport
        match order:
            case _Read(number=number, incarnation=incarnation, peer=peer, copies=copies):
                peer = self._peers[incarnation] = peer or self._peers[incarnation]
                try:
                    self._reads[number] = self._transport.read(peer, copies)
                except TransferError as error:
                    self._say(_Ended(number, str(error)))
            case _Publish(number=number, group=group, pages=pages):
                self._transport.publish(group, pages)
                self._say(_Ended(number))
            case _Forget(incarnation=incarnation):
                self._transport.forget(self._peers.pop(incarnation))

    def _tend_reads(self) -> None:
        for number, read in list(self._reads.items()):
            try:
                ended = _Ended(number) if read.done() else None
            except TransferError as error:
                ended = _Ended(number, str(error))
            if ended:
                del self._reads[number]
                self._say(ended)

    def _say(self, message: object) -> None:
        self._link.send_bytes(msgspec.msgpack.encode(message))
