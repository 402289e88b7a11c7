"""The tier in host memory, for a worker whose KV cache is on a GPU."""

import threading
from collections import OrderedDict

from torch import Tensor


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
