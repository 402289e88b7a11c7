"""Finds out whether a read came over TCP, from the kernel's counters of this process's sockets.

NIXL does not say which of UCX's transports it took, and a low rate may only mean a busy machine.
"""

import socket
import struct
from contextlib import suppress
from pathlib import Path

# This is Linux's `struct tcp_info`, up to its field `tcpi_bytes_received`.
_TCP_INFO = struct.Struct("128xQ")


class TcpMeter:
    """Counts the bytes that this process receives over TCP from now on."""

    def __init__(self) -> None:
        self._at_start = _bytes_received_by_socket()

    def has_received(self, num_bytes: int) -> bool:
        counts = _bytes_received_by_socket()
        num_received = sum(count - self._at_start.get(name, 0) for name, count in counts.items())
        return num_received >= num_bytes


def _bytes_received_by_socket() -> dict[str, int]:
    counts = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        # A socket may be of another kind, or another thread may have closed it meanwhile.
        with suppress(OSError, struct.error):
            name = descriptor.readlink().name
            if name.startswith("socket:"):
                with socket.fromfd(int(descriptor.name), socket.AF_INET, socket.SOCK_STREAM) as dup:
                    info = dup.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                (counts[name],) = _TCP_INFO.unpack(info)
    return counts
