"""Opens the ZeroMQ sockets between the router and the workers, and between workers.

Every connection is encrypted with CURVE, and only a holder of the deployment's key pair is let in.
"""

from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import zmq
from zmq.utils import z85

from splitflash.errors import SetupError

Socket = TypeVar("Socket", bound=zmq.Socket[Any])

# ZeroMQ's authentication protocol (ZAP, RFC 27) fixes this endpoint and these status codes.
_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_ZAP_ACCEPTED = b"200"
_ZAP_REFUSED = b"400"


@dataclass(frozen=True)
class Keys:
    """Holds a deployment's CURVE key pair. `serve` generates it, and Ray hands it to workers."""

    public: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        public, secret = zmq.curve_keypair()
        return cls(public=public, secret=secret)


def dial(socket: Socket, name: str, endpoint: str, keys: Keys) -> Socket:
    """Connect a DEALER socket to `endpoint`, and return it. The other end knows it as `name`."""
    _configure(socket, keys)
    socket.identity = name.encode()
    socket.curve_serverkey = keys.public
    socket.connect(endpoint)
    return socket


def listen(socket: zmq.Socket[bytes], host: str, ports: tuple[int, int] | None, keys: Keys) -> str:
    """Bind a ROUTER socket to the first free port, and return its endpoint.

    `ports` holds the first and the last port to try, or is None for any port. The socket's context
    must already have a `Gatekeeper`.
    """
    _configure(socket, keys)
    socket.curve_server = True
    socket.router_handover = True  # a peer that reconnects takes over its old name
    candidates = range(ports[0], ports[1] + 1) if ports else ["*"]
    for port in candidates:
        try:
            socket.bind(f"tcp://{host}:{port}")
            return socket.getsockopt_string(zmq.LAST_ENDPOINT)
        except zmq.ZMQError as error:
            last_error = error
    message = f"a worker cannot listen on {host}: {last_error.strerror}"
    if ports:
        message += ". Widen cluster.port_range."
    raise SetupError(message)


class Gatekeeper:
    """Authenticates the clients of a context's listening sockets, as a ZAP handler.

    CURVE alone admits any client that knows the server's public key, so this class also checks the
    client's own key. Its owner must call `answer` whenever `socket` is readable.
    """

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], keys: Keys) -> None:
        self._expected_credentials = [b"CURVE", z85.decode(keys.public)]
        self.socket = context.socket(zmq.REP)
        self.socket.bind(_ZAP_ENDPOINT)

    def answer(self) -> None:
        """Accept or refuse the one client that is waiting."""
        request = self.socket.recv_multipart()
        version, request_id, _domain, _address, _identity, *credentials = request
        status = _ZAP_ACCEPTED if credentials == self._expected_credentials else _ZAP_REFUSED
        # The reply's status text, user id and metadata stay empty.
        self.socket.send_multipart([version, request_id, status, b"", b"", b""])


def _configure(socket: zmq.Socket[Any], keys: Keys) -> None:
    # At a high-water mark ZeroMQ would drop tokens, so there is none. The router's own queue limit
    # bounds these queues.
    socket.sndhwm = 0
    socket.rcvhwm = 0
    socket.linger = 0
    socket.curve_publickey = keys.public
    socket.curve_secretkey = keys.secret
