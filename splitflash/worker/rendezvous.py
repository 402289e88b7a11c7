"""How the ranks of one worker find each other. Nothing listens on a port, or is left on disk."""

import os
import uuid
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener


@dataclass(frozen=True)
class Meeting:
    store: str  # a file, for torch's rendezvous
    socket: str
    key: bytes = field(repr=False)

    def attend(self, rank: int) -> Connection:
        link = Client(self.socket, authkey=self.key)
        link.send_bytes(str(rank).encode())
        return link


class Venue:
    """The first rank's."""

    def __init__(self) -> None:
        store = f"/proc/{os.getpid()}/fd/{os.memfd_create('splitflash-ranks')}"
        self.meeting = Meeting(store, f"\0splitflash-{uuid.uuid4().hex}", os.urandom(32))
        self._listener = Listener(self.meeting.socket, backlog=64, authkey=self.meeting.key)

    def admit(self, followers: int) -> list[Connection]:
        """In order of rank."""
        with self._listener:
            links = [self._listener.accept() for _ in range(followers)]
        return sorted(links, key=lambda link: int(link.recv_bytes()))
