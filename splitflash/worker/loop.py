"""A worker's sockets, and the loop that sleeps until a message comes or a step ends."""

import logging
import math
import os

import msgspec
import zmq

from splitflash.messages import decode, encode
from splitflash.worker.base import Worker

log = logging.getLogger(__name__)


class Loop:
    """Whoever connects gives its name as its ZeroMQ identity, and is answered by that name."""

    def __init__(self, worker: Worker, host: str) -> None:
        self._worker, self._context, self._poller = worker, zmq.Context(), zmq.Poller()
        self._inbound = self._socket(zmq.ROUTER)
        self._inbound.router_handover = True  # a peer that restarts keeps its name
        self._inbound.bind(f"tcp://{host}:*")
        self.endpoint = self._inbound.getsockopt_string(zmq.LAST_ENDPOINT)
        self._peers: dict[str, zmq.Socket[bytes]] = {}
        self._wake = os.eventfd(0, os.EFD_NONBLOCK)
        self._poller.register(self._wake, zmq.POLLIN)
        worker.engine.on_step_done = lambda: os.eventfd_write(self._wake, 1)

    def connect(self, name: str, endpoint: str) -> None:
        socket = self._peers[name] = self._socket(zmq.DEALER)
        socket.identity = self._worker.name.encode()
        socket.connect(endpoint)

    def run(self) -> None:
        while True:
            ready = dict(self._poller.poll(math.ceil(self._worker.patience_s() * 1000)))
            if self._wake in ready:
                os.eventfd_read(self._wake)
            if self._inbound in ready:
                self._drain(self._inbound)
            for name, socket in self._peers.items():
                if socket in ready:
                    self._drain(socket, name)
            self._worker.turn()
            self._flush()

    def _socket(self, kind: int) -> "zmq.Socket[bytes]":
        socket = self._context.socket(kind)
        # At a high-water mark ZeroMQ would drop tokens. The router's queue is what bounds these.
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _drain(self, socket: "zmq.Socket[bytes]", peer: str | None = None) -> None:
        while socket.poll(0):
            frames = socket.recv_multipart()
            sender = peer or frames[0].decode(errors="replace")
            try:
                messages = decode(frames[-1])
            except msgspec.DecodeError as error:
                log.warning("%s dropped a frame from %r: %s", self._worker.name, sender, error)
                continue
            for message in messages:
                self._worker.receive(sender, message)

    def _flush(self) -> None:
        for name, messages in self._worker.outbox.items():
            if name in self._peers:
                self._peers[name].send(encode(messages))
            else:
                self._inbound.send_multipart([name.encode(), encode(messages)])
        self._worker.outbox.clear()
