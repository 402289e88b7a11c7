"""A long list of prompts enters the queue as room frees, and leaves room for its neighbours."""

import asyncio
from types import SimpleNamespace

import pytest

from splitflash.messages import Job, JobOutput
from splitflash.router.dispatch import dispatcher as dispatcher_module
from splitflash.router.metrics import Metrics
from splitflash.router.protocol.errors import ApiError
from tests.support.scripted_workers import STATS, add_worker, scripted_cluster, settle

MAX_RUNNING = 64  # This is the default of `scheduler.max_running`.


def make_jobs(name, num_prompts, prompt=(1,), **fields):
    return [Job(f"{name}/{index}", list(prompt), 4, **fields) for index in range(num_prompts)]


async def finish_all(worker):
    """Finish jobs a batch at a time until no more come. Return their ids, and the most at once."""
    job_ids = []
    max_open_jobs = 0
    await settle()
    while worker.jobs:
        max_open_jobs = max(max_open_jobs, len(worker.jobs))
        for job_id in list(worker.jobs)[:MAX_RUNNING]:
            worker.finish(job_id)
            job_ids.append(job_id)
        await settle()
    return job_ids, max_open_jobs


def test_2048_prompts_keep_two_batches_on_each_worker_and_no_more():
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            jobs = make_jobs("list", 2048)
            dispatcher.submit(jobs)
            await settle()
            assert dispatcher.num_waiting == 2048 - 2 * MAX_RUNNING
            metrics = Metrics("m", dispatcher).render()
            assert b'vllm:num_requests_waiting{model_name="m"} 1920.0' in metrics
            dispatcher.submit(make_jobs("neighbour", 1))

            second_worker = await add_worker(dispatcher, "decode-1")
            await settle()
            assert len(second_worker.jobs) == 2 * MAX_RUNNING
            held_ids = set(second_worker.jobs)
            second_worker.draining = True

            job_ids, max_open_jobs = await finish_all(worker)
            assert job_ids.index("neighbour/0") == 2 * MAX_RUNNING
            assert max_open_jobs == 2 * MAX_RUNNING + 1
            for job_id in held_ids:
                second_worker.finish(job_id)
            job_ids += (await finish_all(worker))[0]
            assert sorted([*job_ids, *held_ids]) == sorted(["neighbour/0", *(j.id for j in jobs)])

    asyncio.run(scenario())


def test_prompts_that_decode_count_towards_the_lists_share():
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            dispatcher.submit(make_jobs("list", 500))
            await settle()
            for job_id in list(worker.jobs)[:MAX_RUNNING]:
                worker.emit(JobOutput(job_id, [7], prefill_stats=STATS))
            await settle()
            assert len(worker.jobs) == 2 * MAX_RUNNING

    asyncio.run(scenario())


def test_lists_leave_half_of_the_queue_to_others_and_never_overfill_it():
    async def scenario():
        async with scripted_cluster({"router.max_queue": 16}) as (dispatcher, worker):
            for name in "abc":
                dispatcher.submit(make_jobs(name, 100))
            await settle()
            assert len(worker.jobs) == 8
            for index in range(8):
                dispatcher.submit(make_jobs(f"neighbour-{index}", 1))
            with pytest.raises(ApiError) as refusal:
                dispatcher.submit(make_jobs("late", 1))
            assert refusal.value.status == 429

            job_ids, max_open_jobs = await finish_all(worker)
            assert (len(job_ids), max_open_jobs) == (308, 16)

    asyncio.run(scenario())


def test_the_list_of_the_lowest_priority_enters_first():
    async def scenario():
        async with scripted_cluster({"router.max_queue": 8}) as (dispatcher, worker):
            dispatcher.submit(make_jobs("later", 9, priority=1))
            dispatcher.submit(make_jobs("sooner", 9, priority=-1))
            job_ids, _ = await finish_all(worker)
            assert job_ids.index("sooner/8") < job_ids.index("later/3")

    asyncio.run(scenario())


def test_jobs_that_wait_for_a_worker_go_by_priority():
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            worker.kill()
            await settle()
            for priority in (1, 2, 0):
                dispatcher.submit(make_jobs(priority, 1, priority=priority))
            replacement = await add_worker(dispatcher, "decode-1")
            await settle()
            assert list(replacement.jobs) == ["0/0", "1/0", "2/0"]

    asyncio.run(scenario())


def test_long_prompts_are_sent_one_in_each_pass_of_the_loop():
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            dispatcher.submit(make_jobs("list", 5, prompt=range(20_000)))
            for num_sent in range(1, 6):
                assert len(worker.jobs) == num_sent
                await settle(1)

    asyncio.run(scenario())


def test_the_wait_to_enter_counts_as_queueing(monkeypatch):
    async def scenario():
        async with scripted_cluster({"router.max_queue": 1}) as (dispatcher, worker):
            collector = dispatcher.submit(make_jobs("list", 2))
            later = dispatcher_module.time.monotonic() + 100
            monkeypatch.setattr(dispatcher_module, "time", SimpleNamespace(monotonic=lambda: later))
            await finish_all(worker)
            first, second = await collector.get()
            assert first.prefill_stats.queue_s < 100 <= second.prefill_stats.queue_s

    asyncio.run(scenario())


@pytest.mark.parametrize("ending", ["hang-up", "shutdown"])
def test_prompts_that_have_not_entered_end_with_their_request(ending):
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            collector = dispatcher.submit(make_jobs("list", 2048))
            await settle()
            num_frames = len(worker.frames)
            if ending == "hang-up":
                dispatcher.abort_request(collector)
            else:
                dispatcher.fail_all(ApiError("Goodbye.", status=503))
                with pytest.raises(ApiError, match="Goodbye"):
                    await collector.get()
            await settle()
            assert (worker.jobs, dispatcher.num_waiting) == ({}, 0)
            assert len(worker.frames) == num_frames + 1

    asyncio.run(scenario())


def test_a_list_goes_on_after_a_failover():
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            jobs = make_jobs("list", 300)
            dispatcher.submit(jobs)
            await settle()
            worker.kill()
            await settle()
            job_ids, _ = await finish_all(await add_worker(dispatcher, "decode-1"))
            assert job_ids == [job.id for job in jobs]

    asyncio.run(scenario())


def test_a_list_fails_whole_if_no_worker_comes_back():
    async def scenario():
        async with scripted_cluster({"cluster.failover_timeout_s": 0.01}) as (dispatcher, worker):
            collector = dispatcher.submit(make_jobs("list", 300))
            worker.kill()
            with pytest.raises(ApiError, match="came back"):
                await collector.get()
            assert dispatcher.num_waiting == 0

    asyncio.run(scenario())
