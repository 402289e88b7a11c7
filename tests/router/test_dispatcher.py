"""Failover, over real sockets, against workers that do as a script says."""

import asyncio
import contextlib
import itertools
import threading

import pytest
import zmq

from splitflash.config.load import load_config
from splitflash.messages import Abort, Hello, Job, JobOutput, Submit, WorkerStatus, decode, encode
from splitflash.router.api.errors import ApiError
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.dispatch.link import WorkerAddress
from splitflash.wire import Gatekeeper, Keys, listen

KEYS, POISON = Keys.generate(), [666]


class Counting(threading.Thread):
    """Answers 0, 1, 2... for each job and sibling. It dies of a poisoned prompt, in a moment."""

    def __init__(self, name, role="decode"):
        super().__init__(daemon=True)
        self.context, self.jobs, self.dying = zmq.Context(), [], threading.Event()
        self.gatekeeper, self.socket = (
            Gatekeeper(self.context, KEYS),
            self.context.socket(zmq.ROUTER),
        )
        self.address = WorkerAddress(name, role, 0, listen(self.socket, "127.0.0.1", None, KEYS))
        self.heard, self.extra = [], []
        self.start()

    def run(self):
        counts = {}
        while not self.dying.is_set():
            if self.gatekeeper.socket.poll(0):
                self.gatekeeper.answer()
            while self.socket.poll(10):
                self.heard += (messages := decode(self.socket.recv_multipart()[1]))
                for job in (c for m in messages if isinstance(m, Submit) for c in m.job.choices()):
                    counts[job.id] = job, len(job.output_token_ids)
            if any(job.prompt_token_ids == POISON for job, _ in counts.values()):
                break
            outputs = [
                JobOutput(id, [count], "length" if count + 1 == job.max_tokens else None)
                for id, (job, count) in counts.items()
                if count < job.max_tokens
            ]
            counts = {id: (job, count + 1) for id, (job, count) in counts.items()}
            self.socket.send_multipart([b"router", encode([WorkerStatus(), *outputs, *self.extra])])
        self.context.destroy(linger=0)


@contextlib.asynccontextmanager
async def cluster(*, replace=True, settings=None):
    workers, names, connecting = [], (f"decode-{n}" for n in itertools.count()), set()

    def add():
        workers.append(Counting(next(names)))
        connecting.add(task := asyncio.create_task(dispatcher.connect(workers[-1].address)))
        return task

    dispatcher = Dispatcher(load_config(flags=settings or {}), KEYS, lambda _: replace and add())
    try:
        assert await add()
        async with asyncio.timeout(30):
            yield dispatcher, workers
    finally:
        await dispatcher.disconnect()
        for worker in workers:
            worker.dying.set()


async def answers(ticket, count=1, after_some=lambda: None):
    tokens, ended = {}, 0
    while ended < count:
        for output in await ticket.outputs():
            tokens.setdefault(output.id, []).extend(output.token_ids)
            ended += bool(output.finish_reason)
            if output.id == "a" and output.token_ids == [5]:
                after_some()
    return tokens


def test_choices_go_on_from_the_tokens_already_sent():
    async def scenario():
        async with cluster() as (dispatcher, workers):
            ticket = dispatcher.submit([Job("a", [1], 40, siblings={"b": 1})])
            assert await answers(ticket, 2, workers[0].dying.set) == {
                id: list(range(40)) for id in "ab"
            }
            resumed = [message.job for message in workers[1].heard if isinstance(message, Submit)]
            assert [(job.id, len(job.output_token_ids) > 5, job.siblings) for job in resumed] == [
                ("a", True, {}),
                ("b", True, {}),
            ]

    asyncio.run(scenario())


def test_a_request_that_kills_workers_fails_alone_after_five_tries():
    async def scenario():
        async with cluster() as (dispatcher, workers):
            innocent = [dispatcher.submit([Job(f"job-{n}", [1], 20)]) for n in range(2)]
            poison = dispatcher.submit([Job("poison", POISON, 20)])
            innocent.append(dispatcher.submit([Job("job-2", [1], 20)]))
            with pytest.raises(ApiError, match="keep failing"):
                await answers(poison)
            for n, ticket in enumerate(innocent):
                assert await answers(ticket) == {f"job-{n}": list(range(20))}
            assert len(workers) == 6

    asyncio.run(scenario())


def test_many_suspects_all_get_their_trial():
    async def scenario():
        async with cluster(settings={"cluster.failover_timeout_s": 0.5}) as (dispatcher, workers):
            tickets = [dispatcher.submit([Job(f"job-{n}", [1], 5)]) for n in range(60)]
            poison = dispatcher.submit([Job("poison", POISON, 5)])
            for n, ticket in enumerate(tickets):
                assert await answers(ticket) == {f"job-{n}": list(range(5))}
            with pytest.raises(ApiError, match="keep failing"):
                await answers(poison)
            assert len(workers) == 6

    asyncio.run(scenario())


def test_a_worker_that_talks_nonsense_is_replaced():
    async def scenario():
        async with cluster() as (dispatcher, workers):
            ticket = dispatcher.submit([Job("a", [1], 40)])
            tokens = await answers(ticket, 1, lambda: workers[0].extra.append({"type": "Unknown"}))
            assert (tokens, len(workers)) == ({"a": list(range(40))}, 2)

    asyncio.run(scenario())


def test_an_early_hang_up_reaches_the_siblings():
    async def scenario():
        async with cluster() as (dispatcher, workers):
            dispatcher.submit([Job("a", [1], 40, siblings={"b": 1})]).close()
            while Abort("b") not in workers[0].heard:
                await asyncio.sleep(0.01)

    asyncio.run(scenario())


def test_waiting_for_a_worker_has_a_deadline():
    async def scenario():
        async with cluster(replace=False, settings={"cluster.failover_timeout_s": 0.3}) as (
            d,
            workers,
        ):
            with pytest.raises(ApiError, match="came back") as refused:
                await answers(d.submit([Job("a", [1], 500)]), 1, workers[0].dying.set)
            assert (refused.value.status, d.can_serve) == (503, False)

    asyncio.run(scenario())


def test_a_drain_that_runs_out_of_time_moves_its_streams():
    async def scenario():
        async with cluster(settings={"cluster.drain_timeout_s": 0.1}) as (dispatcher, workers):
            ticket = dispatcher.submit([Job("a", [1], 100)])
            assert await answers(ticket, 1, lambda: dispatcher.drain("decode-0")) == {
                "a": list(range(100))
            }
            assert (len(workers), dispatcher.failovers) == (2, 1)

    asyncio.run(scenario())


@pytest.mark.parametrize("stranger", ["plain", "knows the public key", "has the pair"])
def test_only_the_deployments_key_reaches_a_worker(stranger):
    worker, keys = Counting("decode-0"), KEYS if stranger == "has the pair" else Keys.generate()
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.identity = 0, b"router"
        if stranger != "plain":
            socket.curve_serverkey = KEYS.public
            socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
        socket.connect(worker.address.endpoint)
        socket.send(encode([Hello()]))
        answered = socket.poll(10_000 if stranger == "has the pair" else 500)
    worker.dying.set()
    assert bool(answered) == (stranger == "has the pair")
    assert not worker.heard or answered
