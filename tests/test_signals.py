"""SIGHUP asks for a stop in good order, as SIGINT and SIGTERM do."""

import signal

import pytest

from splitflash.signals import first_signal_calls


@pytest.fixture(autouse=True)
def hang_up_is_not_ignored():
    """The suite itself may run under nohup."""
    previous = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("first", [signal.SIGHUP, signal.SIGTERM], ids=lambda each: each.name)
def test_the_first_signal_drains_and_a_later_hang_up_does_not_cut_that_short(first):
    events = []
    with pytest.raises(KeyboardInterrupt), first_signal_calls(lambda: events.append("drain")):
        signal.raise_signal(first)
        signal.raise_signal(signal.SIGHUP)
        events.append("still draining")
        signal.raise_signal(signal.SIGTERM)
    assert events == ["drain", "still draining"]


def test_a_hang_up_stays_ignored_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with first_signal_calls(lambda: pytest.fail("it drained")):
        signal.raise_signal(signal.SIGHUP)
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
