"""The router's connection to one worker, which notices when that worker dies or stalls."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import zmq
import zmq.asyncio

from splitflash.config.schema import RoleName
from splitflash.messages import (
    Hello,
    JobOutput,
    Message,
    PeerMetadata,
    WorkerStatus,
    decode,
    encode,
)
from splitflash.wire import Keys, dial

_TICK_S = 0.25


@dataclass(frozen=True)
class WorkerAddress:
    name: str
    role: RoleName
    pid: int
    endpoint: str
    peer_metadata: PeerMetadata | None = None  # without one, it takes no part in hand-offs
    rank_pids: tuple[int, ...] = ()


class Link:
    def __init__(self, address: WorkerAddress, context: zmq.asyncio.Context, keys: Keys) -> None:
        self.address, self.name, self.role = address, address.name, address.role
        self.status = WorkerStatus()
        self.greeted = asyncio.Event()
        self.draining = False
        self._silent_s = 0.0
        self._socket = context.socket(zmq.DEALER)
        self._disconnections = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        dial(self._socket, "router", address.endpoint, keys)
        self.send(Hello())

    @property
    def ready(self) -> bool:
        return self.greeted.is_set() and not self.draining

    def send(self, message: Message) -> None:
        if not self._socket.closed:
            self._socket.send(encode([message]))  # never waits: there is no high-water mark

    async def serve(self, take: Callable[[JobOutput], None], stall_timeout_s: float) -> str:
        """Passes on outputs until the worker is lost, and returns how."""
        watchers = (self._read(take), self._disconnection(), self._stall(stall_timeout_s))
        tasks = [asyncio.create_task(watcher) for watcher in watchers]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._disconnections.close(linger=0)
            self._socket.close()

    async def _read(self, take: Callable[[JobOutput], None]) -> str:
        while not self._socket.closed:
            frame = await self._socket.recv()
            for message in decode(frame) if not self._socket.closed else ():
                if isinstance(message, JobOutput):
                    take(message)
                elif isinstance(message, WorkerStatus):
                    self.status, self._silent_s = message, 0.0
                    self.greeted.set()
            await asyncio.sleep(0)  # a `recv` that has a frame ready does not yield
        return "it was closed"

    async def _disconnection(self) -> str:
        """ZeroMQ would reconnect in silence, but messages may be lost by then."""
        await self._disconnections.recv_multipart()
        return "its connection closed"

    async def _stall(self, timeout_s: float) -> str:
        """Silence is counted in our own ticks, so that a pause of ours condemns nobody."""
        while self._silent_s < timeout_s + 1:
            if self.status.step_s >= timeout_s:
                return f"a step has taken {self.status.step_s} s"
            await asyncio.sleep(_TICK_S)
            self._silent_s += _TICK_S
        return f"it has been silent for {timeout_s:g} s"
