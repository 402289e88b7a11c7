"""This module sees one request through, from the submission of its jobs to its last chunk."""

import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from splitflash.messages import JobOutput
from splitflash.router.api.endpoints import new_reply
from splitflash.router.api.reply_limit import output_limit
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.metrics import Metrics
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.output_processor import ChoiceDelta, OutputProcessor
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
        self._processor = OutputProcessor(
            request.jobs, request.body, model.tokenizer, request.new_parser
        )
        self.reply = new_reply(model, request, self._processor)
        self._submitted_at = time.monotonic()
        body = request.body
        may_shorten = body.requested_max_tokens is None or body.max_tokens_is_ceiling
        self._collector = dispatcher.submit(
            request.jobs, output_limit(request), may_shorten=may_shorten
        )

    async def whole_reply(self) -> Json:
        """Wait until every choice has finished, and return the reply."""
        while not self._processor.finished:
            for job_output in await self._collector.get():
                self._process(job_output)
        return self.reply.whole_reply()

    async def stream(self) -> AsyncIterator[Iterator[Json]]:
        """Yield the chunks that are ready together. A chunk is one step of one choice.

        Each chunk must have been encoded before the next is taken.
        """
        while not self._processor.finished:
            yield self._chunks(await self._collector.get())

    def close(self, outcome: str) -> None:
        """Abort the jobs that have not finished, and log how the request ended."""
        self._dispatcher.abort_request(self._collector)
        ended_at = time.monotonic()
        phases = {"preparing": self._submitted_at - self._arrived_at}
        if self._processor.longest_queued:
            phases |= self._processor.longest_queued.timing()
        else:
            # Workers report their phases with the first token, so these two cannot be told apart.
            phases["queue and prefill"] = ended_at - self._submitted_at
        log.info(
            "[%s] %s after %.2f s: %d prompt and %d generated tokens (%s)",
            self._request.id,
            outcome,
            ended_at - self._arrived_at,
            self._processor.num_prompt_tokens,
            self._processor.num_output_tokens,
            ", ".join(f"{name} {seconds:.3f} s" for name, seconds in phases.items()),
        )

    def _chunks(self, job_outputs: list[JobOutput]) -> Iterator[Json]:
        for job_output in job_outputs:
            if delta := self._process(job_output):
                yield from self.reply.chunks(delta)

    def _process(self, job_output: JobOutput) -> ChoiceDelta | None:
        """Decode one step's output and count it. Return its delta, if it has one."""
        try:
            delta = self._processor.process(job_output)
        except ApiError:
            # The other choices stop now, since a slow client may take long to accept the error.
            self._dispatcher.abort_request(self._collector)
            raise
        if delta is None:
            return None
        choice = self._processor.choice(job_output.id)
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
