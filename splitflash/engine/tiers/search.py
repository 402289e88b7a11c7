"""Finds which of a waiting request's pages the tiers have. This runs on a thread of its own."""

from typing import NamedTuple

from splitflash.engine.cache.prefix_cache import extend_page_hashes
from splitflash.engine.cache.spec import PoolSpec
from splitflash.engine.request import Request
from splitflash.engine.tiers.store import PageStore
from splitflash.messages import TierName

_PAGES_PER_CALL = 32


class StoredPages(NamedTuple):
    tiers: dict[str, dict[int, TierName]]  # by pool, and then by the page's index in the request
    page_hashes: list[bytes]  # as far as the search has come


def search_tiers(store: PageStore, pools: list[PoolSpec], request: Request) -> StoredPages:
    """It changes nothing of the request, which belongs to the scheduler's thread."""
    page_size = pools[0].page_size
    num_pages = (len(request.token_ids) - 1) // page_size  # the last token is always computed
    page_hashes: list[bytes] = []
    tiers: dict[str, dict[int, TierName]] = {pool.name: {} for pool in pools}
    for start in range(0, num_pages, _PAGES_PER_CALL):
        end = min(start + _PAGES_PER_CALL, num_pages)
        extend_page_hashes(page_hashes, request, page_size, end)
        for pool in pools:
            found = enumerate(store.find(pool.name, page_hashes[start:end]), start)
            tiers[pool.name] |= {page_index: tier for page_index, tier in found if tier}
        # A hit needs every page of a full pool, so none can end past a gap in one.
        if any(end - 1 not in tiers[pool.name] for pool in pools if _needs_every_page(pool)):
            break
    return StoredPages(tiers, page_hashes)


def _needs_every_page(pool: PoolSpec) -> bool:
    return pool.window is None and not pool.holds_states
