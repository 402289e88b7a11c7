"""This module sees one request through, from the submission of its jobs to its last chunk."""

import logging
import time
from collections.abc import AsyncIterator
from typing import Any

from splitflash.messages import JobOutput
from splitflash.router.api.replies import ReplyBuilder
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.metrics import Metrics
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.output_processor import ChoiceOutput, OutputProcessor
from splitflash.router.text.served_model import ServedModel

log = logging.getLogger(__name__)

Json = dict[str, Any]


class RequestHandler:
    """Submits a request's jobs when it is made, and passes their outputs on to the reply.

    Use either `whole_reply` or `stream`, and then call `close`.
    """

    def __init__(
        self,
        request: PreparedRequest,
        model: ServedModel,
        dispatcher: Dispatcher,
        metrics: Metrics,
        arrived_at: float,
    ) -> None:
        self._request = request
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._arrived_at = arrived_at
        self._processor = OutputProcessor(request.jobs, request.body, model.tokenizer)
        self._reply = ReplyBuilder(model, request, self._processor)
        self._collector = dispatcher.submit(request.jobs)

    async def whole_reply(self) -> Json:
        """Wait until every choice has finished, and return the reply."""
        while not self._processor.finished:
            for job_output in await self._collector.get():
                self._process(job_output)
        return self._reply.whole_reply()

    async def stream(self) -> AsyncIterator[list[Json]]:
        """Yield lists of the chunks that are ready. A chunk is one step of one choice."""
        while not self._processor.finished:
            chunks = []
            for job_output in await self._collector.get():
                if delta := self._process(job_output):
                    chunks.append(self._reply.chunk(delta))
            if self._processor.finished:
                self._reply.end_stream(chunks)
            yield chunks

    def close(self) -> None:
        """Abort the jobs that have not finished, and log how the request ended."""
        for choice in self._processor.choices:
            self._dispatcher.abort(choice.job.id)
        usage = self._reply.usage()
        log.info(
            "[%s] %s after %.2f s: %d prompt and %d generated tokens",
            self._request.id,
            "answered" if self._processor.finished else "abandoned",
            time.monotonic() - self._arrived_at,
            usage["prompt_tokens"],
            usage["completion_tokens"],
        )

    def _process(self, job_output: JobOutput) -> ChoiceOutput | None:
        """Decode one step's output and count it. Return its delta, if it has one."""
        delta = self._processor.process(job_output)
        if delta is None:
            return None
        choice = self._processor.choices[delta.index]
        if job_output.prefill_stats:
            self._metrics.record_first_token(choice, self._arrived_at)
            is_first_choice_of_prompt = delta.index % self._request.body.n == 0
            if is_first_choice_of_prompt:
                self._metrics.record_prompt(choice)
        else:
            self._metrics.steps.record(
                num_draft_tokens=job_output.num_draft_tokens,
                num_new_tokens=len(delta.token_ids),
                gap_s=choice.last_gap_s,
            )
        if delta.finish_reason:
            # After a stop string the job is still running. Otherwise this does nothing.
            self._dispatcher.abort(job_output.id)
            self._metrics.record_finish(choice, self._arrived_at)
        return delta
