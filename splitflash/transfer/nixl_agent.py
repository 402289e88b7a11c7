"""Moves pages with NIXL over UCX. Decode reads, and the source's step loop takes no part."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from nixl import _bindings as nixl
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.messages import Address, Card, Region
from splitflash.transfer.staging import StagedTransport
from splitflash.transfer.transport import Copy, Read, TransferError, Transport

log = logging.getLogger(__name__)

# NIXL's Python wrapper fixes this at 0, which spins a core for good, so we use its bindings.
# The progress thread still wakes at once for traffic.
_IDLE_DELAY_US = 100_000
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class _NoDeviceMemoryError(SetupError):
    """NIXL refuses a GPU's pool if UCX takes it for host memory, as one without CUDA does."""


def open_transport(name: str, caches: Mapping[str, Tensor]) -> Transport:
    """Registers the pools, once for the worker's life."""
    try:
        transport = NixlTransport(name, caches)
    except _NoDeviceMemoryError as error:
        log.warning(
            "%s: %s All its pages are staged through %.1f GiB of host memory, which is slower.",
            *(name, error, sum(cache.nbytes for cache in caches.values()) / 2**30),
        )
        return StagedTransport(caches, partial(NixlTransport, name))
    on_gpu = any(cache.is_cuda for cache in caches.values())
    for key in _ALLOCATOR_SETTINGS if on_gpu else ():
        if "expandable_segments:True" in os.environ.get(key, ""):
            log.warning("%s has expandable segments, which UCX cannot read over NVLink.", key)
    return transport


@dataclass
class _Source:
    """A peer that NIXL has loaded. Unloading waits for its open reads, which it would orphan."""

    agent: Any
    name: bytes
    open_reads: int = 0
    retired: bool = False  # after a failure its connection is of no use, and a new one is made

    def settle(self) -> None:
        if self.retired and not self.open_reads:
            with suppress(Exception):  # after some failures NIXL has unloaded it already
                self.agent.invalidateRemoteMD(self.name)


class NixlTransport:
    """One thread may call it. `name` must be new for every start of a worker."""

    def __init__(self, name: str, caches: Mapping[str, Tensor]) -> None:
        self._caches = caches  # registered memory must outlive the agent
        self._regions = {group: _region(cache) for group, cache in caches.items()}
        self._sources: dict[str, _Source] = {}  # by incarnation
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_DELAY_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        registering = None
        try:
            with _translated():
                self._agent = nixl.nixlAgent(name, config)
                self._backends = [self._agent.createBackend("UCX", {})]
                for region in self._regions.values():
                    registering = region
                    span = (region.address, region.pages * region.page_bytes, region.gpu or 0, "")
                    memory = nixl.nixlRegDList(_memory_type(region), [span])
                    self._agent.registerMem(memory, self._backends)
                self.address = Address(self._agent.getLocalMD(), self._regions)
        except TransferError as error:
            if registering and registering.gpu is not None:
                raise _NoDeviceMemoryError(f"UCX cannot register GPU memory ({error}).") from None
            raise SetupError(f"NIXL cannot start UCX ({error}). {ucx_advice()}") from None

    def publish(self, group: str, pages: list[int]) -> None:
        """Peers read the pools themselves."""

    def read(self, peer: Card, copies: list[Copy]) -> Read:
        ours = _descriptors([(self._regions[copy.group], copy.ours) for copy in copies])
        theirs = _descriptors([(peer.address.regions[copy.group], copy.theirs) for copy in copies])
        source = self._source(peer)
        return _NixlRead(
            source,
            lambda: self._agent.createXferReq(
                nixl.NIXL_READ, ours, theirs, source.name, "", self._backends
            ),
        )

    def forget(self, peer: Card) -> None:
        if (source := self._sources.pop(peer.incarnation, None)) and not source.retired:
            source.retired = True
            source.settle()

    def _source(self, peer: Card) -> _Source:
        source = self._sources.get(peer.incarnation)
        if source and source.retired and source.open_reads:
            raise TransferError("its connection has failed, and earlier reads have yet to end")
        if source is None or source.retired:
            with _translated():
                source = _Source(self._agent, self._agent.loadRemoteMD(peer.address.metadata))
            self._sources[peer.incarnation] = source
        return source


class _NixlRead:
    def __init__(self, source: _Source, create: Callable[[], int]) -> None:
        self._source, self._handle, self._ended = source, 0, False
        source.open_reads += 1
        with self._watched():
            self._handle = create()
            self._note(source.agent.postXferReq(self._handle, ""))

    def done(self) -> bool:
        if not self._ended:
            with self._watched():
                self._note(self._source.agent.getXferStatus(self._handle))
        return self._ended

    def _note(self, status: Any) -> None:
        if status == nixl.NIXL_SUCCESS:
            self._end()

    def _end(self) -> None:
        self._ended = True
        if self._handle:
            with suppress(Exception):  # a failed request may be gone already
                self._source.agent.releaseXferReq(self._handle)
        self._source.open_reads -= 1
        self._source.settle()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            with _translated():
                yield
        except TransferError:
            self._source.retired = True
            self._end()
            raise


def available_backends() -> list[str]:
    return sorted(nixl.nixlAgent("probe", nixl.nixlAgentConfig()).getAvailPlugins())


def ucx_advice() -> str:
    settings = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("UCX_")]
    if not settings:
        return "Check that the workers' hosts can reach each other."
    return f"Check these settings, or unset them: {', '.join(sorted(settings))}."


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no common base
        raise TransferError(f"{type(error).__name__}: {error}") from error


def _region(cache: Tensor) -> Region:
    gpu = cache.get_device() if cache.is_cuda else None
    return Region(cache.data_ptr(), cache[0].nbytes, len(cache), gpu)


def _memory_type(region: Region) -> Any:
    return nixl.DRAM_SEG if region.gpu is None else nixl.VRAM_SEG


def _descriptors(parts: list[tuple[Region, list[int]]]) -> Any:
    """One (address, length, device) for each page. NIXL merges neighbours."""
    spans = []
    for region, pages in parts:
        if not all(0 <= page < region.pages for page in pages):
            raise TransferError("a page lies outside its pool")
        size = region.page_bytes
        spans += [(region.address + page * size, size, region.gpu or 0) for page in pages]
    return nixl.nixlXferDList(_memory_type(parts[0][0]), np.array(spans, dtype=np.uint64))
