"""The host's copy of a request's block table."""

from dataclasses import dataclass


@dataclass
class BlockTable:
    """Lists one request's pages in one pool. Entry `i` holds the tokens from `i * page_size`."""

    page_ids: list[int]
    # Earlier entries are the scratch page: they fell behind the window, or were never needed.
    first_held_index: int
    # The entries from `first_held_index` up to this one were prefix cache hits.
    first_new_index: int
    # The prefix cache has been told of the entries before this one.
    first_uncached_index: int
    # The device's copy has the entries before this one.
    first_unsent_index: int = 0

    @property
    def held_page_ids(self) -> list[int]:
        return self.page_ids[self.first_held_index :]
