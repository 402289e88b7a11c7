"""Finds which of a peer's ranks hold the KV heads that we want. Its sharding may differ."""

from collections.abc import Iterator, Sequence

from splitflash.messages import MemoryRegion
from splitflash.transfer.transport import TransferError


def find_source_ranks(
    local: MemoryRegion, remote: Sequence[MemoryRegion], local_rank: int
) -> Iterator[tuple[int, range]]:
    """Yield each run of our heads once, with a remote rank that holds it.

    Where several remote ranks hold copies of a head, our own rank picks one, to spread the reads.
    """
    head = local.heads.start
    while head < local.heads.stop:
        holders = [rank for rank, region in enumerate(remote) if head in region.heads]
        if not holders:
            raise TransferError(f"no rank of the peer holds KV head {head}")
        source_rank = holders[local_rank % len(holders)]
        end = min(local.heads.stop, remote[source_rank].heads.stop)
        yield source_rank, range(head, end)
        head = end
