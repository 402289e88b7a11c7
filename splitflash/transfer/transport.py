"""The seam between the hand-off and whatever moves its bytes, like vLLM's KV connector."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from splitflash.messages import AgentMetadata, PeerMetadata


class TransferError(Exception):
    """A read has ended, and failed."""


class RankCaches(NamedTuple):
    """Holds one rank's tensors of the cache groups that travel."""

    tensors: Mapping[str, Tensor]
    first_heads: Mapping[str, int] = {}  # the first of each group's heads that this rank holds
    rank: int = 0


class PageRead(NamedTuple):
    """Each remote page of this group is read into the local page at the same place in the list."""

    group: str
    remote_page_ids: list[int]
    local_page_ids: list[int]


class Read(Protocol):
    def done(self) -> bool:
        """Until this returns True or raises `TransferError`, our pages may still be written."""


class Transport(Protocol):
    agents: list[AgentMetadata]  # one for each rank that it reads for
    needs_staging: bool  # otherwise `stage_pages` does nothing

    def stage_pages(self, group: str, page_ids: list[int]) -> None:
        """Make finished pages readable, before a peer is told of them."""

    def read(self, peer: PeerMetadata, page_reads: list[PageRead]) -> Read:
        """Start one read of the heads that we hold, or raise `TransferError` if it cannot start."""

    def remove_peer(self, peer: PeerMetadata) -> None:
        """Drop what is held for a peer from which nothing more will be read."""


class JointRead:
    """Joins several reads into one. A failure counts only once all of them have ended."""

    def __init__(self, starters: Iterable[Callable[[], Read]]) -> None:
        self._reads: list[Read] = []
        self._error: TransferError | None = None
        try:
            for start in starters:
                self._reads.append(start())
        except TransferError as error:
            if not self._reads:
                raise
            self._error = error

    def done(self) -> bool:
        self._reads = [read for read in self._reads if not self._has_ended(read)]
        if self._reads:
            return False
        if self._error:
            raise self._error
        return True

    def _has_ended(self, read: Read) -> bool:
        try:
            return read.done()
        except TransferError as error:
            self._error = error
            return True
