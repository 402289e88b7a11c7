"""This module sends jobs to workers, and sees each job through, whatever becomes of its worker.

When a worker is lost, its jobs resume on another from the tokens that they already have.

One of those jobs may be what killed the worker, and would kill the next one too. So a job that
loses two workers without a token in between becomes a suspect. Suspects run in ever smaller groups,
and a job is failed only once a worker has died with that job as the only suspect.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

import zmq.asyncio
from msgspec.structs import replace

from splitflash.config.schema import Config
from splitflash.messages import Abort, Job, JobOutput, Submit
from splitflash.router.dispatch.collector import OutputCollector
from splitflash.router.dispatch.connection import WorkerAddress, WorkerConnection
from splitflash.router.dispatch.registry import Assignment, WorkerRegistry
from splitflash.router.protocol.errors import ApiError
from splitflash.wire import Keys

log = logging.getLogger(__name__)

# This maps a job's crashes in a row to how many suspects may run at once, while it is one of them.
_MAX_RUNNING_SUSPECTS = {2: 16, 3: 4, 4: 1}
_MAX_CRASHES_IN_A_ROW = 5
_MAX_CRASHES = 16  # This also ends a job that gains a few tokens between crashes.
_POLL_INTERVAL_S = 0.1


@dataclass(eq=False)
class _JobState:
    """Tracks one choice's job until it ends.

    A sibling is not sent on its own. It gets its first choice's assignment with the first token.
    """

    job: Job
    collector: OutputCollector
    assignment: Assignment | None = None
    output_token_ids: list[int] = field(default_factory=list)
    # These tokens count towards the prefill worker's load, until the first output comes.
    num_pending_prompt_tokens: int = 0
    has_moved: bool = False
    num_crashes_in_a_row: int = 0
    num_crashes: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.num_crashes_in_a_row in _MAX_RUNNING_SUSPECTS


class Dispatcher:
    """Owns the connections to all workers. It must be used from one event loop.

    `on_gone` is called with the name of each worker that is lost, or has finished draining.
    """

    def __init__(self, config: Config, keys: Keys, on_gone: Callable[[str], object]) -> None:
        self.num_failovers = 0
        self._config = config
        self._keys = keys
        self._on_gone = on_gone
        self._context = zmq.asyncio.Context()
        self._registry = WorkerRegistry(config)
        self._jobs: dict[str, _JobState] = {}
        self._queued_job_ids: set[str] = set()  # These prompts have no token yet.
        self._unassigned_deadlines: dict[_JobState, float] = {}  # These jobs wait for a worker.
        self._running_suspects: set[_JobState] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._connection_tasks: dict[WorkerConnection, asyncio.Task[None]] = {}

    @property
    def workers(self) -> list[WorkerConnection]:
        """These are the registered workers, prefill workers first."""
        return sorted(self._registry.loads, key=lambda worker: worker.role != "prefill")

    @property
    def can_serve(self) -> bool:
        return bool(self._registry.ready_workers("decode"))

    # Adding and removing workers

    async def connect(self, address: WorkerAddress) -> bool:
        """Connect to a worker, and return whether it answered before it was given up as lost."""
        worker = WorkerConnection(address, self._context, self._keys)
        running = self._spawn(self._run_connection(worker))
        self._connection_tasks[worker] = running
        answered = asyncio.create_task(worker.has_answered.wait())
        await asyncio.wait([running, answered], return_when=asyncio.FIRST_COMPLETED)
        answered.cancel()
        if running.done():
            return False
        self._registry.add(worker)
        self._dispatch_unassigned()
        return True

    def drain(self, name: str) -> None:
        """Send a worker no new job. Those still on it after the drain timeout move to others."""
        for worker in self._registry.loads:
            if worker.name == name and not worker.draining:
                worker.draining = True
                self._spawn(self._remove_when_drained(worker))

    async def disconnect(self) -> None:
        """Close every connection. The dispatcher cannot be used after this."""
        for task in self._tasks:
            task.cancel()
        for worker in self._connection_tasks:
            worker.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._context.destroy(linger=0)

    async def _run_connection(self, worker: WorkerConnection) -> None:
        stall_timeout_s = self._config.cluster.stall_timeout_s
        try:
            reason = await worker.run_until_lost(self._on_output, stall_timeout_s)
            log.error("%s is lost: %s", worker.name, reason)
        except Exception:
            log.exception("%s is lost: its messages make no sense", worker.name)
        self._remove_worker(worker, crashed=True)

    async def _remove_when_drained(self, worker: WorkerConnection) -> None:
        deadline = time.monotonic() + self._config.cluster.drain_timeout_s
        while worker in self._registry.loads:
            load = self._registry.loads[worker]
            is_idle = load.num_open_jobs == 0 and load.num_pending_prompt_tokens == 0
            if is_idle or time.monotonic() > deadline:
                log.info("%s has drained", worker.name)
                self._remove_worker(worker, crashed=False)
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _remove_worker(self, worker: WorkerConnection, *, crashed: bool) -> None:
        """Forget a worker, and move the jobs that it owned to other workers."""
        orphans = [
            state
            for state in self._jobs.values()
            if state.assignment and state.assignment.owner is worker
        ]
        if crashed:
            # If suspects ran on the worker, the crash is counted against them alone.
            for state in self._running_suspects.intersection(orphans) or orphans:
                state.num_crashes_in_a_row += 1
                state.num_crashes += 1
        for state in orphans:
            self._unassign(state)

        if worker in self._registry.loads:
            self._registry.remove(worker)
        self._connection_tasks.pop(worker).cancel()
        worker.close()  # A late output from it would repeat a token of a job that has moved.
        self._on_gone(worker.name)

        for state in orphans:
            self._fail_over(state)
        self._dispatch_unassigned()

    def _fail_over(self, state: _JobState) -> None:
        """Queue a job whose worker is gone, unless too many workers have crashed under it."""
        if state.num_crashes_in_a_row >= _MAX_CRASHES_IN_A_ROW or state.num_crashes >= _MAX_CRASHES:
            log.error("[%s] is given up: workers keep dying under it", state.job.id)
            self._fail(state, ApiError("Workers keep failing on this request.", status=500))
            return
        log.info("[%s] moves on after %d tokens", state.job.id, len(state.output_token_ids))
        self.num_failovers += 1
        state.has_moved = True
        self._wait_for_worker(state)

    # Starting and ending jobs

    def check_queue_has_room(self) -> None:
        """Raise a 429 if `router.max_queue` prompts are waiting for their first token."""
        if len(self._queued_job_ids) >= self._config.router.max_queue:
            raise ApiError("The queue is full. Try again shortly.", status=429)

    def submit(self, jobs: list[Job]) -> OutputCollector:
        """Start one request's jobs. The outputs of all their choices go to the collector."""
        self.check_queue_has_room()
        collector = OutputCollector()
        for job in jobs:
            for choice_job in job.choices():
                self._jobs[choice_job.id] = _JobState(choice_job, collector)
            self._queued_job_ids.add(job.id)
            state = self._jobs[job.id]
            if not self._try_dispatch(state):
                self._wait_for_worker(state)
        return collector

    def abort(self, job_id: str) -> None:
        """Stop one choice's job. This does nothing if the job has already ended."""
        state = self._jobs.get(job_id)
        if state is None:
            return
        if state.assignment:
            state.assignment.owner.send(Abort(job_id))
            if not state.output_token_ids:
                # The worker may have forked the siblings, with their first tokens still on the way.
                for sibling_id in state.job.siblings:
                    state.assignment.owner.send(Abort(sibling_id))
        self._forget(state)

    def fail_all(self, error: ApiError) -> None:
        """End every open request with this error."""
        for state in self._jobs.values():
            state.collector.fail(error)

    def _try_dispatch(self, state: _JobState) -> bool:
        """Send a job to a worker, and return whether one could take it."""
        if state.is_suspect and not self._has_room_for_suspect(state):
            return False
        job = state.job
        if state.output_token_ids:
            # After the first token, each sibling is a job of its own, and moves by itself.
            job = replace(job, output_token_ids=state.output_token_ids, siblings={})
        # A suspect stays off the prefill workers, so that it can kill only its owner.
        assignment = self._registry.assign(job, force_local_prefill=state.is_suspect)
        if assignment is None:
            return False

        if state.is_suspect:
            self._running_suspects.add(state)
        num_tokens_to_prefill = len(job.prompt_token_ids) + len(job.output_token_ids)
        state.assignment = assignment
        state.num_pending_prompt_tokens = num_tokens_to_prefill
        loads = self._registry.loads
        loads[assignment.owner].num_open_jobs += 1
        loads[assignment.prefill_worker].num_pending_prompt_tokens += num_tokens_to_prefill

        peer_name = assignment.prefill_worker.name if assignment.is_disaggregated else None
        assignment.owner.send(Submit(job, prefill_worker=peer_name, is_failover=state.has_moved))
        return True

    def _has_room_for_suspect(self, state: _JobState) -> bool:
        suspects = [state, *self._running_suspects]
        limit = min(_MAX_RUNNING_SUSPECTS[suspect.num_crashes_in_a_row] for suspect in suspects)
        return len(suspects) <= limit

    def _on_output(self, output: JobOutput) -> None:
        state = self._jobs.get(output.id)
        if state is None:  # The job was aborted while this output was on its way.
            return
        if state.num_pending_prompt_tokens:
            self._on_prefill_done(state)
        state.output_token_ids += output.token_ids
        state.collector.put(output)
        if output.finish_reason:
            self._forget(state)

    def _on_prefill_done(self, state: _JobState) -> None:
        """Handle a job's first output from its present worker, which has survived the prompt."""
        assert state.assignment
        if not state.output_token_ids:
            for sibling_id in state.job.siblings:
                if sibling := self._jobs.get(sibling_id):
                    sibling.assignment = state.assignment
                    self._registry.loads[state.assignment.owner].num_open_jobs += 1
        self._queued_job_ids.discard(state.job.id)
        self._end_prefill(state)
        state.num_crashes_in_a_row = 0

    def _fail(self, state: _JobState, error: ApiError) -> None:
        state.collector.fail(error)
        self._forget(state)

    def _forget(self, state: _JobState) -> None:
        self._unassign(state)
        self._queued_job_ids.discard(state.job.id)
        self._unassigned_deadlines.pop(state, None)
        del self._jobs[state.job.id]

    def _unassign(self, state: _JobState) -> None:
        """Take a job off its workers' loads."""
        if state.assignment:
            self._end_prefill(state)
            self._registry.loads[state.assignment.owner].num_open_jobs -= 1
            state.assignment = None

    def _end_prefill(self, state: _JobState) -> None:
        """Take a job's prompt off its prefill worker's load, and let the next suspect run."""
        assert state.assignment
        # The prefill worker may have been removed since the job was sent.
        if load := self._registry.loads.get(state.assignment.prefill_worker):
            load.num_pending_prompt_tokens -= state.num_pending_prompt_tokens
        state.num_pending_prompt_tokens = 0
        if state in self._running_suspects:
            self._running_suspects.remove(state)
            asyncio.get_running_loop().call_soon(self._dispatch_unassigned)

    # Jobs that wait for a worker

    def _wait_for_worker(self, state: _JobState) -> None:
        if not self._unassigned_deadlines:
            self._spawn(self._expire_unassigned())
        deadline = time.monotonic() + self._config.cluster.failover_timeout_s
        self._unassigned_deadlines[state] = deadline

    def _dispatch_unassigned(self) -> None:
        for state in list(self._unassigned_deadlines):
            if self._try_dispatch(state):
                del self._unassigned_deadlines[state]

    async def _expire_unassigned(self) -> None:
        """Fail the jobs that have waited too long, oldest first. This ends when none waits."""
        while self._unassigned_deadlines:
            state, deadline = next(iter(self._unassigned_deadlines.items()))
            # A job that waits although a worker is ready is a suspect, whose turn will come.
            if time.monotonic() > deadline and not self.can_serve:
                self._fail(state, ApiError("No decode worker came back in time.", status=503))
            else:
                await asyncio.sleep(_POLL_INTERVAL_S)

    def _spawn(self, coroutine: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        """Start a task that `disconnect` will cancel."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
