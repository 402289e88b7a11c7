"""The tier on disk. Whatever its disk does, a call returns in time and at worst is a miss."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from splitflash.engine.tiers.files import PageFiles

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 5.0


class DiskTier:
    """Runs each call on a thread of its own, which it can leave behind if the disk hangs."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.files = PageFiles(path, max_bytes)
        self._readers = _DiskThreads(path, "read", num_threads=3)  # to look up, load and save
        self._writer = _DiskThreads(path, "write to", num_threads=1)

    def tidy(self) -> None:
        self._writer.call(self.files.tidy)

    def touch(self, keys: list[bytes]) -> set[bytes]:
        """Return those of the keys that are here, and count them as just used."""
        return self._readers.call(self.files.touch, keys) or set()

    def read(self, key: bytes, page: Tensor) -> bool:
        """Fill `page`, or raise `DamagedEntryError`. After a miss, `page` may still be written."""
        return bool(self._readers.call(self.files.read, key, page.numpy().data))

    def write(self, key: bytes, page: Tensor) -> bool | None:
        """Return True if the page was written, False if another worker saves it, or else None."""
        return self._writer.call(self.files.write, key, page.numpy().data)


class _DiskThreads:
    def __init__(self, path: Path, action: str, num_threads: int) -> None:
        self._path = path
        self._action = action
        self._threads = ThreadPoolExecutor(num_threads, thread_name_prefix="disk")
        self._overdue: Future[Any] | None = None
        self._reported: set[object] = set()  # the kinds of failure

    def call(self, function: Callable[..., T], *args: object) -> T | None:
        """Return the function's result, or None if it fails, hangs, or an earlier call hangs."""
        if self._overdue and not self._overdue.done():
            return None
        future = self._threads.submit(function, *args)
        if wait([future], TIMEOUT_S).not_done:
            self._overdue = future
            self._warn_once("overdue", f"it has not answered for {TIMEOUT_S:g} s")
            return None
        try:
            return future.result()
        except OSError as error:
            self._warn_once(error.errno, error.strerror or str(error))
            return None

    def _warn_once(self, kind: object, reason: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            log.warning(
                "The disk tier cannot %s %s: %s. Serving goes on, and the tier keeps trying.",
                self._action,
                self._path,
                reason.rstrip("."),
            )
