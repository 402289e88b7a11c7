"""The seam between the hand-off and whatever moves its bytes."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from splitflash.messages import AgentMetadata, PeerMetadata


class TransferError(Exception):
    """A read has ended, and failed."""


class RankCaches(NamedTuple):
    """One rank's, of the groups that may travel."""

    caches: Mapping[str, Tensor]
    first_heads: Mapping[str, int] = {}
    rank: int = 0


class PageRead(NamedTuple):
    """Pages of one group: each of the peer's goes to ours at the same place in the list."""

    group: str
    theirs: list[int]
    ours: list[int]


class Read(Protocol):
    def done(self) -> bool:
        """Until this returns True or raises `TransferError`, our pages may still be written."""


class JointRead:
    """Several reads as one. A failure counts only once all of them have ended."""

    def __init__(self, starts: Iterable[Callable[[], Read]]) -> None:
        self._reads: list[Read] = []
        self._error: TransferError | None = None
        try:
            for start in starts:
                self._reads.append(start())
        except TransferError as error:
            if not self._reads:
                raise
            self._error = error

    def done(self) -> bool:
        self._reads = [read for read in self._reads if not self._has_ended(read)]
        if self._error and not self._reads:
            raise self._error
        return not self._reads

    def _has_ended(self, read: Read) -> bool:
        try:
            return read.done()
        except TransferError as error:
            self._error = error
            return True


class Transport(Protocol):
    addresses: list[AgentMetadata]  # of each rank that it reads for
    stages: bool  # whether `publish` does anything

    def publish(self, group: str, pages: list[int]) -> None:
        """Our steps have finished these pages, and a peer is about to be told of them."""

    def read(self, peer: PeerMetadata, copies: list[PageRead]) -> Read:
        """Start one read, of the heads that we hold. Raises `TransferError` if it cannot start."""

    def forget(self, peer: PeerMetadata) -> None:
        """Nothing more will be read from this peer."""
