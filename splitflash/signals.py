"""Handles SIGINT, SIGTERM and SIGHUP, which all ask splitflash to stop in good order.

Each context manager here must be entered on the main thread, and restores the earlier handlers.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType


def signals_interrupt() -> AbstractContextManager[None]:
    """Make these signals raise KeyboardInterrupt, the only exception that ends a wait in Ray."""
    return _signals_handled_by(signal.default_int_handler)


def first_signal_calls(action: Callable[[], object]) -> AbstractContextManager[None]:
    """Make the first signal call `action`, and a later SIGINT or SIGTERM interrupt."""
    signalled = False

    def handle(signal_number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        if not signalled:
            signalled = True
            action()
        elif signal_number != signal.SIGHUP:  # a terminal that closes sends it more than once
            raise KeyboardInterrupt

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
def hang_up_blocked() -> Iterator[None]:
    """Make the processes that start inside the block deaf to SIGHUP, which this one gets later.

    A terminal that closes signals the whole process group, and workers have to outlive the drain.
    """
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)


@contextmanager
def _signals_handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # it stays ignored under nohup
        stop_signals.append(signal.SIGHUP)
    old_handlers = {}
    for signal_number in stop_signals:
        old_handlers[signal_number] = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        for signal_number, old_handler in old_handlers.items():
            signal.signal(signal_number, old_handler)
