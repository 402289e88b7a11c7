"""This module gives a real `Dispatcher` workers without sockets, which do as a test tells them."""

import asyncio
import contextlib
from unittest import mock

from splitflash.config.load import load_config
from splitflash.messages import Abort, JobOutput, PrefillStats, Submit, WorkerStatus
from splitflash.router.dispatch import dispatcher as dispatcher_module
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.wire import Keys

STATS = PrefillStats(route="local", cached_tokens=0, queue_s=0.0, prefill_s=0.0)


class ScriptedWorker:
    """Stands in for a `WorkerConnection`. `jobs` has the open jobs, in the order of arrival."""

    def __init__(self, address, context, keys):
        self.address = address
        self.name = address.name
        self.role = address.role
        self.status = WorkerStatus()
        self.has_answered = asyncio.Event()
        self.draining = False
        self.jobs = {}
        self.frames = []
        self.emit = None  # This passes an output to the dispatcher.
        self._killed = asyncio.Event()

    @property
    def ready(self):
        return not self.draining

    @property
    def aborted_ids(self):
        return {each.id for frame in self.frames for each in frame if isinstance(each, Abort)}

    def send(self, *messages):
        self.frames.append(messages)
        for message in messages:
            if isinstance(message, Submit):
                self.jobs[message.job.id] = message.job
            elif isinstance(message, Abort):
                self.jobs.pop(message.id, None)

    def finish(self, job_id):
        """End a job with its first token."""
        del self.jobs[job_id]
        self.emit(JobOutput(job_id, [7], "length", STATS))

    def kill(self):
        self._killed.set()

    def close(self):
        self.jobs.clear()

    async def run_until_lost(self, on_output, stall_timeout_s):
        self.emit = on_output
        self.has_answered.set()
        await self._killed.wait()
        return "it was killed"


async def add_worker(dispatcher, name, **fields):
    """Connect a worker, whose role is the start of its name. `fields` go into its address."""
    role = name.partition("-")[0]
    with mock.patch.object(dispatcher_module, "WorkerConnection", ScriptedWorker):
        await dispatcher.connect(WorkerAddress(name, role=role, pid=0, endpoint="", **fields))
    return next(worker for worker in dispatcher.workers if worker.name == name)


@contextlib.asynccontextmanager
async def scripted_cluster(settings=None, **fields):
    """Yield a dispatcher and its one worker."""
    config = load_config(flags=settings)
    dispatcher = dispatcher_module.Dispatcher(config, Keys.generate(), on_gone=lambda name: None)
    try:
        async with asyncio.timeout(120):
            yield dispatcher, await add_worker(dispatcher, "decode-0", **fields)
    finally:
        await dispatcher.disconnect()


async def settle(num_passes=20):
    """Let the event loop run all that is ready, and what that makes ready."""
    for _ in range(num_passes):
        await asyncio.sleep(0)
