"""A worker's sockets, and the loop that sleeps until a message comes or a step ends."""

import logging
import math
import os

import msgspec
import zmq

from splitflash.messages import AddPeer, Message, RemovePeer, decode, encode
from splitflash.wire import Gatekeeper, Keys, dial, listen
from splitflash.worker.base import Worker
from splitflash.worker.ranks import LeaderRank

log = logging.getLogger(__name__)


class SocketLoop:
    """Carries a worker's messages, like the busy loop of vLLM's `EngineCoreProc`.

    The router connects to every worker, and a decode worker connects to every prefill worker.
    """

    def __init__(
        self,
        worker: Worker,
        host: str,
        ports: tuple[int, int] | None,
        keys: Keys,
        leader: LeaderRank | None,
    ) -> None:
        self._worker = worker
        self._keys = keys
        self._leader = leader
        self._context = zmq.Context()
        self._gatekeeper = Gatekeeper(self._context, keys)
        self._inbound = self._context.socket(zmq.ROUTER)
        self.endpoint = listen(self._inbound, host, ports, keys)
        self._outbound: dict[str, zmq.Socket[bytes]] = {}  # by the peer's name
        self._work_done = os.eventfd(0, os.EFD_NONBLOCK)
        worker.engine.on_work_done = lambda: os.eventfd_write(self._work_done, 1)

        self._poller = zmq.Poller()
        for source in (self._gatekeeper.socket, self._inbound, self._work_done):
            self._poller.register(source, zmq.POLLIN)
        if leader:
            for connection in leader.connections:
                self._poller.register(connection.fileno(), zmq.POLLIN)

    def run(self) -> None:
        """Run until an error. The sockets close then, which tells the router at once."""
        try:
            while True:
                self._wait_and_receive()
                self._worker.poll()
                self._send_outbox()
        finally:
            self._context.destroy(linger=0)

    def _wait_and_receive(self) -> None:
        timeout_ms = math.ceil(self._worker.max_sleep_s() * 1000)
        ready = dict(self._poller.poll(timeout_ms))
        if self._leader:
            self._leader.poll()
        if self._work_done in ready:
            os.eventfd_read(self._work_done)
        if self._gatekeeper.socket in ready:
            self._gatekeeper.answer()
        for name, socket in self._outbound.items():
            if socket in ready:
                self._receive_all(socket, name)
        if self._inbound in ready:
            self._receive_all(self._inbound)

    def _receive_all(self, socket: zmq.Socket[bytes], peer_name: str | None = None) -> None:
        while socket.poll(0):
            frames = socket.recv_multipart()
            # On the inbound socket, ZeroMQ puts the sender's name in the first frame.
            sender = peer_name or frames[0].decode(errors="replace")
            try:
                messages = decode(frames[-1])
            except msgspec.DecodeError as error:
                log.warning("%s dropped a frame from %r: %s", self._worker.name, sender, error)
                continue
            for message in messages:
                self._update_connections(message)
                self._worker.receive(sender, message)

    def _update_connections(self, message: Message) -> None:
        match message:
            case AddPeer(peer_metadata=peer, endpoint=endpoint):
                socket = self._context.socket(zmq.DEALER)
                self._outbound[peer.name] = dial(socket, self._worker.name, endpoint, self._keys)
                self._poller.register(socket, zmq.POLLIN)
            case RemovePeer(name=name) if name in self._outbound:
                self._poller.unregister(self._outbound[name])
                self._outbound.pop(name).close()

    def _send_outbox(self) -> None:
        for name, messages in self._worker.outbox.items():
            if name in self._outbound:
                self._outbound[name].send(encode(messages))
            else:
                # ZeroMQ drops the frame if nobody of that name is connected.
                self._inbound.send_multipart([name.encode(), encode(messages)])
        self._worker.outbox.clear()
