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
from splitflash.transfer.heads import find_source_ranks
from splitflash.transfer.staging import StagedTransport
from splitflash.transfer.transport import (
    JointRead,
    PageRead,
    RankCaches,
    Read,
    TransferError,
    Transport,
)
from splitflash.transfer.ucx import GPU_DEFAULTS, ucx_advice, ucx_defaults

log = logging.getLogger(__name__)

# NIXL's Python wrapper fixes this at 0, which spins a core for good, so we use its bindings.
# The progress thread still wakes at once for traffic.
_IDLE_DELAY_US = 100_000
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class _NoDeviceMemoryError(SetupError):
    """NIXL refuses a GPU's pool if UCX takes it for host memory, as a UCX without CUDA does."""


def open_transport(name: str, caches: RankCaches) -> Transport:
    """Register the caches with NIXL, once for the worker's life."""
    try:
        transport = NixlTransport(name, caches)
    except _NoDeviceMemoryError as error:
        size_gib = sum(cache.nbytes for cache in caches.tensors.values()) / 2**30
        log.warning(
            "%s: %s All its pages are staged through %.1f GiB of host memory, which is slower.",
            name,
            error,
            size_gib,
        )
        return StagedTransport(caches, partial(NixlTransport, name))
    if any(cache.is_cuda for cache in caches.tensors.values()):
        for key in _ALLOCATOR_SETTINGS:
            if "expandable_segments:True" in os.environ.get(key, ""):
                log.warning("%s has expandable segments, which UCX cannot read over NVLink.", key)
    return transport


class _PageHeads(NamedTuple):
    """Names a run of heads in each of some pages."""

    region: MemoryRegion
    page_ids: list[int]
    heads: range


@dataclass
class _RemoteAgent:
    """Stands for a peer's rank whose metadata NIXL has loaded."""

    local_agent: Any
    name: bytes
    num_open_reads: int = 0
    is_retired: bool = False  # after a failure its connection is of no use, and a new one is made

    def unload_if_unused(self) -> None:
        # Unloading it would orphan its open reads, so that waits until they have ended.
        if self.is_retired and self.num_open_reads == 0:
            with suppress(Exception):  # after some failures NIXL has unloaded it already
                self.local_agent.invalidateRemoteMD(self.name)


class NixlTransport:
    """Only one thread may call it. Its `name` must be new for every start of a worker."""

    needs_staging = False

    def __init__(self, name: str, caches: RankCaches) -> None:
        self._caches = caches  # registered memory must outlive the agent
        self._regions = {
            group: _describe_region(cache, caches.first_heads.get(group, 0))
            for group, cache in caches.tensors.items()
        }
        # These are by the peer's incarnation, and then by its rank.
        self._remote_agents: defaultdict[str, dict[int, _RemoteAgent]] = defaultdict(dict)
        # UCX would connect over TCP inside `loadRemoteMD`. Towards a host that drops packets, that
        # call would hold the worker's loop, and so every stream, for minutes.
        os.environ.update(ucx_defaults(UCX_TCP_CONN_NB="y"))
        # A UCX that finds no GPU would warn of these as unused.
        if any(region.gpu is not None for region in self._regions.values()):
            os.environ.update(ucx_defaults(**GPU_DEFAULTS))
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _IDLE_DELAY_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        try:
            with _as_transfer_error():
                self._agent = nixl.nixlAgent(name, config)
                self._backends = [self._agent.createBackend("UCX", {})]
            for region in self._regions.values():
                self._register(region)
            with _as_transfer_error():
                self.agents = [AgentMetadata(self._agent.getLocalMD(), self._regions)]
        except TransferError as error:
            raise SetupError(f"NIXL cannot start UCX ({error}). {ucx_advice()}") from None

    def stage_pages(self, group: str, page_ids: list[int]) -> None:
        """Do nothing, since peers read the caches themselves."""

    def read(self, peer: PeerMetadata, page_reads: list[PageRead]) -> Read:
        # Each remote rank that holds some of our heads gets one NIXL transfer.
        local_parts: defaultdict[int, list[_PageHeads]] = defaultdict(list)
        remote_parts: defaultdict[int, list[_PageHeads]] = defaultdict(list)
        for group, remote_page_ids, local_page_ids in page_reads:
            local = self._regions[group]
            remote = [agent.regions[group] for agent in peer.agents]
            for rank, heads in find_source_ranks(local, remote, self._caches.rank):
                local_parts[rank].append(_PageHeads(local, local_page_ids, heads))
                remote_parts[rank].append(_PageHeads(remote[rank], remote_page_ids, heads))
        return JointRead(
            partial(self._start_read, peer, rank, local_parts[rank], remote_parts[rank])
            for rank in local_parts
        )

    def remove_peer(self, peer: PeerMetadata) -> None:
        """Unload the peer. Until then UCX may keep its pool mapped, and so on its GPU."""
        for remote in self._remote_agents.pop(peer.incarnation, {}).values():
            if not remote.is_retired:
                remote.is_retired = True
                remote.unload_if_unused()

    def _register(self, region: MemoryRegion) -> None:
        descriptor = (region.address, region.num_pages * region.page_bytes, region.gpu or 0, "")
        try:
            with _as_transfer_error():
                memory = nixl.nixlRegDList(_memory_type(region), [descriptor])
                self._agent.registerMem(memory, self._backends)
        except TransferError as error:
            if region.gpu is None:
                raise
            raise _NoDeviceMemoryError(f"UCX cannot register GPU memory ({error}).") from None

    def _start_read(
        self, peer: PeerMetadata, rank: int, local: list[_PageHeads], remote: list[_PageHeads]
    ) -> Read:
        local_list = _descriptor_list(local)
        remote_list = _descriptor_list(remote)
        remote_agent = self._connect(peer, rank)

        def create_request() -> Any:
            return self._agent.createXferReq(
                nixl.NIXL_READ, local_list, remote_list, remote_agent.name, "", self._backends
            )

        return _NixlRead(remote_agent, create_request)

    def _connect(self, peer: PeerMetadata, rank: int) -> _RemoteAgent:
        remote = self._remote_agents[peer.incarnation].get(rank)
        if remote and not remote.is_retired:
            return remote
        if remote and remote.num_open_reads:
            raise TransferError("its connection has failed, and earlier reads have yet to end")
        with _as_transfer_error():
            name = self._agent.loadRemoteMD(peer.agents[rank].nixl_metadata)
        remote = _RemoteAgent(self._agent, name)
        self._remote_agents[peer.incarnation][rank] = remote
        return remote


class _NixlRead:
    def __init__(self, remote: _RemoteAgent, create_request: Callable[[], Any]) -> None:
        self._remote = remote
        self._agent = remote.local_agent
        self._handle = 0
        self._has_ended = False
        remote.num_open_reads += 1
        with self._ending_on_failure():
            self._handle = create_request()
            if self._agent.postXferReq(self._handle, "") == nixl.NIXL_SUCCESS:
                self._end()

    def done(self) -> bool:
        if not self._has_ended:
            with self._ending_on_failure():
                if self._agent.getXferStatus(self._handle) == nixl.NIXL_SUCCESS:
                    self._end()
        return self._has_ended

    def _end(self) -> None:
        self._has_ended = True
        if self._handle:
            with suppress(Exception):  # a failed request may be gone already
                self._agent.releaseXferReq(self._handle)
        self._remote.num_open_reads -= 1
        self._remote.unload_if_unused()

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            with _as_transfer_error():
                yield
        except TransferError:
            self._remote.is_retired = True
            self._end()
            raise


def available_backends() -> list[str]:
    return sorted(nixl.nixlAgent("probe", nixl.nixlAgentConfig()).getAvailPlugins())


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no common base
        raise TransferError(f"{type(error).__name__}: {error}") from error


def _describe_region(cache: Tensor, first_head: int) -> MemoryRegion:
    return MemoryRegion(
        address=cache.data_ptr(),
        page_bytes=cache[0].nbytes,
        num_pages=len(cache),
        gpu=cache.get_device() if cache.is_cuda else None,
        first_head=first_head,
        num_heads=cache.shape[1],
    )


def _memory_type(region: MemoryRegion) -> Any:
    return nixl.DRAM_SEG if region.gpu is None else nixl.VRAM_SEG


def _descriptor_list(parts: list[_PageHeads]) -> Any:
    """Return one (address, length, device) for each page's heads. NIXL merges neighbours."""
    descriptors = []
    for region, page_ids, heads in parts:
        head_bytes = region.page_bytes // region.num_heads
        offset = (heads.start - region.first_head) * head_bytes
        for page_id in page_ids:
            if not 0 <= page_id < region.num_pages:
                raise TransferError("a page lies outside its pool")
            address = region.address + page_id * region.page_bytes + offset
            descriptors.append((address, len(heads) * head_bytes, region.gpu or 0))
    return nixl.nixlXferDList(_memory_type(parts[0].region), np.array(descriptors, dtype=np.uint64))
