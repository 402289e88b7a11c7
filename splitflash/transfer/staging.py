"""Moves a GPU's pages through a mirror in host memory, for a transport that reaches only that."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from splitflash.messages import PeerMetadata
from splitflash.transfer.transport import PageRead, RankCaches, Read, Transport


class StagedTransport:
    needs_staging = True

    def __init__(self, caches: RankCaches, open_inner: Callable[[RankCaches], Transport]) -> None:
        self._caches = caches.tensors
        self._mirrors = {
            group: torch.empty_like(cache, device="cpu") for group, cache in self._caches.items()
        }
        self._inner = open_inner(caches._replace(tensors=self._mirrors))
        self.agents = self._inner.agents
        # On the steps' stream, a copy would wait for the steps in flight, which use other pages.
        is_on_gpu = any(cache.is_cuda for cache in self._caches.values())
        self._stream = torch.cuda.Stream() if is_on_gpu else None

    def stage_pages(self, group: str, page_ids: list[int]) -> None:
        self._copy_pages(self._caches[group], self._mirrors[group], page_ids)

    def read(self, peer: PeerMetadata, page_reads: list[PageRead]) -> Read:
        def copy_to_device() -> None:
            for group, _, page_ids in page_reads:
                self._copy_pages(self._mirrors[group], self._caches[group], page_ids)

        return _StagedRead(self._inner.read(peer, page_reads), copy_to_device)

    def remove_peer(self, peer: PeerMetadata) -> None:
        self._inner.remove_peer(peer)

    def _copy_pages(self, source: Tensor, destination: Tensor, page_ids: Iterable[int]) -> None:
        """Copy the pages, and return once they have arrived."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for page_id in page_ids:
                destination[page_id].copy_(source[page_id])


class _StagedRead:
    """Is done once the pages have reached the mirror, and from there the device."""

    def __init__(self, inner: Read, copy_to_device: Callable[[], None]) -> None:
        self._inner = inner
        self._copy_to_device = copy_to_device
        self._is_done = False

    def done(self) -> bool:
        if not self._is_done and self._inner.done():
            self._copy_to_device()
            self._is_done = True
        return self._is_done
