"""Keeps a folder within one budget, for all the workers and models that write to it.

There is no index that could be damaged. A file's modification time says when it was last used, and
a small ledger holds the sum of all sizes. A writer adds to the ledger before it makes a file, and
subtracts after it deletes one. So a killed writer can only leave the sum too high, and the next
count of the files puts that right.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from splitflash.engine.tiers.folder import open_file

ENTRY_SUFFIX = ".page"
PARTIAL_SUFFIX = ".part"  # its writer holds a lock on such a file, for as long as it lives
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(page|part)")  # no other file is counted or deleted
_LEDGER = "usage"
_LEDGER_FORMAT = struct.Struct("<QI")  # the bytes in use, and a CRC-32 of that number
_BLOCK_BYTES = 4096
_LOCK_TIMEOUT_S = 2.0
_LOCK_POLL_S = 0.002
_MIN_EVICTIONS_PER_COUNT = 256


class _File(NamedTuple):
    used_at_ns: int
    name: str
    num_bytes: int


@contextlib.contextmanager
def lock_folder(folder: int, *, may_wait: bool = True) -> Iterator[None]:
    """Keep all other writers out. One that is frozen keeps its lock, so the wait has a deadline."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while not try_to_lock(folder):
        if not may_wait or time.monotonic() > deadline:
            raise TimeoutError("another process keeps the folder locked")
        time.sleep(_LOCK_POLL_S)
    try:
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)


def try_to_lock(file: int) -> bool:
    """Lock a file until it is closed or this process dies, unless it is locked already."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Budget:
    """Evicts the least recently used files. The caller of each method holds the folder's lock."""

    def __init__(self, max_bytes: int) -> None:
        self.used_bytes = 0  # as last seen
        self._max_bytes = max_bytes
        # These were the oldest files at the last count, with the very oldest last. Any file that
        # was made or used since then is newer, so there is no need to count until they are gone.
        self._oldest: list[_File] = []

    def tidy(self, folder: int) -> None:
        """Delete what killed writers have left, and what a budget that was lowered rules out."""
        self._count_files(folder)
        self._evict_down_to(folder, self._max_bytes)
        self._write_ledger(folder)

    def reserve(self, folder: int, file_bytes: int) -> None:
        """Make room for a new file, and enter it in the ledger."""
        num_bytes = _in_whole_blocks(file_bytes)
        if num_bytes > self._max_bytes:
            raise OSError(
                errno.EFBIG, f"kv_cache.disk_gib is less than a page of {num_bytes} bytes"
            )
        self._read_ledger(folder)
        if not self._evict_down_to(folder, self._max_bytes - num_bytes):
            raise OSError(errno.EFBIG, "other workers' writes take up all of kv_cache.disk_gib")
        self.used_bytes += num_bytes
        self._write_ledger(folder)

    def discard(self, folder: int, name: str) -> None:
        """Delete a file whose write has failed, and give back the room that it had reserved."""
        try:
            self._read_ledger(folder)
            num_bytes = _in_whole_blocks(os.lstat(name, dir_fd=folder).st_size)
        finally:
            os.unlink(name, dir_fd=folder)
        self.used_bytes = max(0, self.used_bytes - num_bytes)
        self._write_ledger(folder)

    def give_up(self, folder: int, file_bytes: int) -> None:
        """Evict so many bytes, because the disk has filled up before the budget has."""
        self._read_ledger(folder)
        while file_bytes > 0 and (self._oldest or self._count_files(folder)):
            num_freed = self._evict_oldest(folder)
            self.used_bytes -= num_freed
            file_bytes -= num_freed
        self._write_ledger(folder)

    def _evict_down_to(self, folder: int, max_bytes: int) -> bool:
        while self.used_bytes > max_bytes:
            if self._oldest:
                self.used_bytes -= self._evict_oldest(folder)
            elif not self._count_files(folder):
                break
        return self.used_bytes <= max_bytes

    def _evict_oldest(self, folder: int) -> int:
        """Return the bytes freed. They are 0 if the file was used or deleted since the count."""
        file = self._oldest.pop()
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(file.name, dir_fd=folder).st_mtime_ns == file.used_at_ns:
                os.unlink(file.name, dir_fd=folder)
                return file.num_bytes
        return 0

    def _count_files(self, folder: int) -> bool:
        """Add up the files' sizes, and note the oldest. Returns whether any can be evicted."""
        self.used_bytes = 0
        entries = []
        for name in filter(_OUR_FILES.fullmatch, os.listdir(folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=folder)
                if not stat.S_ISREG(status.st_mode):
                    continue
                num_bytes = _in_whole_blocks(status.st_size)
                if name.endswith(ENTRY_SUFFIX):
                    entries.append(_File(status.st_mtime_ns, name, num_bytes))
                elif _delete_if_abandoned(folder, name):
                    continue
                self.used_bytes += num_bytes
        num_noted = max(_MIN_EVICTIONS_PER_COUNT, len(entries) // 8)
        self._oldest = sorted(entries)[:num_noted][::-1]
        return bool(entries)

    def _read_ledger(self, folder: int) -> None:
        with open_file(folder, _LEDGER, os.O_RDONLY | os.O_CREAT) as ledger:
            content = os.read(ledger, _LEDGER_FORMAT.size)
        self.used_bytes = int.from_bytes(content[:8], "little")
        if content != self._ledger_content():  # it is new, or damaged
            self._count_files(folder)

    def _write_ledger(self, folder: int) -> None:
        with open_file(folder, _LEDGER, os.O_WRONLY | os.O_CREAT) as ledger:
            os.write(ledger, self._ledger_content())

    def _ledger_content(self) -> bytes:
        checksum = zlib.crc32(self.used_bytes.to_bytes(8, "little"))
        return _LEDGER_FORMAT.pack(self.used_bytes, checksum)


def _delete_if_abandoned(folder: int, name: str) -> bool:
    with open_file(folder, name, os.O_RDONLY) as file:
        is_abandoned = try_to_lock(file)
    if is_abandoned:
        os.unlink(name, dir_fd=folder)
    return is_abandoned


def _in_whole_blocks(num_bytes: int) -> int:
    return -(-num_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
