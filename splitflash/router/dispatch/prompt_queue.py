"""This module counts the prompts that wait for their first token, and says which may join them.

A request's first prompt enters at once, or the request is refused. The rest of a list waits outside
the queue, and enters as room frees. Two rules keep lists from crowding out other requests:

- A list has no more jobs on the workers than keeps their batches full.
- While the queue is half full, a list adds a prompt only if it has none in the queue.
"""

import time
from collections import deque
from dataclasses import dataclass, field

from splitflash.messages import Job
from splitflash.router.dispatch.collector import OutputCollector
from splitflash.router.dispatch.profile import Requirements
from splitflash.router.protocol.errors import ApiError

# Even if a whole batch ends in one step, as many jobs are on the worker to take its place.
_JOBS_PER_REQUEST_SLOT = 2


@dataclass(frozen=True)
class OutputLimit:
    """Says how many tokens a request's choices may generate in all, and the error for more."""

    max_tokens: int
    error: ApiError


@dataclass(eq=False)
class OpenRequest:
    """Tracks one request's jobs, until the last of them has ended."""

    waiting_jobs: deque[Job]  # These prompts have not entered the queue yet.
    output_limit: OutputLimit | None
    requirements: Requirements  # All its prompts and choices run on the same weights.
    # If an update lowers max_model_len before it begins, its `num_tokens` may fall to this.
    min_num_tokens: int
    collector: OutputCollector = field(default_factory=OutputCollector)
    submitted_at: float = field(default_factory=time.monotonic)
    open_job_ids: set[str] = field(default_factory=set)  # These are all choices that have entered.
    queued_job_ids: set[str] = field(default_factory=set)  # These prompts have no token yet.
    decoding_job_ids: set[str] = field(default_factory=set)  # These choices have a token.
    num_output_tokens: int = 0


class PromptQueue:
    """Holds the queue to `router.max_queue`, and chooses among the lists that wait to enter it."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._num_queued = 0
        self._waiting_requests: dict[OpenRequest, None] = {}  # The oldest comes first.

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting_requests)

    @property
    def num_waiting(self) -> int:
        """This many prompts wait to enter the queue."""
        return sum(len(request.waiting_jobs) for request in self._waiting_requests)

    @property
    def is_full(self) -> bool:
        return self._num_queued >= self._max_queue

    def choose_request(self, num_request_slots: int) -> OpenRequest | None:
        """Return the list whose next prompt should enter, or None if there is no room for any.

        The lowest priority goes first, then the list with the fewest prompts in the queue.
        """
        if self.is_full:
            return None
        is_half_full = self._num_queued >= self._max_queue // 2
        max_jobs = _JOBS_PER_REQUEST_SLOT * num_request_slots

        def may_enter(request: OpenRequest) -> bool:
            if is_half_full and request.queued_job_ids:
                return False
            return len(request.queued_job_ids) + len(request.decoding_job_ids) < max_jobs

        def rank(request: OpenRequest) -> tuple[int, int]:
            return request.waiting_jobs[0].priority, len(request.queued_job_ids)

        return min(filter(may_enter, self._waiting_requests), key=rank, default=None)

    def enter(self, request: OpenRequest) -> Job:
        """Count a request's next prompt as queued, and return its job."""
        job = request.waiting_jobs.popleft()
        request.queued_job_ids.add(job.id)
        self._num_queued += 1
        if request.waiting_jobs:
            self._waiting_requests[request] = None
        else:
            self._waiting_requests.pop(request, None)
        return job

    def leave(self, request: OpenRequest, job_id: str) -> None:
        """Take a job out of the queue, if it is there."""
        if job_id in request.queued_job_ids:
            request.queued_job_ids.remove(job_id)
            self._num_queued -= 1

    def drop_waiting_jobs(self, request: OpenRequest) -> None:
        request.waiting_jobs.clear()
        self._waiting_requests.pop(request, None)
