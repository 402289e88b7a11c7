"""Keeps the log lines of single requests, of which a measurement has hundreds, off the terminal."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import TextIO

_REQUEST_LINE_MARK = " INFO ["  # such a line begins with its request's id


@contextmanager
def without_request_logs() -> Iterator[None]:
    """Drop those of the router, and those of the workers, which Ray prints to standard error."""
    router_log = logging.getLogger("splitflash.router")
    old_level = router_log.level
    router_log.setLevel(logging.WARNING)
    try:
        with redirect_stderr(_LineFilter(sys.stderr)):
            yield
    finally:
        router_log.setLevel(old_level)


class _LineFilter(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unfinished_line = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            if _REQUEST_LINE_MARK not in line:
                print(line, file=self._stream, flush=True)
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()
