"""Keeps the pages under an abandoned read from reuse, until that read has ended."""

from splitflash.engine.cache.manager import PageManager, Pin
from splitflash.engine.spec import Limits
from splitflash.transfer.transport import PageRead, Read, TransferError


class Quarantine:
    def __init__(self, pages: PageManager, limits: Limits) -> None:
        self._pages, self._limits = pages, limits
        self.reads: list[tuple[Read, Pin]] = []

    def __len__(self) -> int:
        return len(self.reads)

    def add(self, read: Read, copies: list[PageRead]) -> None:
        """Call it while the request still holds the pages."""
        pin: Pin = {}
        for copy in copies:
            pin.setdefault(self._limits.table_of(copy.group), []).extend(copy.ours)
        self.reads.append((read, self._pages.pin(pin)))

    def release_ended(self) -> None:
        reads, self.reads = self.reads, []
        for read, pin in reads:
            if _has_ended(read):
                self._pages.unpin(pin)
            else:
                self.reads.append((read, pin))


def _has_ended(read: Read) -> bool:
    try:
        return read.done()
    except TransferError:
        return True
