"""Pools on a GPU, for a transport that reaches only host memory. Each has a mirror there."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from splitflash.messages import PeerMetadata
from splitflash.transfer.transport import PageRead, RankCaches, Read, Transport


class StagedTransport:
    stages = True

    def __init__(self, pools: RankCaches, open_inner: Callable[[RankCaches], Transport]) -> None:
        self._caches = caches = pools.caches
        self._mirrors = {group: torch.empty_like(c, device="cpu") for group, c in caches.items()}
        self._inner = open_inner(pools._replace(caches=self._mirrors))
        self.addresses = self._inner.addresses
        # On the steps' stream, a copy would wait for the steps in flight, which use other pages.
        on_gpu = any(cache.is_cuda for cache in caches.values())
        self._stream = torch.cuda.Stream() if on_gpu else None

    def publish(self, group: str, pages: list[int]) -> None:
        self._copy(self._caches[group], self._mirrors[group], pages)

    def read(self, peer: PeerMetadata, copies: list[PageRead]) -> Read:
        def land() -> None:
            for copy in copies:
                self._copy(self._mirrors[copy.group], self._caches[copy.group], copy.ours)

        return _StagedRead(self._inner.read(peer, copies), land)

    def forget(self, peer: PeerMetadata) -> None:
        self._inner.forget(peer)

    def _copy(self, source: Tensor, sink: Tensor, pages: Iterable[int]) -> None:
        """The pages have arrived when it returns."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for page in pages:
                sink[page].copy_(source[page])


class _StagedRead:
    def __init__(self, inner: Read, land: Callable[[], None]) -> None:
        self._inner, self._land, self._landed = inner, land, False

    def done(self) -> bool:
        if not self._landed and self._inner.done():
            self._land()
            self._landed = True
        return self._landed
