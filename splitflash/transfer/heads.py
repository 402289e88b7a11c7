"""Which of a peer's ranks hold the heads that we want."""

from collections.abc import Iterator, Sequence

from splitflash.messages import MemoryRegion
from splitflash.transfer.transport import TransferError


def sources(
    ours: MemoryRegion, theirs: Sequence[MemoryRegion], rank: int
) -> Iterator[tuple[int, range]]:
    """Each of our heads once, with a rank that has it. Our own `rank` picks among copies."""
    head = ours.held.start
    while head < ours.held.stop:
        holders = [index for index, region in enumerate(theirs) if head in region.held]
        if not holders:
            raise TransferError(f"no rank of the peer holds KV head {head}")
        source = holders[rank % len(holders)]
        yield source, range(head, head := min(ours.held.stop, theirs[source].held.stop))
