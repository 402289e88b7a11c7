"""The seam between the hand-off and whatever moves its bytes."""

from typing import NamedTuple, Protocol

from splitflash.messages import Address, Card


class TransferError(Exception):
    """A read has ended, and failed."""


class Copy(NamedTuple):
    """Pages of one group: each of the peer's goes to ours at the same place in the list."""

    group: str
    theirs: list[int]
    ours: list[int]


class Read(Protocol):
    def done(self) -> bool:
        """Until this returns True or raises `TransferError`, our pages may still be written."""


class Transport(Protocol):
    address: Address

    def publish(self, group: str, pages: list[int]) -> None:
        """Our steps have finished these pages, and a peer is about to be told of them."""

    def read(self, peer: Card, copies: list[Copy]) -> Read:
        """Start one read. Raises `TransferError` if it cannot start."""

    def forget(self, peer: Card) -> None:
        """Nothing more will be read from this peer."""
