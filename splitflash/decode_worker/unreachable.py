"""Tracks the prefill workers that have stopped answering, and notices when they are back."""

import contextlib

from splitflash.engine.cache.pool import SCRATCH_PAGE
from splitflash.messages import PeerMetadata
from splitflash.transfer.transport import PageRead, Read, TransferError, Transport

_PING_EVERY_S = 1.0


def start_test_read(transport: Transport, peer: PeerMetadata, groups: list[str]) -> Read:
    """Read the peer's scratch pages into ours, which can do no harm whenever it ends."""
    page_reads = [PageRead(group, [SCRATCH_PAGE], [SCRATCH_PAGE]) for group in groups]
    return transport.read(peer, page_reads)


class UnreachablePeers:
    """A peer in here is asked for nothing, until both a ping and a test read get through."""

    def __init__(self) -> None:
        # A peer has a test read under way once it has answered a ping.
        self._test_reads: dict[str, Read | None] = {}
        self._next_ping_at = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._test_reads

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._test_reads)

    @property
    def has_test_reads(self) -> bool:
        return any(self._test_reads.values())

    def add(self, name: str) -> None:
        self._test_reads.setdefault(name, None)

    def discard(self, name: str) -> None:
        self._test_reads.pop(name, None)

    def note_answer(self, transport: Transport, peer: PeerMetadata, groups: list[str]) -> None:
        """A message has come from the peer, so try whether reads get through too."""
        if self._test_reads[peer.name] is None:
            with contextlib.suppress(TransferError):
                self._test_reads[peer.name] = start_test_read(transport, peer, groups)

    def poll(self, now: float) -> list[str]:
        """Clear the peers whose test read has come, and return those that are due for a ping."""
        for name, read in list(self._test_reads.items()):
            try:
                if read and read.done():
                    del self._test_reads[name]
            except TransferError:
                self._test_reads[name] = None
        if not self._test_reads or now < self._next_ping_at:
            return []
        self._next_ping_at = now + _PING_EVERY_S
        return [name for name, read in self._test_reads.items() if read is None]
