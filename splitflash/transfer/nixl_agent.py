"""Moves pages with NIXL over UCX. Decode reads, and the source's step loop takes no part."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from nixl import _bindings as nixl
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.messages import AgentMetadata, MemoryRegion, PeerMetadata
from splitflash.transfer.heads import sources
from splitflash.transfer.staging import StagedTransport
from splitflash.transfer.transport import (
    JointRead,
    PageRead,
    RankCaches,
    Read,
    TransferError,
    Transport,
)

log = logging.getLogger(__name__)

# NIXL's Python wrapper fixes this at 0, which spins a core for good, so we use its bindings.
# The progress thread still wakes at once for traffic.
_IDLE_DELAY_US = 100_000
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class _NoDeviceMemoryError(SetupError):
    """NIXL refuses a GPU's pool if UCX takes it for host memory, as one without CUDA does."""


def open_transport(name: str, pools: RankCaches) -> Transport:
    """Registers the pools, once for the worker's life."""
    caches = pools.caches
    try:
        transport = NixlTransport(name, pools)
    except _NoDeviceMemoryError as error:
        log.warning(
            "%s: %s All its pages are staged through %.1f GiB of host memory, which is slower.",
            *(name, error, sum(cache.nbytes for cache in caches.values()) / 2**30),
        )
        return StagedTransport(pools, partial(NixlTransport, name))
    on_gpu = any(cache.is_cuda for cache in caches.values())
    for key in _ALLOCATOR_SETTINGS if on_gpu else ():
        if "expandable_segments:True" in os.environ.get(key, ""):
            log.warning("%s has expandable segments, which UCX cannot read over NVLink.", key)
    return transport


class _Span(NamedTuple):
    region: MemoryRegion
    pages: list[int]
    heads: range


@dataclass
class _Source:
    """A peer's rank that NIXL has loaded. Unloading waits for open reads, which it would orphan."""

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

    stages = False

    def __init__(self, name: str, pools: RankCaches) -> None:
        self._pools = pools  # registered memory must outlive the agent
        self._regions = {
            group: _region(cache, pools.first_heads.get(group, 0))
            for group, cache in pools.caches.items()
        }
        self._sources: defaultdict[str, dict[int, _Source]] = defaultdict(dict)  # by incarnation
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
                self.addresses = [AgentMetadata(self._agent.getLocalMD(), self._regions)]
        except TransferError as error:
            if registering and registering.gpu is not None:
                raise _NoDeviceMemoryError(f"UCX cannot register GPU memory ({error}).") from None
            raise SetupError(f"NIXL cannot start UCX ({error}). {ucx_advice()}") from None

    def publish(self, group: str, pages: list[int]) -> None:
        """Peers read the pools themselves."""

    def read(self, peer: PeerMetadata, copies: list[PageRead]) -> Read:
        spans: defaultdict[int, tuple[list[_Span], list[_Span]]] = defaultdict(lambda: ([], []))
        for copy in copies:
            ours = self._regions[copy.group]
            theirs = [address.regions[copy.group] for address in peer.addresses]
            for rank, heads in sources(ours, theirs, self._pools.rank):
                spans[rank][0].append(_Span(ours, copy.ours, heads))
                spans[rank][1].append(_Span(theirs[rank], copy.theirs, heads))
        return JointRead(partial(self._start, peer, rank, *own) for rank, own in spans.items())

    def forget(self, peer: PeerMetadata) -> None:
        for source in self._sources.pop(peer.incarnation, {}).values():
            if not source.retired:
                source.retired = True
                source.settle()

    def _start(self, peer: PeerMetadata, rank: int, ours: list[_Span], theirs: list[_Span]) -> Read:
        lists, source = (_descriptors(ours), _descriptors(theirs)), self._source(peer, rank)
        create = self._agent.createXferReq
        return _NixlRead(
            source, partial(create, nixl.NIXL_READ, *lists, source.name, "", self._backends)
        )

    def _source(self, peer: PeerMetadata, rank: int) -> _Source:
        source = self._sources[peer.incarnation].get(rank)
        if source and source.retired and source.open_reads:
            raise TransferError("its connection has failed, and earlier reads have yet to end")
        if source is None or source.retired:
            with _translated():
                name = self._agent.loadRemoteMD(peer.addresses[rank].metadata)
            source = self._sources[peer.incarnation][rank] = _Source(self._agent, name)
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


def _region(cache: Tensor, first_head: int) -> MemoryRegion:
    gpu = cache.get_device() if cache.is_cuda else None
    return MemoryRegion(
        cache.data_ptr(), cache[0].nbytes, len(cache), gpu, first_head, cache.shape[1]
    )


def _memory_type(region: MemoryRegion) -> Any:
    return nixl.DRAM_SEG if region.gpu is None else nixl.VRAM_SEG


def _descriptors(parts: list[_Span]) -> Any:
    """One (address, length, device) for these heads of each page. NIXL merges neighbours."""
    spans = []
    for region, pages, heads in parts:
        if not all(0 <= page < region.pages for page in pages):
            raise TransferError("a page lies outside its pool")
        head_bytes = region.page_bytes // region.heads
        start = region.address + (heads.start - region.first_head) * head_bytes
        size = len(heads) * head_bytes
        spans += [(start + page * region.page_bytes, size, region.gpu or 0) for page in pages]
    return nixl.nixlXferDList(_memory_type(parts[0][0]), np.array(spans, dtype=np.uint64))
