"""How the ranks of one worker find each other. Nothing listens on a port, or is left on disk."""

import os
import uuid
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener


@dataclass(frozen=True)
class Rendezvous:
    """Tells the other ranks where the first one awaits them."""

    store_path: str  # of the file for torch's `FileStore`
    socket_path: str
    auth_key: bytes = field(repr=False)

    def connect(self, rank: int) -> Connection:
        connection = Client(self.socket_path, authkey=self.auth_key)
        connection.send_bytes(str(rank).encode())
        return connection


class RendezvousHost:
    """Listens, in the first rank, for the others."""

    def __init__(self) -> None:
        # A file in memory and a socket in the abstract namespace both vanish with this process.
        self.address = Rendezvous(
            store_path=f"/proc/{os.getpid()}/fd/{os.memfd_create('splitflash-ranks')}",
            socket_path=f"\0splitflash-{uuid.uuid4().hex}",
            auth_key=os.urandom(32),
        )
        self._listener = Listener(
            self.address.socket_path, backlog=64, authkey=self.address.auth_key
        )

    def accept(self, num_followers: int) -> list[Connection]:
        """Wait for the other ranks, and return their connections in order of rank."""
        with self._listener:
            connections = [self._listener.accept() for _ in range(num_followers)]
        return sorted(connections, key=lambda connection: int(connection.recv_bytes()))
