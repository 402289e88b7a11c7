"""SIGINT and SIGTERM mean the same to us: stop, in good order."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def _handled_by(handler: Callable[[int, Any], object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in _STOPS}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def signals_interrupt() -> AbstractContextManager[None]:
    """Either raises KeyboardInterrupt, the one exception that Ray lets through its waits."""
    return _handled_by(signal.default_int_handler)


def first_signal_calls(action: Callable[[], object]) -> AbstractContextManager[None]:
    """A second one raises KeyboardInterrupt."""
    actions = iter([action])

    def handle(number: int, frame: Any) -> None:
        next(actions, lambda: signal.default_int_handler(number, frame))()

    return _handled_by(handle)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """For work that would leave a mess if cut short. The interrupt comes when it is done."""
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number)):
        yield
    if received:
        raise KeyboardInterrupt
