"""Stands in for the router, so that a measurement chooses each job's route and sees each step."""

import itertools
import time
from typing import NamedTuple, Self

import zmq
from msgspec.structs import replace

from splitflash.errors import SetupError
from splitflash.messages import (
    Abort,
    AddPeer,
    Hello,
    Job,
    JobOutput,
    Message,
    Submit,
    WorkerStatus,
    decode,
    encode,
)
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.wire import Keys, dial
from splitflash.worker.base import HEARTBEAT_S, ROUTER


class Frame(NamedTuple):
    """Holds what the decode worker sent at once, which is usually the outputs of one step."""

    received_at: float  # by `time.perf_counter`
    outputs: list[JobOutput]


class Driver:
    """Talks to one decode worker, which serves as an aggregated one for jobs without a hand-off."""

    def __init__(self, workers: list[WorkerAddress], keys: Keys, stall_timeout_s: float) -> None:
        by_role = {worker.role: worker for worker in workers}
        self._decode = by_role["decode"]
        self._prefill = by_role.get("prefill")
        self._stall_timeout_s = stall_timeout_s
        self._job_counter = itertools.count()
        self.open_job_ids: set[str] = set()

        self._context = zmq.Context()
        self._socket = dial(self._context.socket(zmq.DEALER), ROUTER, self._decode.endpoint, keys)
        self._send([Hello()])
        if self._prefill:
            assert self._prefill.peer_metadata
            self._send([AddPeer(self._prefill.peer_metadata, self._prefill.endpoint)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.destroy(linger=0)

    def submit(self, jobs: list[Job], *, with_handoff: bool = False) -> list[str]:
        """Send jobs in one frame, and return their new ids. A job may be sent more than once."""
        peer_name = None
        if with_handoff:
            assert self._prefill
            peer_name = self._prefill.name
        jobs = [replace(job, id=f"plan-{next(self._job_counter)}") for job in jobs]
        self._send([Submit(job, prefill_worker=peer_name) for job in jobs])
        job_ids = [job.id for job in jobs]
        self.open_job_ids.update(job_ids)
        return job_ids

    def abort_all(self) -> None:
        self._send([Abort(job_id) for job_id in self.open_job_ids])
        self.open_job_ids.clear()

    def receive(self) -> Frame:
        """Wait for the next outputs of open jobs. Raise SetupError if the worker is in trouble."""
        while True:
            if not self._socket.poll(int((self._stall_timeout_s + HEARTBEAT_S) * 1e3)):
                raise SetupError(f"{self._decode.name} was lost during the measurement")
            received_at = time.perf_counter()
            outputs = []
            for message in decode(self._socket.recv()):
                if isinstance(message, WorkerStatus):
                    self._check(message)
                elif isinstance(message, JobOutput) and message.id in self.open_job_ids:
                    if message.error:
                        raise SetupError(f"a request failed: {message.error}")
                    if message.finish_reason:
                        self.open_job_ids.remove(message.id)
                    outputs.append(message)
            if outputs:
                return Frame(received_at, outputs)

    def _check(self, status: WorkerStatus) -> None:
        if status.step_s >= self._stall_timeout_s:
            raise SetupError(
                f"a step of {self._decode.name} has taken {status.step_s} s, so a server would "
                "replace it. Lower scheduler.max_batch_tokens, or raise cluster.stall_timeout_s."
            )
        if status.fallbacks:
            raise SetupError(
                "a hand-off failed, so it cannot be measured. The log above says why. To plan only "
                "for aggregated workers, use --set prefill.replicas=0."
            )

    def _send(self, messages: list[Message]) -> None:
        self._socket.send(encode(messages))
