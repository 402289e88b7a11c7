"""Opens the disk tier's folder, and makes sure that it is this user's alone.

Pages give away the prompts that made them, and a planted page would change an answer. So all files
are in a subfolder of mode 0700, and are opened relative to its descriptor, never by a path that
could be turned into a link meanwhile.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from splitflash.errors import SetupError

SUBFOLDER = "splitflash-kv"  # `kv_cache.disk_path` may hold other things too
_PRIVATE = 0o700


class UnsafeFolderError(OSError):
    """The path is no folder, or somebody else controls what it holds."""


# The last two are for an unknown user after `~`, and for a null byte.
_BAD_PATH_ERRORS = (
    UnsafeFolderError,
    PermissionError,
    NotADirectoryError,
    RuntimeError,
    ValueError,
)


def check_folder(disk_path: str) -> Path:
    """Return the folder's path on this host, or refuse one that will never be of use."""
    try:
        path = Path(disk_path).expanduser()
        with open_folder(path, create=True):
            pass
    except _BAD_PATH_ERRORS as error:
        raise SetupError(f"kv_cache.disk_path={disk_path} cannot be used: {error}") from None
    except OSError:
        pass  # A full or read-only disk must not keep a worker from starting. The tier warns of it.
    return path


@contextlib.contextmanager
def open_folder(path: Path, *, create: bool) -> Iterator[int]:
    """Give a descriptor of the subfolder. Each use opens it anew, as it may have been deleted."""
    if create:
        with contextlib.suppress(FileExistsError):
            path.mkdir(_PRIVATE, parents=True)
    with _open_own_folder(path) as parent:
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(SUBFOLDER, _PRIVATE, dir_fd=parent)
        with _open_own_folder(path / SUBFOLDER, parent) as folder:
            if stat.S_IMODE(os.fstat(folder).st_mode) & ~_PRIVATE:
                os.fchmod(folder, _PRIVATE)
            yield folder


@contextlib.contextmanager
def open_file(folder: int, name: str, flags: int) -> Iterator[int]:
    """Give a descriptor of a file in the folder. It follows no link, and waits for no pipe."""
    file = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
    try:
        yield file
    finally:
        os.close(file)


@contextlib.contextmanager
def _open_own_folder(path: Path, parent: int | None = None) -> Iterator[int]:
    name = path if parent is None else path.name
    _check_is_own_folder(path, os.lstat(name, dir_fd=parent))
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        # It may have been swapped since the first look.
        _check_is_own_folder(path, os.fstat(folder))
        yield folder
    finally:
        os.close(folder)


def _check_is_own_folder(path: Path, status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        raise UnsafeFolderError(f"{path} is a symbolic link. Name a real folder.")
    if not stat.S_ISDIR(status.st_mode):
        raise UnsafeFolderError(f"{path} is not a folder. Name a folder, or a path for a new one.")
    if status.st_uid != os.geteuid():
        raise UnsafeFolderError(
            f"{path} belongs to another user. Name a folder of your own, or a path for a new one."
        )
