"""Finds the pages of a prefix that was computed before."""

import hashlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from splitflash.engine.cache.pool import PagePool
from splitflash.engine.request import Request


class CachedPage(NamedTuple):
    page: int
    has_draft: bool  # whether the paired draft page holds every row


class PrefixCache:
    """Full pages, by a digest of the salt and of every token up to their end."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool, self._page_size = pool, page_size
        self.entries: dict[bytes, CachedPage] = {}

    def match(self, request: Request, pages: int) -> Iterator[CachedPage]:
        for index in range(pages):
            if (entry := self.entries.get(self._digest(request, index))) is None:
                return
            yield entry

    def publish(self, request: Request, index: int, entry: CachedPage) -> None:
        digest = self._digest(request, index)
        if (known := self.entries.get(digest)) is not None:
            if known.has_draft or not entry.has_draft:
                return
            self._pool.uncache(known.page)
        self.entries[digest] = entry
        self._pool.cache(entry.page, on_eviction=lambda: self.entries.pop(digest))

    def _digest(self, request: Request, index: int) -> bytes:
        digests, size = request.page_digests, self._page_size
        while (known := len(digests)) <= index:
            parent = digests[-1] if known else _sha256(b"salt" + request.job.cache_salt.encode())
            tokens = array("i", request.tokens[known * size : (known + 1) * size])
            digests.append(_sha256(parent + tokens.tobytes()))
        return digests[index]


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
