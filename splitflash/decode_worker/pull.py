"""One attempt to read one prompt's pages from a prefill worker."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from splitflash.engine.request import Request
from splitflash.messages import JobOutput, LeaseId, PageRun, PeerMetadata
from splitflash.transfer.transport import PageRead, Read, TransferError, Transport


class Want(NamedTuple):
    """One group's pages, by index. Prefill may lack those from `first` to `needed`."""

    first: int
    needed: int
    pages: list[int]  # ours, for every index up to the prompt's end, and none beyond


@dataclass
class Pull:
    lease: LeaseId
    peer: PeerMetadata
    request: Request
    wants: dict[str, Want]
    deadline: float

    first_outputs: list[JobOutput] = field(default_factory=list)
    first_at: float = 0.0
    confirming: bool = False
    bytes_read: Counter[str] = field(default_factory=Counter)
    reading_s: float = 0.0
    reads: list[tuple[Read, list[PageRead]]] = field(default_factory=list)  # those not yet ended
    reading_since: float = 0.0
    _next_index: dict[str, int] = field(default_factory=dict)

    def read(self, transport: Transport, runs: list[PageRun], now: float) -> None:
        """Start to read offered pages into ours at the same positions."""
        copies = [self._match(run) for run in runs]
        if not self.reads:
            self.reading_since = now
        self.reads.append((transport.read(self.peer, copies), copies))
        for copy in copies:
            page_bytes = sum(own.regions[copy.group].page_bytes for own in transport.addresses)
            self.bytes_read[copy.group] += len(copy.ours) * page_bytes

    def poll(self, clock: Callable[[], float]) -> None:
        """Forget the reads that have ended. Raises `TransferError` for one that failed."""
        if not self.reads:
            return
        for _ in range(len(self.reads)):
            read, copies = self.reads.pop(0)
            if not read.done():
                self.reads.append((read, copies))
        if not self.reads:
            self.reading_s += clock() - self.reading_since

    def check_complete(self) -> None:
        for group, want in self.wants.items():
            if self._next_index.get(group, want.needed) < len(want.pages):
                raise TransferError(f"{group} pages are missing from the offers")

    def _match(self, run: PageRun) -> PageRead:
        want, end = self.wants.get(run.group), run.first_index + len(run.pages)
        if want is None or end > len(want.pages):
            raise TransferError(f"{run.group} pages were offered that the prompt does not have")
        expected = self._next_index.get(run.group)
        low, high = (want.first, want.needed) if expected is None else (expected, expected)
        if not low <= run.first_index <= high:
            raise TransferError(f"{run.group} pages were offered out of order")
        self._next_index[run.group] = end
        return PageRead(run.group, run.pages, want.pages[run.first_index : end])
