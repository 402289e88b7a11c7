"""Our ZeroMQ sockets. All use CURVE, and only a holder of the deployment's key gets through."""

from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import zmq
from zmq.utils import z85

from splitflash.errors import SetupError

Socket = TypeVar("Socket", bound=zmq.Socket[Any])


@dataclass(frozen=True)
class Keys:
    """One pair for a deployment's life. The launcher makes it, and Ray hands it to the workers."""

    public: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(*zmq.curve_keypair())


def dial(socket: Socket, name: str, endpoint: str, keys: Keys) -> Socket:
    """Connect a DEALER. The other end answers it by `name`."""
    _configure(socket, keys)
    socket.identity, socket.curve_serverkey = name.encode(), keys.public
    socket.connect(endpoint)
    return socket


def listen(socket: zmq.Socket[bytes], host: str, ports: tuple[int, int] | None, keys: Keys) -> str:
    """Bind a ROUTER, and return its endpoint. Its context needs a `Gatekeeper` first."""
    _configure(socket, keys)
    socket.curve_server = socket.router_handover = True
    for port in range(ports[0], ports[1] + 1) if ports else ["*"]:
        try:
            socket.bind(f"tcp://{host}:{port}")
            return socket.getsockopt_string(zmq.LAST_ENDPOINT)
        except zmq.ZMQError as error:
            failure = error
    advice = ". Widen cluster.port_range." if ports else ""
    raise SetupError(f"a worker cannot listen on {host}: {failure.strerror}{advice}")


class Gatekeeper:
    """CURVE alone admits any client that knows the server's public key. This checks the client's.

    Call `answer` whenever `socket` is readable. The protocol is ZeroMQ's ZAP (RFC 27).
    """

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], keys: Keys) -> None:
        self._credentials = [b"CURVE", z85.decode(keys.public)]
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        version, request_id, _domain, _address, _identity, *credentials = (
            self.socket.recv_multipart()
        )
        status = b"200" if credentials == self._credentials else b"400"
        self.socket.send_multipart([version, request_id, status, b"", b"", b""])


def _configure(socket: zmq.Socket[Any], keys: Keys) -> None:
    # At a high-water mark ZeroMQ would drop tokens. The router's queue is what bounds these.
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
