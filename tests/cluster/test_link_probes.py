"""The supervisor's side of a test read is tested over real sockets, against fake decode workers."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import zmq

from splitflash.cluster.probes import Link, check_later_worker, log_rates, probe_links
from splitflash.errors import SetupError
from splitflash.messages import PeerMetadata, ProbeResult, TransferRate, decode, encode
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.wire import Keys, listen

KEYS = Keys.generate()
LONG_TIMEOUT_S = 3600


def prefill_worker(name):
    return WorkerAddress(name, "prefill", 0, "", PeerMetadata(name, name, 0, {}, []))


@contextlib.contextmanager
def decode_worker(name, errors, rates=None):
    """Answer probes with the error that is listed for the peer. An unlisted one gets no answer."""
    is_over = threading.Event()

    def answer():
        while not is_over.is_set():
            if socket.poll(10):
                sender, frame = socket.recv_multipart()
                (probe,) = decode(frame)
                peer_name = probe.peer_metadata.name
                if peer_name in errors:
                    rate = rates[peer_name] if probe.is_timed else None
                    result = ProbeResult(peer_name, errors[peer_name], rate)
                    socket.send_multipart([sender, encode([result])])

    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        endpoint = listen(socket, "127.0.0.1", None, KEYS)
        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield WorkerAddress(name, "decode", 0, endpoint)
        finally:
            is_over.set()
            thread.join()


def test_each_link_gets_its_own_result():
    with (
        decode_worker("d0", {"p0": "", "p1": "refused"}) as first,
        decode_worker("d1", {"p0": "reset", "p1": ""}) as second,
    ):
        links = [Link(prefill_worker(p), d) for d in (first, second) for p in ("p0", "p1")]
        results = probe_links(links, KEYS, LONG_TIMEOUT_S, is_running=lambda name: True)
    assert results == [
        None,
        "d0 cannot read from p1: refused",
        "d1 cannot read from p0: reset",
        None,
    ]


def test_every_rate_is_logged_and_gpu_memory_over_tcp_gets_one_warning(caplog):
    rates = {
        "near": TransferRate(20, is_over_tcp=False),
        "host": TransferRate(0.5, is_over_tcp=True),
        "far": TransferRate(0.4, is_over_tcp=True, remedy="Use RDMA."),
        "farther": TransferRate(0.3, is_over_tcp=True, remedy="Use RDMA."),
    }
    with decode_worker("d0", dict.fromkeys(rates, ""), rates) as reader, caplog.at_level("INFO"):
        links = [Link(prefill_worker(name), reader) for name in rates]
        log_rates(links, KEYS, LONG_TIMEOUT_S, is_running=lambda name: True)
    assert "d0 reads from near at 20.00 GiB/s" in caplog.messages
    assert "d0 reads from host at 0.50 GiB/s, over TCP" in caplog.messages
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "over TCP from far to d0, from farther to d0, so" in warning
    assert warning.endswith("Use RDMA.")


def test_a_timed_read_that_hangs_ends_the_timing_and_keeps_the_earlier_warning(caplog, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("splitflash.cluster.probes.time", clock)

    def is_running(name):
        if name == "silent":
            clock.now += 100
        return True

    rates = dict.fromkeys(["far", "last"], TransferRate(1, is_over_tcp=True, remedy="Use RDMA."))
    with decode_worker("d0", dict.fromkeys(rates, ""), rates) as reader, caplog.at_level("INFO"):
        links = [Link(prefill_worker(name), reader) for name in ("far", "silent", "last")]
        log_rates(links, KEYS, timeout_s=10, is_running=is_running)
    assert "d0 has not reported its test read from silent" in caplog.text
    assert "The rates of 1 more links are not measured" in caplog.messages
    assert "over TCP from far to d0, so" in caplog.messages[-1]


def test_a_slow_link_is_not_called_unreadable(caplog):
    with decode_worker("d0", {"p0": "it is slow."}, {"p0": None}) as reader:
        log_rates([Link(prefill_worker("p0"), reader)], KEYS, LONG_TIMEOUT_S, lambda name: True)
    assert caplog.messages == ["d0 cannot time a read from p0: it is slow."]


def test_a_worker_that_hangs_in_its_read_is_given_up():
    with decode_worker("d0", errors={}) as reader:
        links = [Link(prefill_worker("p0"), reader)]
        (error,) = probe_links(links, KEYS, timeout_s=0.1, is_running=lambda name: True)
    assert "d0 has not reported its test read from p0" in error


def test_a_link_to_a_removed_worker_is_neither_awaited_nor_counted():
    with decode_worker("d0", {"p0": ""}) as reader:
        links = [Link(prefill_worker(name), reader) for name in ("p0", "lost")]
        assert probe_links(links, KEYS, LONG_TIMEOUT_S, lambda name: name != "lost") == [None]


def test_a_later_worker_is_refused_if_all_its_test_reads_fail():
    with pytest.raises(SetupError, match="no route"):
        check_later_worker("d1", ["no route", "reset"], is_only_decode_worker=False)


@pytest.mark.parametrize(
    ("results", "is_only_decode_worker"), [([None, "no route"], False), (["no route"], True)]
)
def test_a_worker_that_can_still_serve_is_kept_with_a_warning(
    caplog, results, is_only_decode_worker
):
    check_later_worker("d1", results, is_only_decode_worker=is_only_decode_worker)
    assert "no route" in caplog.text
