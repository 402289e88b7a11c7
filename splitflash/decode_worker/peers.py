"""Keeps the prefill workers that a decode worker knows, and finds out which of them it can read.

A probe is a test read of the scratch pages, which can do no harm whenever it ends. Nothing here
waits for one, so the worker's streams go on meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass

from splitflash.decode_worker.quarantine import has_ended
from splitflash.engine.cache.pool import SCRATCH_PAGE
from splitflash.messages import Message, PeerMetadata, Ping, Probe, ProbeResult, TransferRate
from splitflash.transfer.timed_read import TimedRead
from splitflash.transfer.transport import PageRead, Read, TransferError, Transport
from splitflash.transfer.ucx import ucx_advice

_PING_EVERY_S = 1.0
# The router has this many of a probe's timeouts to introduce the peer that was probed.
_TIMEOUTS_UNTIL_FORGOTTEN = 4


@dataclass
class _OpenProbe:
    timeout_s: float
    started_at: float
    requester: str | None  # who is told the result
    is_timed: bool = False
    read: Read | None = None  # the next poll starts it


@dataclass
class Peer:
    """Holds what is known of one prefill worker."""

    metadata: PeerMetadata
    groups: list[str]  # the cache groups that travel from it
    # An unreachable peer is asked for nothing, until both a ping and a probe get through.
    is_unreachable: bool = False
    probe: _OpenProbe | None = None
    num_overdue_probes: int = 0  # in a row
    # Only a peer that the router has not introduced has this. It may never become ready.
    forget_at: float | None = None


class Peers:
    """Maps the name of each prefill worker to its `Peer`."""

    def __init__(
        self, transport: Transport | None, clock: Callable[[], float], timeout_s: float
    ) -> None:
        self._transport = transport
        self._clock = clock
        self._timeout_s = timeout_s
        self._peers: dict[str, Peer] = {}
        # A read cannot be called off, and the transport frees it only once it is seen to end.
        self._abandoned_reads: list[Read] = []
        self._next_ping_at = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._peers

    def __getitem__(self, name: str) -> Peer:
        return self._peers[name]

    @property
    def unreachable_names(self) -> frozenset[str]:
        return frozenset(name for name, peer in self._peers.items() if peer.is_unreachable)

    @property
    def has_open_probes(self) -> bool:
        return any(peer.probe for peer in self._peers.values())

    @property
    def is_timing(self) -> bool:
        return any(peer.probe and peer.probe.is_timed for peer in self._peers.values())

    def add(self, metadata: PeerMetadata, groups: list[str]) -> None:
        """Keep a peer until it is removed. What an earlier probe has found still holds."""
        self._peers.setdefault(metadata.name, Peer(metadata, groups)).forget_at = None

    def remove(self, name: str) -> None:
        if peer := self._peers.pop(name, None):
            assert self._transport
            self._abandon_probe(peer)
            self._transport.remove_peer(peer.metadata)

    def request_probe(self, requester: str, request: Probe, groups: list[str]) -> None:
        """Probe a peer, which may be unknown so far. A later `poll` has the result."""
        metadata = request.peer_metadata
        forget_at = self._clock() + _TIMEOUTS_UNTIL_FORGOTTEN * request.timeout_s
        peer = self._peers.setdefault(metadata.name, Peer(metadata, groups, forget_at=forget_at))
        if peer.forget_at is not None:
            peer.forget_at = max(peer.forget_at, forget_at)
        self._abandon_probe(peer)
        peer.probe = _OpenProbe(request.timeout_s, self._clock(), requester, request.is_timed)

    def note_answer(self, name: str) -> None:
        """A message has come from this sender. If it is unreachable, try whether reads work too."""
        peer = self._peers.get(name)
        if peer and peer.is_unreachable and not peer.probe:
            # The wait doubles, so that only a few reads pile up on a link that never carries one.
            timeout_s = self._timeout_s * 2**peer.num_overdue_probes
            peer.probe = _OpenProbe(timeout_s, self._clock(), requester=None)

    def poll(self) -> list[tuple[str, Message]]:
        """Move the probes on, and return the results and pings to send, with their addressees."""
        now = self._clock()
        self._abandoned_reads = [read for read in self._abandoned_reads if not has_ended(read)]
        messages: list[tuple[str, Message]] = []
        for name, peer in list(self._peers.items()):
            if peer.forget_at is not None and now >= peer.forget_at:
                self.remove(name)
            elif probe := peer.probe:
                result = self._poll_probe(peer, probe)
                if result and probe.requester:
                    messages.append((probe.requester, result))
        if self.unreachable_names and now >= self._next_ping_at:
            self._next_ping_at = now + _PING_EVERY_S
            names = [name for name in self.unreachable_names if not self._peers[name].probe]
            messages += [(name, Ping()) for name in names]
        return messages

    def _poll_probe(self, peer: Peer, probe: _OpenProbe) -> ProbeResult | None:
        """Return the result if the probe has ended, or has run out of time."""
        try:
            if probe.read is None:
                probe.read = self._start_read(peer, probe)
            if probe.read.done():
                rate = probe.read.rate if isinstance(probe.read, TimedRead) else None
                return self._end_probe(peer, error=None, rate=rate)
        except TransferError as error:
            return self._end_probe(peer, str(error))
        if self._clock() - probe.started_at < probe.timeout_s:
            return None
        self._abandon_probe(peer)
        if isinstance(probe.read, TimedRead):
            # A small read has passed just before, so the link is slow, and stays in use.
            return ProbeResult(peer.metadata.name, probe.read.describe_delay(probe.timeout_s))
        peer.num_overdue_probes += 1
        return self._end_probe(peer, f"a test read got no answer in {probe.timeout_s:g} s")

    def _start_read(self, peer: Peer, probe: _OpenProbe) -> Read:
        assert self._transport
        if probe.is_timed:
            return TimedRead(self._transport, peer.metadata, peer.groups, SCRATCH_PAGE, self._clock)
        pages = [PageRead(group, [SCRATCH_PAGE], [SCRATCH_PAGE]) for group in peer.groups]
        return self._transport.read(peer.metadata, pages)

    def _end_probe(
        self, peer: Peer, error: str | None, rate: TransferRate | None = None
    ) -> ProbeResult:
        peer.probe = None
        peer.is_unreachable = error is not None
        if error is not None:
            return ProbeResult(peer.metadata.name, f"{error}. {ucx_advice()}")
        peer.num_overdue_probes = 0
        return ProbeResult(peer.metadata.name, rate=rate)

    def _abandon_probe(self, peer: Peer) -> None:
        if peer.probe and peer.probe.read:
            self._abandoned_reads.append(peer.probe.read)
        peer.probe = None
