"""Finds the pages of a prefix that was computed before."""

import hashlib
from array import array
from typing import NamedTuple

from splitflash.engine.cache.pool import PagePool
from splitflash.engine.request import Request


class CachedPage(NamedTuple):
    page_id: int
    # The pool's draft groups, if it has any, are filled for every token of the page.
    has_draft_kv: bool


class PrefixCache:
    """Maps a hash of the cache salt and of all tokens up to a full page's end to that page."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size
        self.entries: dict[bytes, CachedPage] = {}

    def lookup(self, request: Request, page_index: int) -> CachedPage | None:
        return self.entries.get(self._page_hash(request, page_index))

    def touch(self, request: Request, page_index: int) -> None:
        """Count the page as just used, if it is cached."""
        if page := self.lookup(request, page_index):
            self._pool.touch(page.page_id)

    def demote(self, request: Request, page_index: int) -> None:
        """Count the page as the least useful of all, if it is cached."""
        if page := self.lookup(request, page_index):
            self._pool.demote(page.page_id)

    def insert(self, request: Request, page_index: int, page: CachedPage) -> bool:
        """Cache a page, and return True, unless it adds nothing to one with the same tokens."""
        page_hash = self._page_hash(request, page_index)
        known = self.entries.get(page_hash)
        if known is not None:
            if known.has_draft_kv or not page.has_draft_kv:
                return False
            self._pool.uncache(known.page_id)
        self.entries[page_hash] = page
        self._pool.cache(page.page_id, on_eviction=lambda: self.entries.pop(page_hash))
        return True

    def remove(self, request: Request, page_index: int) -> None:
        """Forget a page, if it is cached."""
        if page := self.entries.pop(self._page_hash(request, page_index), None):
            self._pool.uncache(page.page_id)

    def _page_hash(self, request: Request, page_index: int) -> bytes:
        # All pools that cache prefixes have one page size, so they share the request's hashes.
        extend_page_hashes(request.page_hashes, request, self._page_size, page_index + 1)
        return request.page_hashes[page_index]


def extend_page_hashes(hashes: list[bytes], request: Request, page_size: int, end: int) -> None:
    """Append the hashes of the request's pages, until there are at least `end`."""
    while len(hashes) < end:
        start = len(hashes) * page_size
        token_ids = array("i", request.token_ids[start : start + page_size])
        parent = hashes[-1] if hashes else _sha256(b"salt" + request.job.cache_salt.encode())
        hashes.append(_sha256(parent + token_ids.tobytes()))


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
