"""Keeps the pages under an abandoned read from reuse, since a read cannot be called off."""

from splitflash.engine.cache.kv_cache_manager import KVCacheManager, PagesByPool
from splitflash.transfer.transport import PageRead, Read, TransferError


class Quarantine:
    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self.reads: list[tuple[Read, PagesByPool]] = []

    def __len__(self) -> int:
        return len(self.reads)

    def add(self, read: Read, page_reads: list[PageRead]) -> None:
        """Pin the pages that the read writes. Their request has to hold them still."""
        pages: PagesByPool = {}
        for page_read in page_reads:
            pool = self._kv_cache.spec.pool_of[page_read.group]
            pages.setdefault(pool.name, []).extend(page_read.local_page_ids)
        self.reads.append((read, self._kv_cache.pin(pages)))

    def release_ended(self) -> None:
        unfinished = []
        for read, pages in self.reads:
            if has_ended(read):
                self._kv_cache.unpin(pages)
            else:
                unfinished.append((read, pages))
        self.reads = unfinished


def has_ended(read: Read) -> bool:
    """Return whether a read has ended, in success or in failure."""
    try:
        return read.done()
    except TransferError:
        return True
