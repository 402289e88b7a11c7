"""Handles SIGINT and SIGTERM, which both ask splitflash to stop in good order.

Each context manager here must be entered on the main thread, and restores the earlier handlers.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def signals_interrupt() -> AbstractContextManager[None]:
    """Make both signals raise KeyboardInterrupt, the only exception that ends a wait in Ray."""
    return _signals_handled_by(signal.default_int_handler)


def first_signal_calls(action: Callable[[], object]) -> AbstractContextManager[None]:
    """Make the first signal call `action`, and any later one raise KeyboardInterrupt."""
    signalled = False

    def handle(signal_number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        if signalled:
            raise KeyboardInterrupt
        signalled = True
        action()

    return _signals_handled_by(handle)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Let the block finish, and then raise KeyboardInterrupt if a signal came during it."""
    signalled = False

    def handle(signal_number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        signalled = True

    with _signals_handled_by(handle):
        yield
    if signalled:
        raise KeyboardInterrupt


@contextmanager
def _signals_handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    old_handlers = {}
    for signal_number in _STOP_SIGNALS:
        old_handlers[signal_number] = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        for signal_number, old_handler in old_handlers.items():
            signal.signal(signal_number, old_handler)
