"""A decode worker makes test reads while it serves, and waits for none of them without end."""

import pytest

from splitflash.messages import AddPeer, Probe, ProbeResult, RemovePeer
from tests.support.rig import Rig, random_prompt

TIMEOUT_S = 10


@pytest.fixture
def rig(tiny):
    """Give a rig whose decode worker has begun to probe a prefill worker that it has not met."""
    rig = Rig(tiny.settings)
    rig.removed = []
    rig.decode.receive("router", RemovePeer("prefill"))
    rig.decode.transport.remove_peer = lambda peer: rig.removed.append(peer.name)
    # The rig has an inbox only for each worker, so the router stands in for the supervisor.
    rig.decode.receive("router", Probe(rig.prefill.peer_metadata(), TIMEOUT_S))
    rig.tick(reads=False)
    return rig


def results(rig):
    return [message for message in rig.sent if isinstance(message, ProbeResult)]


def introduce(rig):
    rig.decode.receive("router", AddPeer(rig.prefill.peer_metadata(), endpoint=""))


def test_streams_go_on_while_a_test_read_is_open(rig):
    result = rig.submit(random_prompt(20), 10, local=True)
    rig.until(lambda: result.finish_reason, reads=False)
    assert len(rig.pending_reads) == 1
    assert results(rig) == []

    rig.until(lambda: results(rig))
    assert results(rig) == [ProbeResult("prefill")]
    introduce(rig)
    rig.now += 100 * TIMEOUT_S
    assert rig.generate(random_prompt(30), 3).prefill_stats.route == "disaggregated"
    rig.assert_clean()


def test_a_failed_test_read_is_reported_and_its_peer_avoided_until_one_passes(rig):
    rig.paused.add("prefill")
    rig.pending_reads[0].failed = True
    rig.until(lambda: results(rig))
    assert "the read failed" in results(rig)[0].error
    introduce(rig)
    assert rig.decode.status().unreachable == {"prefill"}

    rig.paused.clear()
    rig.now += 1
    rig.until(lambda: not rig.decode.status().unreachable)


def test_a_test_read_that_hangs_is_reported_at_its_deadline(rig):
    rig.now += TIMEOUT_S - 1
    rig.tick(reads=False)
    assert results(rig) == []
    rig.now += 1
    rig.tick(reads=False)
    assert "no answer in 10 s" in results(rig)[0].error


def test_a_link_that_is_too_slow_to_be_timed_stays_in_use(rig):
    rig.until(lambda: results(rig))
    introduce(rig)
    rig.decode.receive("router", Probe(rig.prefill.peer_metadata(), TIMEOUT_S, is_timed=True))
    rig.tick(reads=False)
    rig.now += TIMEOUT_S
    rig.tick(reads=False)
    assert not rig.decode.status().unreachable
    assert "MiB have not arrived in 10 s" in results(rig)[1].error
    assert rig.generate(random_prompt(30), 3).prefill_stats.route == "disaggregated"


def test_a_peer_that_never_becomes_ready_is_forgotten(rig):
    for _ in range(5):
        rig.now += TIMEOUT_S
        rig.tick(reads=False)
    assert rig.removed == ["prefill"]
    assert not rig.decode.status().unreachable


def test_test_reads_that_never_end_are_few_and_do_not_keep_a_peer_unreachable(rig):
    introduce(rig)
    for _ in range(100):
        rig.now += 30
        rig.tick(reads=False)
    assert rig.decode.status().unreachable == {"prefill"}
    assert 3 < len(rig.pending_reads) < 10

    rig.pending_reads.clear()
    rig.now += 10_000
    rig.until(lambda: not rig.decode.status().unreachable)
