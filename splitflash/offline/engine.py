"""This module runs prepared requests on a worker in this process, with no sockets and no Ray."""

import itertools
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.served_model import served_model
from splitflash.assembly.worker import build_local_worker
from splitflash.config.schema import Config
from splitflash.messages import Abort, JobOutput, Submit
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.output_processor import OutputProcessor
from splitflash.worker.base import ROUTER


@dataclass(eq=False)
class LocalRequest:
    """Holds a request and its output. `error` is set if it failed while it was generating."""

    request: PreparedRequest
    processor: OutputProcessor
    error: ApiError | None = None


class LocalEngine:
    """Loads a model into one aggregated worker, and does for it what the router would.

    Only a thread of its own touches the worker. Python raises `KeyboardInterrupt` on the main
    thread, so Ctrl-C can never leave the scheduler half updated.
    """

    def __init__(self, config: Config) -> None:
        """Load the model. `config` must have come from `single_worker_config`."""
        models = find_models(config)
        # This makes every refusal that needs no weights, before they are downloaded.
        served_model(config, models, resolve(config, models))
        deployment, self.worker = build_local_worker(config, models)
        self.model = served_model(config, models, deployment)

        # Even if every running request ends in one step, as many are waiting to take their place.
        self._max_open_requests = 2 * config.role("decode").scheduler.max_running
        self._states_by_job_id: dict[str, LocalRequest] = {}
        self._wake_up = threading.Event()
        self.worker.engine.on_work_done = self._wake_up.set
        self._worker_thread = ThreadPoolExecutor(1, thread_name_prefix="worker")
        self._run_lock = threading.Lock()
        self._crash: Exception | None = None

    def run(
        self, requests: Iterable[PreparedRequest], max_open_requests: int | None = None
    ) -> Generator[LocalRequest, None, None]:
        """Yield each request as it ends. Close the generator to abort those that have not.

        `requests` is read on the caller's thread, only as far as it takes to keep the batch full.
        Calls from several threads take turns.
        """
        max_open_requests = max_open_requests or self._max_open_requests
        unsent = iter(requests)
        num_open = 0
        cancelled = threading.Event()
        with self._run_lock:
            try:
                while True:
                    new_requests = list(itertools.islice(unsent, max_open_requests - num_open))
                    num_open += len(new_requests)
                    if num_open == 0:
                        self._worker_thread.submit(self._finish_saving, cancelled).result()
                        return
                    future = self._worker_thread.submit(self._advance, new_requests, cancelled)
                    ended = future.result()
                    num_open -= len(ended)
                    yield from ended
            finally:
                cancelled.set()
                self._wake_up.set()
                self._worker_thread.submit(self._abort_all)

    # The methods below run on the worker's thread.

    def _advance(
        self, new_requests: list[PreparedRequest], cancelled: threading.Event
    ) -> list[LocalRequest]:
        """Add the requests, and run steps until some request ends or the run is cancelled.

        The next step is already under way when this returns, so it overlaps the caller's work.
        """
        if self._crash:
            raise RuntimeError("The engine has failed. Load the model again.") from self._crash
        try:
            for request in new_requests:
                self._add(request)
            while True:
                self._wake_up.clear()
                if cancelled.is_set():
                    return []
                self.worker.poll()
                if ended := self._process_outputs():
                    return ended
                self._wake_up.wait(self.worker.max_sleep_s())
        except Exception as error:
            self._crash = error
            raise

    def _finish_saving(self, cancelled: threading.Event) -> None:
        """Let the cache tiers get the last pages, since the process may exit after this run."""
        tiers = self.worker.engine.tiers
        while tiers and not self._crash:
            self._wake_up.clear()
            if cancelled.is_set():
                return
            self.worker.poll()
            if not tiers.status().unsaved_pages and not self.worker.engine.is_busy:
                return
            self._wake_up.wait(self.worker.max_sleep_s())

    def _add(self, request: PreparedRequest) -> None:
        processor = OutputProcessor(
            request.jobs, request.body, self.model.tokenizer, request.new_parser
        )
        state = LocalRequest(request, processor)
        for choice in processor.choices:
            self._states_by_job_id[choice.job.id] = state
        for job in request.jobs:
            self.worker.receive(ROUTER, Submit(job))

    def _process_outputs(self) -> list[LocalRequest]:
        """Decode all that the worker has sent, and return the requests that have ended by it."""
        ended = []
        for message in self.worker.outbox.pop(ROUTER, []):
            if not isinstance(message, JobOutput) or message.id not in self._states_by_job_id:
                continue
            state = self._states_by_job_id[message.id]
            try:
                delta = state.processor.process(message)
            except ApiError as error:
                state.error = error
                for choice in state.processor.choices:
                    self._abort(choice.job.id)
            else:
                if delta and delta.finish_reason:
                    self._abort(message.id)
            if state.error or state.processor.finished:
                ended.append(state)
        return ended

    def _abort(self, job_id: str) -> None:
        """Forget a choice's job, and stop it if it still runs, as it does after a stop string."""
        if self._states_by_job_id.pop(job_id, None):
            self.worker.receive(ROUTER, Abort(job_id))
            self._wake_up.set()  # A waiting request may fit now.

    def _abort_all(self) -> None:
        for job_id in list(self._states_by_job_id):
            self._abort(job_id)
