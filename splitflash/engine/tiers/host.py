"""The tier in host memory, for a worker whose KV cache is on a GPU."""

import os
import threading
from collections import OrderedDict

from torch import Tensor

from splitflash.errors import SetupError


def check_host_memory(max_bytes: int) -> None:
    """Refuse a tier that cannot fit. It fills slowly, so its worker would die only hours later."""
    num_host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if max_bytes > num_host_bytes:
        raise SetupError(
            f"kv_cache.host_gib={max_bytes / 2**30:g} is more than this host's "
            f"{num_host_bytes / 2**30:.0f} GiB of memory. Each worker takes that much, so lower it."
        )


class HostTier:
    """Keeps one rank's pages by key, and evicts the least recently used. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._pages: OrderedDict[bytes, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Tensor | None:
        """Return a page's bytes, if it is here, and count it as just used."""
        with self._lock:
            if key in self._pages:
                self._pages.move_to_end(key)
            return self._pages.get(key)

    def put(self, key: bytes, page: Tensor) -> bool:
        """Keep a page that is not here yet. Returns False if it is larger than the whole tier."""
        if page.nbytes > self._max_bytes:
            return False
        with self._lock:
            while self.used_bytes + page.nbytes > self._max_bytes:
                _, oldest = self._pages.popitem(last=False)
                self.used_bytes -= oldest.nbytes
            self._pages[key] = page
            self.used_bytes += page.nbytes
        return True
