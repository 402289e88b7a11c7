"""This module sends jobs to workers, and sees each job through, whatever becomes of its worker.

When a worker is lost, its jobs resume on another from the tokens that they already have.
During an update, that is only ever a worker with the weights on which their request began.

One of those jobs may be what killed the worker, and would kill the next one too. So a job that
loses two workers without a token in between becomes a suspect. Suspects run in ever smaller groups,
and a job is failed only once a worker has died with that job as the only suspect.
"""

import asyncio
import logging
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, field

import zmq.asyncio
from msgspec.structs import replace

from splitflash.config.schema import Config
from splitflash.messages import Abort, Job, JobOutput, Submit
from splitflash.router.dispatch.collector import OutputCollector
from splitflash.router.dispatch.connection import WorkerAddress, WorkerConnection
from splitflash.router.dispatch.profile import Requirements, WorkerProfile
from splitflash.router.dispatch.prompt_queue import OpenRequest, OutputLimit, PromptQueue
from splitflash.router.dispatch.registry import Assignment, WorkerRegistry
from splitflash.router.protocol.errors import ApiError
from splitflash.wire import Keys

log = logging.getLogger(__name__)

# This maps a job's crashes in a row to how many suspects may run at once, while it is one of them.
_MAX_RUNNING_SUSPECTS = {2: 16, 3: 4, 4: 1}
_MAX_CRASHES_IN_A_ROW = 5
_MAX_CRASHES = 16  # This also ends a job that gains a few tokens between crashes.
_POLL_INTERVAL_S = 0.1
# Waiting jobs are sent in portions of about this much work, one in each pass of the event loop.
# The unit is the work of hashing and encoding one token of a prompt.
_WORK_PER_PASS = 16_384
_WORK_PER_JOB = 512
_WORK_PER_SIBLING = 32


@dataclass(eq=False)
class _JobState:
    """Tracks one choice's job until it ends.

    A sibling is not sent on its own. It gets its first choice's assignment with the first token.
    """

    job: Job
    request: OpenRequest
    assignment: Assignment | None = None
    output_token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    # This runs from the request's submission until the job went to its present worker.
    router_queue_s: float = 0.0
    # These tokens count towards the prefill worker's load, until the first output comes.
    num_pending_prompt_tokens: int = 0
    has_moved: bool = False
    num_crashes_in_a_row: int = 0
    num_crashes: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.num_crashes_in_a_row in _MAX_RUNNING_SUSPECTS

    @property
    def work_to_send(self) -> int:
        num_tokens = len(self.job.prompt_token_ids) + len(self.output_token_ids)
        return _WORK_PER_JOB + _WORK_PER_SIBLING * len(self.job.siblings) + num_tokens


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
        self._requests: dict[OutputCollector, OpenRequest] = {}
        self._queue = PromptQueue(config.router.max_queue)
        self._is_dispatch_scheduled = False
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

    @property
    def num_waiting(self) -> int:
        """This many jobs wait in the router, so that no worker's status counts them."""
        return self._queue.num_waiting + len(self._unassigned_deadlines)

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
        self._schedule_dispatch()
        return True

    def drain(self, name: str) -> None:
        """Send a worker no new request. Jobs still on it after the drain timeout move to others.

        It stays for as long as it takes, if a request needs it and no ready worker would do.
        """
        for worker in self._registry.loads:
            if worker.name == name and not worker.draining:
                worker.draining = True
                self._spawn(self._remove_when_drained(worker))

    def expect_workers(self, profiles: list[WorkerProfile]) -> None:
        """Say which kinds of decode worker are kept running. No job waits for any other kind."""
        self._registry.expected_profiles = profiles
        self._schedule_dispatch()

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
            if (is_idle or time.monotonic() > deadline) and not self._is_needed(worker):
                log.info("%s has drained", worker.name)
                self._remove_worker(worker, crashed=False)
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _is_needed(self, worker: WorkerConnection) -> bool:
        """Tell whether an open request depends on a draining worker, as no ready one suits it."""
        all_requirements = {request.requirements for request in self._requests.values()}
        return any(worker in self._registry.decode_workers_for(each) for each in all_requirements)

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
        for request in {state.request for state in orphans}:
            self._release_weights(request)

        if worker in self._registry.loads:
            self._registry.remove(worker)
        self._connection_tasks.pop(worker).cancel()
        worker.close()  # A late output from it would repeat a token of a job that has moved.
        self._on_gone(worker.name)

        for state in orphans:
            if state.job.id in self._jobs:  # Its request may have failed with an earlier orphan.
                self._fail_over(state)
        self._schedule_dispatch()

    def _release_weights(self, request: OpenRequest) -> None:
        """Let a request begin again on any weights, if nothing of it is computed or under way."""
        is_on_a_worker = any(self._jobs[job_id].assignment for job_id in request.open_job_ids)
        if not request.num_output_tokens and not is_on_a_worker:
            request.requirements = Requirements(request.requirements.num_tokens)

    def _fail_over(self, state: _JobState) -> None:
        """Queue a job whose worker is gone, unless too many workers have crashed under it."""
        if state.num_crashes_in_a_row >= _MAX_CRASHES_IN_A_ROW or state.num_crashes >= _MAX_CRASHES:
            log.error("[%s] is given up: workers keep dying under it", state.job.id)
            self._fail(state.request, ApiError("Workers keep failing on this request.", status=500))
            return
        log.info("[%s] moves on after %d tokens", state.job.id, len(state.output_token_ids))
        self.num_failovers += 1
        state.has_moved = True
        self._wait_for_worker(state)

    # Starting and ending jobs

    def check_queue_has_room(self) -> None:
        """Raise a 429 if `router.max_queue` prompts are waiting for their first token."""
        if self._queue.is_full:
            raise ApiError("The queue is full. Try again shortly.", status=429)

    def submit(
        self, jobs: list[Job], output_limit: OutputLimit | None = None, *, may_shorten: bool = False
    ) -> OutputCollector:
        """Start one request. The outputs of all its choices go to the collector.

        The first job enters the queue now, and the others as room frees. `may_shorten` says that
        `max_tokens` is only a ceiling, which gives way if an update has lowered max_model_len.
        """
        self.check_queue_has_room()
        num_tokens = max(len(job.prompt_token_ids) + job.max_tokens for job in jobs)
        min_num_tokens = num_tokens
        if may_shorten:
            min_num_tokens = max(len(job.prompt_token_ids) for job in jobs) + 1
        request = OpenRequest(deque(jobs), output_limit, Requirements(num_tokens), min_num_tokens)
        self._requests[request.collector] = request
        self._enter_next_job(request)
        self._schedule_dispatch()
        return request.collector

    def abort(self, job_id: str) -> None:
        """Stop one choice's job. This does nothing unless the job has entered, and is open."""
        if job_id in self._jobs:
            self._abort_jobs([job_id])

    def abort_request(self, collector: OutputCollector) -> None:
        """Stop all that is left of a request, including the prompts that have not entered."""
        if request := self._requests.pop(collector, None):
            self._queue.drop_waiting_jobs(request)
            self._abort_jobs(list(request.open_job_ids))

    def fail_all(self, error: ApiError) -> None:
        """End every open request with this error."""
        for request in list(self._requests.values()):
            self._fail(request, error)

    def _fail(self, request: OpenRequest, error: ApiError) -> None:
        request.collector.fail(error)
        self.abort_request(request.collector)

    def _abort_jobs(self, job_ids: Iterable[str]) -> None:
        """Forget open jobs, and tell each of their workers in one frame."""
        aborted_ids: defaultdict[WorkerConnection, list[str]] = defaultdict(list)
        for job_id in job_ids:
            state = self._jobs[job_id]
            if state.assignment:
                aborted_ids[state.assignment.owner].append(job_id)
                if not state.output_token_ids:
                    # The worker may have forked the siblings, whose first tokens are on the way.
                    aborted_ids[state.assignment.owner] += state.job.siblings
            self._forget(state)
        for worker, ids in aborted_ids.items():
            worker.send(*map(Abort, ids))

    def _enter_next_job(self, request: OpenRequest) -> _JobState:
        """Put a request's next prompt in the queue, and send it to a worker if one can take it."""
        job = self._queue.enter(request)
        for choice_job in job.choices():
            self._jobs[choice_job.id] = _JobState(choice_job, request)
            request.open_job_ids.add(choice_job.id)
        state = self._jobs[job.id]
        if not self._try_dispatch(state):
            self._wait_for_worker(state)
        return state

    def _try_dispatch(self, state: _JobState) -> bool:
        """Send a job to a worker, and return whether one could take it."""
        if state.is_suspect and not self._has_room_for_suspect(state):
            return False
        self._shorten_to_fit(state.request)
        job = state.job
        requirements = state.request.requirements
        num_tokens_left = requirements.num_tokens - len(job.prompt_token_ids)
        if job.max_tokens > num_tokens_left:
            job = replace(job, max_tokens=num_tokens_left)
        if state.output_token_ids:
            if not self._registry.decode_workers_for(requirements):
                return False  # This spares copying the tokens of every job that waits.
            # After the first token, each sibling is a job of its own, and moves by itself.
            job = replace(job, output_token_ids=state.output_token_ids.tolist(), siblings={})
        # A suspect stays off the prefill workers, so that it can kill only its owner.
        assignment = self._registry.assign(job, requirements, force_local_prefill=state.is_suspect)
        if assignment is None:
            return False

        weights = assignment.owner.address.profile.weights
        state.request.requirements = Requirements(requirements.num_tokens, weights)
        if state.is_suspect:
            self._running_suspects.add(state)
        num_tokens_to_prefill = len(job.prompt_token_ids) + len(job.output_token_ids)
        state.assignment = assignment
        state.router_queue_s = time.monotonic() - state.request.submitted_at
        state.num_pending_prompt_tokens = num_tokens_to_prefill
        loads = self._registry.loads
        loads[assignment.owner].num_open_jobs += 1
        loads[assignment.prefill_worker].num_pending_prompt_tokens += num_tokens_to_prefill

        peer_name = assignment.prefill_worker.name if assignment.is_disaggregated else None
        assignment.owner.send(Submit(job, prefill_worker=peer_name, is_failover=state.has_moved))
        return True

    def _shorten_to_fit(self, request: OpenRequest) -> None:
        """Lower the length of a request that has not begun, if no worker will have room for it."""
        profiles = self._registry.expected_profiles
        if not profiles or request.requirements.weights is not None:
            return
        max_num_tokens = max(profile.max_tokens for profile in profiles)
        if request.min_num_tokens <= max_num_tokens < request.requirements.num_tokens:
            request.requirements = Requirements(max_num_tokens)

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
        if stats := output.prefill_stats:
            stats = replace(stats, queue_s=state.router_queue_s + stats.queue_s)
            output = replace(output, prefill_stats=stats)
        state.output_token_ids.fromlist(output.token_ids)

        request = state.request
        request.num_output_tokens += len(output.token_ids)
        limit = request.output_limit
        if limit and request.num_output_tokens > limit.max_tokens:
            self._fail(request, limit.error)
            return
        request.collector.put(output)
        if output.finish_reason:
            self._forget(state)

    def _on_prefill_done(self, state: _JobState) -> None:
        """Handle a job's first output from its present worker, which has survived the prompt."""
        assert state.assignment
        request = state.request
        if not state.output_token_ids:
            for sibling_id in state.job.siblings:
                if sibling := self._jobs.get(sibling_id):
                    sibling.assignment = state.assignment
                    sibling.router_queue_s = state.router_queue_s
                    self._registry.loads[state.assignment.owner].num_open_jobs += 1
                    request.decoding_job_ids.add(sibling_id)
        request.decoding_job_ids.add(state.job.id)
        self._queue.leave(request, state.job.id)
        self._end_prefill(state)
        state.num_crashes_in_a_row = 0

    def _forget(self, state: _JobState) -> None:
        job_id = state.job.id
        request = state.request
        self._unassign(state)
        self._queue.leave(request, job_id)
        self._unassigned_deadlines.pop(state, None)
        del self._jobs[job_id]
        request.decoding_job_ids.discard(job_id)
        request.open_job_ids.remove(job_id)
        if not request.open_job_ids and not request.waiting_jobs:
            self._requests.pop(request.collector, None)
        self._schedule_dispatch()

    def _unassign(self, state: _JobState) -> None:
        """Take a job off its workers' loads."""
        if state.assignment:
            self._end_prefill(state)
            self._registry.loads[state.assignment.owner].num_open_jobs -= 1
            state.assignment = None

    def _end_prefill(self, state: _JobState) -> None:
        """Take a job's prompt off its prefill worker's load, and let a waiting job run."""
        assert state.assignment
        # The prefill worker may have been removed since the job was sent.
        if load := self._registry.loads.get(state.assignment.prefill_worker):
            load.num_pending_prompt_tokens -= state.num_pending_prompt_tokens
        state.num_pending_prompt_tokens = 0
        self._running_suspects.discard(state)
        self._schedule_dispatch()

    # Jobs that wait for a worker, or for room in the queue

    def _wait_for_worker(self, state: _JobState) -> None:
        if not self._unassigned_deadlines:
            self._spawn(self._expire_unassigned())
        deadline = time.monotonic() + self._config.cluster.failover_timeout_s
        self._unassigned_deadlines[state] = deadline

    def _schedule_dispatch(self) -> None:
        """Look at the waiting jobs in the loop's next pass, since there may be room for some."""
        if self._is_dispatch_scheduled:
            return
        if self._unassigned_deadlines or self._queue.has_waiting:
            self._is_dispatch_scheduled = True
            asyncio.get_running_loop().call_soon(self._dispatch_waiting)

    def _dispatch_waiting(self) -> None:
        """Send one portion of the waiting jobs, and schedule the next if the portion was full."""
        self._is_dispatch_scheduled = False
        work = 0
        for state in self._send_waiting_jobs():
            work += state.work_to_send
            if work >= _WORK_PER_PASS:
                self._schedule_dispatch()
                return

    def _send_waiting_jobs(self) -> Iterator[_JobState]:
        """Send and yield the jobs that have lost a worker or found none, and then new prompts."""
        for state in sorted(self._unassigned_deadlines, key=lambda state: state.job.priority):
            if self._try_dispatch(state):
                del self._unassigned_deadlines[state]
                yield state
        # With no worker ready, each list still enters a prompt, whose deadline then ends it.
        num_request_slots = max(1, self._registry.num_request_slots())
        while request := self._queue.choose_request(num_request_slots):
            yield self._enter_next_job(request)

    async def _expire_unassigned(self) -> None:
        """Fail the jobs that wait in vain, oldest first. This ends when none waits."""
        while self._unassigned_deadlines:
            oldest_deadlines: dict[OpenRequest, float] = {}
            for state, deadline in self._unassigned_deadlines.items():
                oldest_deadlines.setdefault(state.request, deadline)
            for request, deadline in oldest_deadlines.items():
                self._shorten_to_fit(request)
                if reason := self._reason_to_stop_waiting(request.requirements, deadline):
                    self._fail(request, ApiError(reason, status=503))
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _reason_to_stop_waiting(self, requirements: Requirements, deadline: float) -> str | None:
        # A job that waits although a worker would take it is a suspect, whose turn will come.
        if self._registry.decode_workers_for(requirements):
            return None
        if not self._registry.expects_worker_for(requirements):
            if requirements.weights is None:
                return "An update has lowered max_model_len below this request's length."
            return (
                "The last worker that could continue this request was lost during an update, and "
                "the new workers have other weights or a lower max_model_len. Send it again."
            )
        if time.monotonic() > deadline:
            return "No decode worker came back in time."
        return None

    def _spawn(self, coroutine: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        """Start a task that `disconnect` will cancel."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
