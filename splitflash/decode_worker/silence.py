"""Prefill workers that are asked for nothing, until messages and reads both get through again."""

import contextlib

from splitflash.engine.cache.pool import SCRATCH
from splitflash.messages import PeerMetadata
from splitflash.transfer.transport import PageRead, Read, TransferError, Transport

_PING_EVERY_S = 1.0


def read_scratch(transport: Transport, peer: PeerMetadata, groups: list[str]) -> Read:
    """A read that can do no harm, whenever it ends."""
    return transport.read(peer, [PageRead(group, [SCRATCH], [SCRATCH]) for group in groups])


class SilentPeers(dict[str, Read | None]):
    """By name, with the test read under way if the peer has answered a ping."""

    _ping_at = 0.0

    def answered(self, transport: Transport, peer: PeerMetadata, groups: list[str]) -> None:
        if self[peer.name] is None:
            with contextlib.suppress(TransferError):
                self[peer.name] = read_scratch(transport, peer, groups)

    def tend(self, now: float) -> list[str]:
        """Clears those whose read has come. Returns those to ping now."""
        for name, read in list(self.items()):
            try:
                if read and read.done():
                    del self[name]
            except TransferError:
                self[name] = None
        if not self or now < self._ping_at:
            return []
        self._ping_at = now + _PING_EVERY_S
        return [name for name, read in self.items() if read is None]
