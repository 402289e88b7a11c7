"""Reads and writes the disk tier's files. Each is a header, and then one page's raw bytes.

A file is written under another name and then renamed, so nobody sees half of it. Nothing is synced
to the disk: whatever a power cut leaves fails its checksum, and is a miss.
"""

import contextlib
import errno
import os
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from splitflash.engine.tiers.budget import (
    ENTRY_SUFFIX,
    PARTIAL_SUFFIX,
    Budget,
    lock_folder,
    try_to_lock,
)
from splitflash.engine.tiers.folder import open_file, open_folder

FORMAT_VERSION = 1
_MAGIC = b"splitkv\0"
_HEADER = struct.Struct("<8sI32sI")  # the magic, the version, the key, and the page's CRC-32


class DamagedEntryError(Exception):
    """A file does not hold the page that its name promises."""


class PageFiles:
    """Does the disk tier's work on the caller's thread. A failing disk raises `OSError`.

    Several threads may touch and read, but only one at a time may tidy or write.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self.budget = Budget(max_bytes)
        self._is_locked_out = False

    def tidy(self) -> None:
        with open_folder(self.path, create=True) as folder, self._lock(folder):
            self.budget.tidy(folder)

    def touch(self, keys: list[bytes]) -> set[bytes]:
        """Return those of the keys that have a file, and count these as just used, in order."""
        found = set()
        with contextlib.suppress(FileNotFoundError), open_folder(self.path, create=False) as folder:
            for key in keys:
                name = key.hex() + ENTRY_SUFFIX
                # A read-only disk takes no new time, and its pages can be loaded all the same.
                with contextlib.suppress(OSError):
                    if _has_entry(folder, name):
                        found.add(key)
                        _mark_as_used(folder, name)
        return found

    def read(self, key: bytes, page: memoryview) -> bool:
        """Fill `page`, and return whether there was a file. A damaged one raises, and goes."""
        name = key.hex() + ENTRY_SUFFIX
        with contextlib.suppress(FileNotFoundError), open_folder(self.path, create=False) as folder:
            with open_file(folder, name, os.O_RDONLY) as file:
                is_sound = _read_and_check(file, key, page)
            if is_sound:
                return True
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)
            raise DamagedEntryError(name)
        return False

    def write(self, key: bytes, page: memoryview) -> bool:
        """Store a page, and return False if another worker has done that or is doing it."""
        with open_folder(self.path, create=True) as folder:
            try:
                return self._write(folder, key, page)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
            # Otherwise a disk that fills up would keep its oldest pages for good.
            with self._lock(folder):
                self.budget.give_up(folder, _HEADER.size + len(page))
            return self._write(folder, key, page)

    def _write(self, folder: int, key: bytes, page: memoryview) -> bool:
        header = _make_header(key, page)
        name = key.hex() + ENTRY_SUFFIX
        partial_name = key.hex() + PARTIAL_SUFFIX
        with contextlib.ExitStack() as cleanup:
            # Files come and change their names only under the lock, so that a count misses none.
            with self._lock(folder):
                # Prefill and decode come by a prompt's pages at about the same time.
                if _has_entry(folder, name):
                    return False
                file = cleanup.enter_context(
                    open_file(folder, partial_name, os.O_WRONLY | os.O_CREAT)
                )
                if not try_to_lock(file):
                    return False
                unless_renamed = cleanup.enter_context(contextlib.ExitStack())
                unless_renamed.callback(self._discard, folder, partial_name)
                self.budget.reserve(folder, len(header) + len(page))
                os.ftruncate(file, len(header) + len(page))
            _write_all(file, memoryview(header))
            _write_all(file, page)
            _mark_as_used(folder, partial_name)
            with self._lock(folder):
                os.rename(partial_name, name, src_dir_fd=folder, dst_dir_fd=folder)
            unless_renamed.pop_all()
        return True

    def _discard(self, folder: int, partial_name: str) -> None:
        """Undo a failed write. If that fails too, the next count of the files puts it right."""
        with contextlib.suppress(OSError), self._lock(folder):
            self.budget.discard(folder, partial_name)

    @contextlib.contextmanager
    def _lock(self, folder: int) -> Iterator[None]:
        """Lock the folder. A writer that is frozen with the lock is waited for only once."""
        may_wait = not self._is_locked_out
        self._is_locked_out = True
        with lock_folder(folder, may_wait=may_wait):
            self._is_locked_out = False
            yield


def _make_header(key: bytes, page: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, key, zlib.crc32(page))


def _read_and_check(file: int, key: bytes, page: memoryview) -> bool:
    status = os.fstat(file)
    if not _is_own_file(status) or status.st_size != _HEADER.size + len(page):
        return False
    header = bytearray(_HEADER.size)
    try:
        num_read = os.readv(file, [header, page])
    except OSError:  # a file on a bad sector would otherwise stay, and fail for good
        return False
    return num_read == status.st_size and header == _make_header(key, page)


def _write_all(file: int, content: memoryview) -> None:
    while content:  # a disk that fills up takes a part, and only the next call says why
        content = content[os.write(file, content) :]


def _has_entry(folder: int, name: str) -> bool:
    try:
        return _is_own_file(os.lstat(name, dir_fd=folder))
    except FileNotFoundError:
        return False


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _mark_as_used(folder: int, name: str) -> None:
    now_ns = time.time_ns()  # the kernel's own times are too coarse to order a prompt's pages
    os.utime(name, ns=(now_ns, now_ns), dir_fd=folder, follow_symlinks=False)
