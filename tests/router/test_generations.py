"""During an update, a request stays on the weights that it began with, and pairs never cross."""

import asyncio

import pytest

from splitflash.messages import AddPeer, Job, JobOutput, PeerMetadata, Submit
from splitflash.router.dispatch.profile import WorkerProfile
from splitflash.router.protocol.errors import ApiError
from tests.support.scripted_router import scripted_router
from tests.support.scripted_workers import STATS, add_worker, scripted_cluster, settle

OLD = WorkerProfile(generation=0, weights="old", max_tokens=100)
NEW_WEIGHTS = WorkerProfile(generation=1, weights="new", max_tokens=100)
NEW_DRAFTER = WorkerProfile(generation=1, weights="old", max_tokens=100)
SHORTER = WorkerProfile(generation=1, weights="old", max_tokens=20)
SETTINGS = {"cluster.drain_timeout_s": 0.01, "scheduler.max_running": 1}
SEVERAL_POLLS_S = 0.35


def make_job(job_id, max_tokens=10, **fields):
    return Job(job_id, [1, 2], max_tokens, **fields)


def run(scenario):
    async def in_a_cluster():
        async with scripted_cluster(SETTINGS, profile=OLD) as (dispatcher, old):
            await scenario(dispatcher, old)

    asyncio.run(in_a_cluster())


async def switch_to(profile, dispatcher):
    """Add a worker of the next generation, and drain the old one past its timeout."""
    new = await add_worker(dispatcher, "decode-1", profile=profile)
    dispatcher.expect_workers([profile])
    dispatcher.drain("decode-0")
    await asyncio.sleep(SEVERAL_POLLS_S)
    return new


async def error_of(collector):
    with pytest.raises(ApiError) as error:
        while True:
            await collector.get()
    assert error.value.status == 503
    return str(error.value)


def test_a_list_and_its_siblings_keep_their_worker_while_new_requests_get_the_new_weights():
    async def scenario(dispatcher, old):
        jobs = [make_job("a", siblings={"a2": 1}), *map(make_job, "bcde")]
        dispatcher.submit(jobs)
        old.emit(JobOutput("a", [7], None, STATS))
        new = await switch_to(NEW_WEIGHTS, dispatcher)
        dispatcher.submit([make_job("later")])

        old.emit(JobOutput("a2", [7], "length", STATS))
        finished = []
        while old.jobs:
            assert old in dispatcher.workers
            finished.append(next(iter(old.jobs)))
            old.finish(finished[-1])
            await settle()
        assert finished == list("abcde")
        assert list(new.jobs) == ["later"]
        await asyncio.sleep(SEVERAL_POLLS_S)
        assert dispatcher.workers == [new]

    run(scenario)


@pytest.mark.parametrize(("profile", "moves"), [(NEW_DRAFTER, True), (SHORTER, False)])
def test_at_the_drain_timeout_an_answer_moves_to_the_same_weights_if_it_fits(profile, moves):
    async def scenario(dispatcher, old):
        dispatcher.submit([make_job("a", max_tokens=50)])
        old.emit(JobOutput("a", [7], None, STATS))
        new = await switch_to(profile, dispatcher)
        assert [job.output_token_ids for job in new.jobs.values()] == [[7]] * moves
        assert (old in dispatcher.workers) != moves

    run(scenario)


def test_when_the_last_old_worker_dies_only_a_request_without_tokens_begins_again():
    async def scenario(dispatcher, old):
        begun = dispatcher.submit([make_job("begun")])
        half_done = dispatcher.submit([make_job("first"), make_job("second")])
        dispatcher.submit([make_job("queued")])
        await settle()
        old.emit(JobOutput("begun", [7], None, STATS))
        old.finish("first")
        new = await switch_to(NEW_WEIGHTS, dispatcher)
        old.kill()
        assert "other weights" in await error_of(begun)
        assert "other weights" in await error_of(half_done)
        assert list(new.jobs) == ["queued"]

    run(scenario)


def test_an_answer_fails_over_to_a_draining_worker_with_its_weights():
    async def scenario(dispatcher, old):
        dispatcher.submit([make_job("a")])
        old.emit(JobOutput("a", [7], None, STATS))
        spare = await add_worker(dispatcher, "decode-spare", profile=OLD)
        dispatcher.drain("decode-0")
        dispatcher.drain("decode-spare")
        new = await switch_to(NEW_WEIGHTS, dispatcher)
        old.kill()
        await settle()
        assert (list(spare.jobs), list(new.jobs)) == (["a"], [])

    run(scenario)


def test_an_answer_waits_for_the_replacement_of_an_old_worker_that_is_still_wanted():
    async def scenario(dispatcher, old):
        dispatcher.submit([make_job("a")])
        old.emit(JobOutput("a", [7], None, STATS))
        new = await add_worker(dispatcher, "decode-1", profile=NEW_WEIGHTS)
        dispatcher.expect_workers([OLD, NEW_WEIGHTS])
        old.kill()
        await asyncio.sleep(SEVERAL_POLLS_S)
        replacement = await add_worker(dispatcher, "decode-2", profile=OLD)
        await settle()
        assert (list(replacement.jobs), list(new.jobs)) == (["a"], [])

    run(scenario)


def test_a_request_that_was_checked_against_the_old_length_never_reaches_a_shorter_worker():
    async def scenario(dispatcher, old):
        new = await switch_to(SHORTER, dispatcher)
        assert "max_model_len" in await error_of(dispatcher.submit([make_job("a", max_tokens=19)]))
        dispatcher.submit([make_job("b", max_tokens=18)])
        assert list(new.jobs) == ["b"]

    run(scenario)


def test_a_request_with_only_a_ceiling_gets_the_length_that_an_update_has_left():
    async def scenario(dispatcher, old):
        # This is an update with a pause. The new workers' length is known once they have loaded.
        dispatcher.expect_workers([WorkerProfile(generation=1)])
        dispatcher.drain("decode-0")
        await asyncio.sleep(SEVERAL_POLLS_S)
        dispatcher.submit([make_job("a", max_tokens=98)], may_shorten=True)
        too_long = dispatcher.submit([Job("b", [1] * 20, 80)], may_shorten=True)

        dispatcher.expect_workers([SHORTER])
        new = await add_worker(dispatcher, "decode-1", profile=SHORTER)
        assert "max_model_len" in await error_of(too_long)
        await settle()
        assert {job.id: job.max_tokens for job in new.jobs.values()} == {"a": 18}

    run(scenario)


def test_a_client_that_has_set_no_exact_max_tokens_has_only_a_ceiling(tiny, tmp_path):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    with scripted_router(tiny.model, tmp_path) as router:
        router.server.expect_workers([WorkerProfile(max_tokens=100)])
        for route, limit in [("/v1/chat/completions", {}), ("/v1/messages", {"max_tokens": 500})]:
            router.job_for(route, chat | limit)
            assert len(router.jobs[-1].prompt_token_ids) + router.jobs[-1].max_tokens == 100
        assert router.job_for("/v1/chat/completions", chat | {"max_tokens": 500})[1] == 500


def test_a_list_does_not_begin_on_a_prefill_worker_that_has_outlived_its_decode_workers():
    async def scenario(dispatcher, old):
        old_prefill = await add_worker(dispatcher, "prefill-0", profile=OLD)
        new = await switch_to(NEW_WEIGHTS, dispatcher)
        dispatcher.submit([make_job(job_id, max_tokens=1) for job_id in "abc"])
        assert (list(old_prefill.jobs), list(new.jobs)) == ([], ["a"])

    run(scenario)


def test_a_decode_worker_hears_only_of_the_prefill_workers_of_its_generation():
    async def scenario(dispatcher, old):
        new = await add_worker(dispatcher, "decode-1", profile=NEW_DRAFTER)
        for name, profile in [("prefill-0", OLD), ("prefill-1", NEW_DRAFTER)]:
            metadata = PeerMetadata(name, "", 0, {}, [])
            await add_worker(dispatcher, name, profile=profile, peer_metadata=metadata)
        for index in range(7):
            dispatcher.submit([make_job(str(index))])

        for worker, peer_name in [(old, "prefill-0"), (new, "prefill-1")]:
            messages = [message for frame in worker.frames for message in frame]
            introduced = [each.peer_metadata.name for each in messages if isinstance(each, AddPeer)]
            assert introduced == [peer_name]
            assert {each.prefill_worker for each in messages if isinstance(each, Submit)} == {
                peer_name
            }

    run(scenario)
