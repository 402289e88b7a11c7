"""The `transport` part: one process reads a prompt's pages from another's pool, over NIXL.

With two cards the pages cross between them. It needs no Ray.
"""

import multiprocessing
import os
import random
import statistics
import time
from functools import partial
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckError, CheckSetup, require_packages
from splitflash.bench.gpu.processes import Work, run_in_processes
from splitflash.bench.gpu.results import Figure
from splitflash.engine.cache.memory import allocate
from splitflash.engine.cache.spec import pages_for
from splitflash.messages import PROTOCOL_VERSION, PeerMetadata
from splitflash.transfer.tcp import TcpMeter
from splitflash.transfer.transport import PageRead, RankCaches, Transport
from splitflash.transfer.ucx import tcp_remedy, ucx_defaults

_GROUP = "target"
_NUM_READS = 5
_READ_TIMEOUT_S = 60
# This is meant to lie above TCP on one host, and below a PCIe link between two GPUs.
_MIN_GPU_GIB_PER_S = 4.0


def hand_off_rate(setup: CheckSetup) -> Figure:
    require_packages("nixl")
    source_end, reader_end = multiprocessing.Pipe()
    works: list[Work] = [partial(_offer_pages, source_end), partial(_read_pages, reader_end)]
    _, figure = run_in_processes(setup, works)
    assert isinstance(figure, Figure)
    return figure


def _offer_pages(reader: Connection, setup: CheckSetup) -> None:
    """Fill each page with its own id, and keep the pool until the reader is done."""
    cache, transport = _open_pool(setup, "source")
    cache.copy_(torch.arange(len(cache), device=setup.device)[:, None, None])
    _synchronize(setup)
    transport.stage_pages(_GROUP, list(range(len(cache))))
    metadata = PeerMetadata(
        name="source",
        incarnation="source",
        protocol_version=PROTOCOL_VERSION,
        groups={},
        agents=transport.agents,
    )
    reader.send(metadata)
    reader.recv()


def _read_pages(source: Connection, setup: CheckSetup) -> Figure:
    cache, transport = _open_pool(setup, "reader")
    peer = source.recv()
    # The pages are scattered at both ends, as in a pool that has served for a while.
    rng = random.Random(0)
    num_pages = len(cache) // 2
    times_s = []
    tcp_meter = TcpMeter()
    for _ in range(_NUM_READS):
        remote_ids = rng.sample(range(1, len(cache)), num_pages)
        local_ids = rng.sample(range(1, len(cache)), num_pages)
        times_s.append(_time_read(transport, peer, PageRead(_GROUP, remote_ids, local_ids)))
        expected = torch.tensor(remote_ids, device=setup.device)
        if not (cache[local_ids] == expected[:, None, None]).all():
            raise CheckError("the wrong bytes have arrived")
    num_bytes = num_pages * cache[0].nbytes
    is_over_tcp = tcp_meter.has_received(_NUM_READS * num_bytes)
    source.send("done")

    gib = num_bytes / 2**30
    read_s = statistics.median(times_s)  # the first read also connects
    route = "through the host" if transport.needs_staging else "directly"
    detail = f"{gib:.3f} GiB {route} in {read_s * 1e3:.1f} ms"
    if is_over_tcp:
        detail += f", over TCP. {tcp_remedy()}"
    return Figure(
        name=f"hand-off of {setup.speed_sizes.transfer_len} tokens",
        value=gib / read_s,
        unit="GiB/s",
        at_least=_MIN_GPU_GIB_PER_S,
        detail=detail,
    )


def _open_pool(setup: CheckSetup, name: str) -> tuple[Tensor, Transport]:
    """Return a pool of the target's pages with room for two prompts, and its transport."""
    os.environ.update(ucx_defaults(UCX_NET_DEVICES="lo"))  # as under an embedded Ray
    from splitflash.transfer.nixl_agent import open_transport

    shape = setup.shape
    num_pages = 1 + 2 * pages_for(setup.speed_sizes.transfer_len, PAGE_SIZE)
    head_bytes = shape.num_layers * 2 * PAGE_SIZE * shape.head_dim * setup.dtype.itemsize
    size = (num_pages, shape.num_kv_heads, head_bytes // torch.int32.itemsize)
    cache = allocate(size, torch.int32, setup.device)
    _synchronize(setup)
    return cache, open_transport(name, RankCaches({_GROUP: cache}))


def _synchronize(setup: CheckSetup) -> None:
    """Wait for torch's stream, which UCX knows nothing of."""
    setup.open_device().download([])()


def _time_read(transport: Transport, peer: PeerMetadata, page_read: PageRead) -> float:
    started_at = time.perf_counter()
    read = transport.read(peer, [page_read])
    while not read.done():
        if time.perf_counter() > started_at + _READ_TIMEOUT_S:
            raise CheckError(f"a read has not ended after {_READ_TIMEOUT_S} s")
    return time.perf_counter() - started_at
