"""This module connects the router to one worker, and notices when that worker dies or stalls."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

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
from splitflash.router.dispatch.profile import WorkerProfile
from splitflash.wire import Keys, dial

_STALL_CHECK_INTERVAL_S = 0.25
_STATUS_INTERVAL_S = 1  # A healthy worker may be silent for this long between two reports.


@dataclass(frozen=True)
class WorkerAddress:
    """Says who a started worker is, and how the router and its peers can reach it."""

    name: str
    role: RoleName
    pid: int
    endpoint: str
    peer_metadata: PeerMetadata | None = None  # Without this, it takes no part in hand-offs.
    rank_pids: tuple[int, ...] = ()
    profile: WorkerProfile = field(default_factory=WorkerProfile)


class WorkerConnection:
    """Owns the ZeroMQ socket to one worker, and keeps the status that the worker last reported."""

    def __init__(self, address: WorkerAddress, context: zmq.asyncio.Context, keys: Keys) -> None:
        self.address = address
        self.name = address.name
        self.role = address.role
        self.status = WorkerStatus()
        self.has_answered = asyncio.Event()
        self.draining = False
        self._silent_s = 0.0
        self._socket = context.socket(zmq.DEALER)
        self._disconnect_monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        dial(self._socket, "router", address.endpoint, keys)
        self.send(Hello())

    @property
    def ready(self) -> bool:
        """This is true while the worker may be given new jobs."""
        return self.has_answered.is_set() and not self.draining

    def send(self, *messages: Message) -> None:
        """Send messages in one frame. This never waits, since the socket has no high-water mark."""
        if not self._socket.closed:
            self._socket.send(encode(list(messages)))

    async def run_until_lost(
        self, on_output: Callable[[JobOutput], None], stall_timeout_s: float
    ) -> str:
        """Pass on the worker's outputs until it is lost, and return the reason."""
        tasks = [
            asyncio.create_task(self._receive(on_output)),
            asyncio.create_task(self._wait_for_disconnect()),
            asyncio.create_task(self._wait_for_stall(stall_timeout_s)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        """Close the socket. No output is passed on after this, even one that has arrived."""
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._disconnect_monitor.close(linger=0)
            self._socket.close()

    async def _receive(self, on_output: Callable[[JobOutput], None]) -> str:
        while not self._socket.closed:
            frame = await self._socket.recv()
            if self._socket.closed:
                break
            for message in decode(frame):
                if isinstance(message, JobOutput):
                    on_output(message)
                elif isinstance(message, WorkerStatus):
                    self.status = message
                    self._silent_s = 0.0
                    self.has_answered.set()
            # `recv` does not yield when a frame is ready, so a busy worker would starve the loop.
            await asyncio.sleep(0)
        return "it was closed"

    async def _wait_for_disconnect(self) -> str:
        # ZeroMQ would reconnect silently, but messages may have been lost by then.
        await self._disconnect_monitor.recv_multipart()
        return "its connection closed"

    async def _wait_for_stall(self, timeout_s: float) -> str:
        # Silence is counted in checks, not by the clock. If the router itself is paused, it would
        # otherwise wake up and find every worker stalled.
        while self._silent_s < timeout_s + _STATUS_INTERVAL_S:
            if self.status.step_s >= timeout_s:
                return f"a step has taken {self.status.step_s} s"
            await asyncio.sleep(_STALL_CHECK_INTERVAL_S)
            self._silent_s += _STALL_CHECK_INTERVAL_S
        return f"it has been silent for {timeout_s:g} s"
