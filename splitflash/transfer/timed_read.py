"""Times a read of about a prompt's size between two workers, without touching any request's KV."""

import math
from collections.abc import Callable

from splitflash.messages import PeerMetadata, TransferRate
from splitflash.transfer.tcp import TcpMeter
from splitflash.transfer.transport import PageRead, Transport
from splitflash.transfer.ucx import tcp_remedy, ucx_advice

# A GPU's link is faster, so it takes more bytes until they outweigh a read's fixed costs.
_HOST_BYTES = 16 << 20
_GPU_BYTES = 128 << 20
_MAX_PAGES = 512  # of each group, since every page is a descriptor, however small it is


class TimedRead:
    """Reads one page of each group many times over. It is a `Read`, and has a `rate` once done."""

    def __init__(
        self,
        transport: Transport,
        peer: PeerMetadata,
        groups: list[str],
        page_id: int,
        clock: Callable[[], float],
    ) -> None:
        regions_by_rank = [[agent.regions[group] for group in groups] for agent in transport.agents]
        bytes_by_rank = [sum(each.page_bytes for each in regions) for regions in regions_by_rank]
        self._is_on_gpu = transport.needs_staging or regions_by_rank[0][0].gpu is not None
        wanted_bytes = _GPU_BYTES if self._is_on_gpu else _HOST_BYTES
        num_pages = min(math.ceil(wanted_bytes / sum(bytes_by_rank)), _MAX_PAGES)
        self._num_bytes = num_pages * sum(bytes_by_rank)
        self._num_own_bytes = num_pages * bytes_by_rank[0]  # the other ranks are other processes
        page_ids = [page_id] * num_pages

        self.rate: TransferRate | None = None
        self._clock = clock
        self._tcp_meter = TcpMeter()
        self._started_at = clock()
        self._read = transport.read(peer, [PageRead(group, page_ids, page_ids) for group in groups])

    def done(self) -> bool:
        if self.rate is None and self._read.done():
            elapsed_s = self._clock() - self._started_at
            is_over_tcp = self._tcp_meter.has_received(self._num_own_bytes)
            self.rate = TransferRate(
                gib_per_s=self._num_bytes / 2**30 / elapsed_s,
                is_over_tcp=is_over_tcp,
                remedy=tcp_remedy() if is_over_tcp and self._is_on_gpu else "",
            )
        return self.rate is not None

    def describe_delay(self, waited_s: float) -> str:
        """Return what to tell the operator if the read is still open after so long."""
        problem = f"{self._num_bytes / 2**20:.3g} MiB have not arrived in {waited_s:g} s"
        remedy = tcp_remedy() if self._is_on_gpu else ucx_advice(otherwise="")
        return f"{problem}, so hand-offs will be slow. {remedy}".rstrip()
