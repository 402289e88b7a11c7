"""Failover is tested over real sockets, against fake workers that count instead of generating."""

import asyncio
import contextlib
import threading

import pytest
import zmq

from splitflash.config.load import load_config
from splitflash.messages import Abort, Hello, Job, JobOutput, Submit, WorkerStatus, decode, encode
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.protocol.errors import ApiError
from splitflash.wire import Gatekeeper, Keys, listen

KEYS = Keys.generate()
POISONED_PROMPT = [666]
NUM_WORKERS_THAT_POISON_KILLS = 5


class FakeWorker(threading.Thread):
    """Answers every choice with the tokens 0, 1, 2 and so on. A poisoned prompt kills it."""

    def __init__(self, name):
        super().__init__(daemon=True)
        self.received = []
        self.extra_messages = []  # These are sent with every step.
        self._killed = threading.Event()
        self._jobs = {}
        self._next_tokens = {}
        self._context = zmq.Context()
        self._gatekeeper = Gatekeeper(self._context, KEYS)
        self._socket = self._context.socket(zmq.ROUTER)
        endpoint = listen(self._socket, "127.0.0.1", None, KEYS)
        self.address = WorkerAddress(name, role="decode", pid=0, endpoint=endpoint)
        self.start()

    def kill(self):
        self._killed.set()

    def run(self):
        while not self._killed.is_set():
            self._receive()
            if any(job.prompt_token_ids == POISONED_PROMPT for job in self._jobs.values()):
                break
            messages = [WorkerStatus(), *self._step(), *self.extra_messages]
            self._socket.send_multipart([b"router", encode(messages)])
        self._context.destroy(linger=0)

    def _receive(self):
        if self._gatekeeper.socket.poll(0):
            self._gatekeeper.answer()
        while self._socket.poll(10):
            _, frame = self._socket.recv_multipart()
            for message in decode(frame):
                self.received.append(message)
                if isinstance(message, Submit):
                    for job in message.job.choices():
                        self._jobs[job.id] = job
                        self._next_tokens[job.id] = len(job.output_token_ids)

    def _step(self):
        outputs = []
        for job in self._jobs.values():
            token = self._next_tokens[job.id]
            if token < job.max_tokens:
                is_last = token + 1 == job.max_tokens
                outputs.append(JobOutput(job.id, [token], "length" if is_last else None))
                self._next_tokens[job.id] += 1
        return outputs


@contextlib.asynccontextmanager
async def fake_cluster(settings=None, replace_lost_workers=True):
    """Yield a dispatcher with one worker, and the list of all workers that were ever started."""
    workers = []
    connecting = []

    def start_worker():
        workers.append(FakeWorker(f"decode-{len(workers)}"))
        connecting.append(asyncio.create_task(dispatcher.connect(workers[-1].address)))

    def on_gone(name):
        if replace_lost_workers:
            start_worker()

    dispatcher = Dispatcher(load_config(flags=settings), KEYS, on_gone)
    try:
        start_worker()
        assert await connecting[0]
        async with asyncio.timeout(30):
            yield dispatcher, workers
    finally:
        await dispatcher.disconnect()
        for worker in workers:
            worker.kill()


def make_job(job_id, max_tokens, prompt=(1,), **fields):
    return Job(job_id, prompt_token_ids=list(prompt), max_tokens=max_tokens, **fields)


async def collect_tokens(collector, num_choices=1, midway=lambda: None):
    """Return each choice's tokens by job id. `midway` is called when job "a" gets the token 5."""
    tokens = {}
    num_finished = 0
    while num_finished < num_choices:
        for output in await collector.get():
            tokens.setdefault(output.id, []).extend(output.token_ids)
            if output.finish_reason:
                num_finished += 1
            if output.id == "a" and output.token_ids == [5]:
                midway()
    return tokens


def test_choices_resume_from_the_tokens_already_sent():
    async def scenario():
        async with fake_cluster() as (dispatcher, workers):
            collector = dispatcher.submit([make_job("a", 40, siblings={"b": 1})])
            tokens = await collect_tokens(collector, num_choices=2, midway=workers[0].kill)
            assert tokens == {"a": list(range(40)), "b": list(range(40))}

            resumed = [each.job for each in workers[1].received if isinstance(each, Submit)]
            assert [job.id for job in resumed] == ["a", "b"]
            for job in resumed:
                assert len(job.output_token_ids) > 5
                assert job.siblings == {}

    asyncio.run(scenario())


def test_a_request_that_kills_workers_fails_alone():
    async def scenario():
        async with fake_cluster() as (dispatcher, workers):
            collectors = {}
            for job_id in ("first", "second", "poisoned", "last"):
                prompt = POISONED_PROMPT if job_id == "poisoned" else [1]
                collectors[job_id] = dispatcher.submit([make_job(job_id, 20, prompt)])

            with pytest.raises(ApiError, match="keep failing"):
                await collect_tokens(collectors.pop("poisoned"))
            for job_id, collector in collectors.items():
                assert await collect_tokens(collector) == {job_id: list(range(20))}
            assert len(workers) == NUM_WORKERS_THAT_POISON_KILLS + 1

    asyncio.run(scenario())


def test_suspects_do_not_time_out_while_they_wait_their_turn():
    async def scenario():
        async with fake_cluster({"cluster.failover_timeout_s": 0.5}) as (dispatcher, workers):
            job_ids = [f"job-{index}" for index in range(60)]
            collectors = [dispatcher.submit([make_job(job_id, 5)]) for job_id in job_ids]
            poisoned = dispatcher.submit([make_job("poisoned", 5, POISONED_PROMPT)])

            for job_id, collector in zip(job_ids, collectors, strict=True):
                assert await collect_tokens(collector) == {job_id: list(range(5))}
            with pytest.raises(ApiError, match="keep failing"):
                await collect_tokens(poisoned)
            assert len(workers) == NUM_WORKERS_THAT_POISON_KILLS + 1

    asyncio.run(scenario())


def test_a_worker_that_sends_an_unknown_message_is_replaced():
    async def scenario():
        async with fake_cluster() as (dispatcher, workers):

            def send_unknown_message():
                workers[0].extra_messages.append({"type": "Unknown"})

            collector = dispatcher.submit([make_job("a", 40)])
            tokens = await collect_tokens(collector, midway=send_unknown_message)
            assert tokens == {"a": list(range(40))}
            assert len(workers) == 2

    asyncio.run(scenario())


def test_an_abort_before_the_first_token_reaches_the_siblings():
    async def scenario():
        async with fake_cluster() as (dispatcher, workers):
            dispatcher.submit([make_job("a", 40, siblings={"b": 1})])
            dispatcher.abort("a")
            while Abort("b") not in workers[0].received:
                await asyncio.sleep(0.01)
            aborts = [each for each in workers[0].received if isinstance(each, Abort)]
            assert aborts == [Abort("a"), Abort("b")]

    asyncio.run(scenario())


def test_waiting_for_a_worker_has_a_deadline():
    async def scenario():
        settings = {"cluster.failover_timeout_s": 0.3}
        async with fake_cluster(settings, replace_lost_workers=False) as (dispatcher, workers):
            collector = dispatcher.submit([make_job("a", 500)])
            with pytest.raises(ApiError, match="came back") as refusal:
                await collect_tokens(collector, midway=workers[0].kill)
            assert refusal.value.status == 503
            assert not dispatcher.can_serve

    asyncio.run(scenario())


def test_a_drain_that_runs_out_of_time_moves_its_jobs():
    async def scenario():
        settings = {"cluster.drain_timeout_s": 0.1}
        async with fake_cluster(settings, replace_lost_workers=False) as (dispatcher, workers):
            collector = dispatcher.submit([make_job("a", 100)])
            workers.append(FakeWorker("decode-1"))
            assert await dispatcher.connect(workers[1].address)
            tokens = await collect_tokens(collector, midway=lambda: dispatcher.drain("decode-0"))
            assert tokens == {"a": list(range(100))}
            assert dispatcher.num_failovers == 1

    asyncio.run(scenario())


@pytest.mark.parametrize("client", ["has no key", "knows the public key", "has the key pair"])
def test_only_the_deployments_key_pair_reaches_a_worker(client):
    is_trusted = client == "has the key pair"
    client_keys = KEYS if is_trusted else Keys.generate()
    worker = FakeWorker("decode-0")
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.identity = b"router"
        if client != "has no key":
            socket.curve_serverkey = KEYS.public
            socket.curve_publickey = client_keys.public
            socket.curve_secretkey = client_keys.secret
        socket.connect(worker.address.endpoint)
        socket.send(encode([Hello()]))
        was_answered = bool(socket.poll(10_000 if is_trusted else 500))
    worker.kill()
    assert was_answered == is_trusted
    if not is_trusted:
        assert worker.received == []
