"""Stale KV must never be served as a success."""

import pytest
from msgspec.structs import replace

from splitflash.messages import Confirm, Confirmed, Fetch, Offer, PageRun, RemovePeer
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support.rig import Rig, random_prompt

PROMPT = random_prompt(70)


@pytest.fixture
def rig(tiny):
    return Rig(tiny.settings | {"scheduler.prefill_chunk": 16})


def assert_recomputed(rig, tiny, result):
    """Check that decode computed the prompt, with the draft KV that a hand-off would bring."""
    rig.finish(result)
    sound = Rig(tiny.settings).generate(result.job.prompt_token_ids, result.job.max_tokens)
    assert (result.tokens, result.trace) == (tiny.ref(result.job.prompt_token_ids, 20), sound.trace)
    assert result.prefill_stats.route == "local"


def test_finished_chunks_travel_while_later_ones_compute(rig):
    result = rig.submit(PROMPT, 5)
    rig.until(lambda: rig.pending_reads, reads=False)
    (computing,) = rig.prefill.scheduler.running
    assert computing.num_computed_tokens < len(PROMPT) / 2
    rig.finish(result)
    offers = [message for message in rig.sent if isinstance(message, Offer)]
    assert [[len(run.page_ids) for run in offer.runs] for offer in offers] == [[1, 1]] * 5


def test_pages_under_a_cancelled_read_are_not_reused(tiny):
    rig = Rig(tiny.settings | {"kv_cache.max_tokens": 8 * 16, "kv_cache.prefix_reuse": False})
    for seed in range(6):
        cancelled = rig.submit(random_prompt(40, seed), 20)
        rig.until(lambda: rig.pending_reads, reads=False)
        late = rig.pending_reads.pop()
        rig.abort(cancelled)
        prompt = random_prompt(35, seed)
        result = rig.submit(prompt, 20)
        rig.until(lambda: len(result.tokens) > 1)  # noqa: B023
        assert rig.decode.status().open_transfers == 1
        late.finish()
        assert rig.finish(result)[0].tokens == tiny.ref(prompt, 20)
        assert result.prefill_stats.route == "disaggregated"
        rig.assert_clean()


def test_a_lease_that_ran_out_is_not_trusted(tiny):
    """Prefill's pool holds one prompt, so each lease's pages are overwritten by the next."""
    rig = Rig(tiny.settings | {"prefill.kv_cache.max_tokens": 48})
    results = [rig.submit(random_prompt(40, seed), 20) for seed in range(4)]
    rig.tick()
    rig.paused.add("decode")
    for _ in results:
        for _ in range(5):
            rig.tick()
        rig.now += 31
    rig.until(lambda: rig.prefill.status().pages_in_use == 0)
    # Even if the news of each expiry is lost, the confirmation tells.
    news = [item for item in rig.inboxes["decode"] if not isinstance(item[1], Confirmed)]
    rig.inboxes["decode"].clear()
    rig.inboxes["decode"].extend(news)
    rig.paused.clear()
    for result in results:
        assert_recomputed(rig, tiny, result)
    assert sum(isinstance(message, Confirm) for message in rig.sent) == 4
    rig.assert_clean(fallbacks=4)


def test_a_long_queue_at_prefill_is_no_failure(rig):
    results = [rig.submit(random_prompt(100, seed), 3) for seed in range(8)]
    while not all(result.finish_reason for result in results):
        rig.now += 6
        rig.tick()
    assert rig.now > 60
    rig.assert_clean(fallbacks=0)


def test_a_failed_read_ends_in_a_recompute(rig, tiny):
    result = rig.submit(PROMPT, 20)
    rig.until(lambda: len(rig.pending_reads) == 2, reads=False)
    rig.pending_reads[0].failed = True
    assert_recomputed(rig, tiny, result)
    rig.assert_clean(fallbacks=1)


def test_offers_from_an_earlier_incarnation_are_ignored(rig, tiny):
    def stale(message):
        if isinstance(message, Offer):
            return [replace(message, lease=replace(message.lease, incarnation="earlier"))]
        return [message]

    rig.tamper = stale
    result = rig.submit(PROMPT, 20)
    for _ in range(30):
        rig.tick(reads=False)
    assert not rig.pending_reads and not result.outputs
    rig.now += 31
    assert_recomputed(rig, tiny, result)
    rig.assert_clean(fallbacks=1)


def test_a_restarted_prefill_worker_refuses_the_old_lease(rig, tiny):
    rig.prefill.incarnation = "second"
    assert_recomputed(rig, tiny, rig.submit(PROMPT, 20))
    rig.assert_clean(fallbacks=1)


FAULTY_OFFERS = {
    "one is lost": lambda m: [] if m.runs[0].first_index == 2 else [m],
    "one comes twice": lambda m: [m, m],
    "the last lacks its draft page": lambda m: [
        replace(m, runs=m.runs[:1]) if m.first_outputs else m
    ],
    "a page past the prompt": lambda m: [
        replace(m, runs=[*m.runs, PageRun("target", 5, [1])]) if m.first_outputs else m
    ],
}


@pytest.mark.parametrize("fault", FAULTY_OFFERS)
def test_offers_that_do_not_add_up_to_the_prompt_end_in_a_recompute(rig, tiny, fault):
    rig.tamper = lambda m: FAULTY_OFFERS[fault](m) if isinstance(m, Offer) else [m]
    assert_recomputed(rig, tiny, rig.submit(PROMPT, 20))
    rig.assert_clean(fallbacks=1)


def test_a_silent_prefill_worker_ends_in_a_recompute(rig, tiny):
    rig.paused.add("prefill")
    result = rig.submit(PROMPT, 20)
    rig.until(lambda: any(isinstance(message, Fetch) for message in rig.sent))
    rig.now += 31
    assert_recomputed(rig, tiny, result)
    rig.paused.clear()
    rig.assert_clean(fallbacks=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache.page_size": 256},
        {"speculative.window": 20, "transfer.draft_kv": "window", "speculative.page_size": 32},
        {"prefill.speculative.model": "none"},
    ],
)
def test_nixl_moves_what_plain_copies_move(tiny, settings, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    real = Rig(tiny.settings | settings, transport=NixlTransport)
    plain = Rig(tiny.settings | settings)
    for prompt in (random_prompt(300), PROMPT):
        ours = real.generate(prompt, 20)
        expected = plain.generate(prompt, 20)
        assert (ours.tokens, ours.trace) == (expected.tokens, expected.trace)
        assert ours.prefill_stats.draft_bytes == expected.prefill_stats.draft_bytes
    real.assert_clean()


def test_a_silent_peer_is_asked_for_nothing_until_it_answers_again(rig, tiny):
    rig.paused.add("prefill")
    first = rig.submit(PROMPT, 20)
    rig.tick()
    rig.now += 31
    rig.finish(first)
    assert rig.decode.status().unreachable == {"prefill"}
    assert_recomputed(rig, tiny, rig.submit(random_prompt(30), 20))  # with no time gone by
    rig.paused.clear()
    rig.until(lambda: not rig.decode.status().unreachable)
    assert rig.generate(random_prompt(31), 20).prefill_stats.route == "disaggregated"
    rig.assert_clean(fallbacks=2)


def test_answering_a_ping_is_not_enough_while_reads_hang(rig, tiny):
    results = [rig.submit(PROMPT, 20)]
    for _ in range(3):
        for _ in range(40):
            rig.tick(reads=False)
        rig.now += 31
    assert rig.decode.status().unreachable == {"prefill"}
    results.append(rig.submit(random_prompt(30), 20))
    rig.until(lambda: all(result.finish_reason for result in results), reads=False)
    rig.until(lambda: not rig.decode.status().unreachable)
    rig.assert_clean(fallbacks=2)


def test_a_peer_that_is_gone_is_waited_for_by_neither_side(rig, tiny):
    result = rig.submit(PROMPT, 20)
    rig.until(lambda: rig.pending_reads, reads=False)
    rig.tamper = lambda message: []
    rig.inboxes["decode"].append(("router", RemovePeer("prefill")))
    rig.inboxes["prefill"].append(("router", RemovePeer("decode")))
    assert_recomputed(rig, tiny, result)
    rig.assert_clean(fallbacks=1)


def test_a_read_that_never_ends_holds_only_its_own_pages(tiny):
    rig = Rig(tiny.settings | {"scheduler.prefill_chunk": 16, "kv_cache.max_tokens": 7 * 16})
    result = rig.submit(PROMPT, 20)
    rig.until(lambda: rig.pending_reads, reads=False)
    rig.pending_reads.clear()
    rig.until(lambda: rig.prefill.status().running and not rig.prefill.engine.is_busy)
    rig.tick()
    rig.now += 31
    assert_recomputed(rig, tiny, result)
    assert rig.decode.status().pages_in_use == 1

    # If even those block all work, the worker gives up, and is replaced.
    rig.submit(random_prompt(100), 2)
    rig.tick()
    rig.now += 31
    with pytest.raises(RuntimeError, match="reads that never end"):
        rig.tick()
