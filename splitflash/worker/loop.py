"""A worker's sockets, and the loop that sleeps until a message comes or a step ends."""

import logging
import math
import os

import msgspec
import zmq

from splitflash.messages import AddPeer, Message, RemovePeer, decode, encode
from splitflash.wire import Gatekeeper, Keys, dial, listen
from splitflash.worker.base import Worker
from splitflash.worker.ranks import Crew

log = logging.getLogger(__name__)


class SocketLoop:
    """The router and decode workers connect to us. We connect to the prefill workers we meet."""

    def __init__(
        self,
        worker: Worker,
        host: str,
        ports: tuple[int, int] | None,
        keys: Keys,
        crew: Crew | None,
    ) -> None:
        self._worker, self._keys, self._context = worker, keys, zmq.Context()
        self._gatekeeper = Gatekeeper(self._context, keys)
        self._inbound = self._context.socket(zmq.ROUTER)
        self.endpoint = listen(self._inbound, host, ports, keys)
        self._peers: dict[str, zmq.Socket[bytes]] = {}
        self._wake = os.eventfd(0, os.EFD_NONBLOCK)
        worker.engine.on_step_done = lambda: os.eventfd_write(self._wake, 1)
        self._poller = zmq.Poller()
        self._crew, links = crew, [link.fileno() for link in crew.links] if crew else []
        for source in (self._gatekeeper.socket, self._inbound, self._wake, *links):
            self._poller.register(source, zmq.POLLIN)

    def run(self) -> None:
        """Ends only by an error. The sockets close then, which tells the router at once."""
        try:
            while True:
                self._wait()
                self._worker.poll()
                self._flush()
        finally:
            self._context.destroy(linger=0)

    def _wait(self) -> None:
        ready = dict(self._poller.poll(math.ceil(self._worker.max_sleep_s() * 1000)))
        if self._crew:
            self._crew.listen()
        if self._wake in ready:
            os.eventfd_read(self._wake)
        if self._gatekeeper.socket in ready:
            self._gatekeeper.answer()
        for name, socket in self._peers.items():
            if socket in ready:
                self._drain(socket, name)
        if self._inbound in ready:
            self._drain(self._inbound)

    def _drain(self, socket: zmq.Socket[bytes], peer: str | None = None) -> None:
        while socket.poll(0):
            frames = socket.recv_multipart()
            sender = peer or frames[0].decode(errors="replace")
            try:
                messages = decode(frames[-1])
            except msgspec.DecodeError as error:
                log.warning("%s dropped a frame from %r: %s", self._worker.name, sender, error)
                continue
            for message in messages:
                self._follow_peers(message)
                self._worker.receive(sender, message)

    def _follow_peers(self, message: Message) -> None:
        match message:
            case AddPeer(peer_metadata=peer_metadata, endpoint=endpoint):
                socket = self._context.socket(zmq.DEALER)
                self._peers[peer_metadata.name] = dial(
                    socket, self._worker.name, endpoint, self._keys
                )
                self._poller.register(socket, zmq.POLLIN)
            case RemovePeer(name=name) if name in self._peers:
                self._poller.unregister(self._peers[name])
                self._peers.pop(name).close()

    def _flush(self) -> None:
        for name, messages in self._worker.outbox.items():
            if name in self._peers:
                self._peers[name].send(encode(messages))
            else:  # dropped, if nobody of that name is connected
                self._inbound.send_multipart([name.encode(), encode(messages)])
        self._worker.outbox.clear()
