"""This module holds a request's outputs between the dispatcher and whoever awaits them."""

import asyncio

from splitflash.messages import JobOutput
from splitflash.router.protocol.errors import ApiError


class OutputCollector:
    """Queues the outputs of one request's jobs in order, whichever workers they come from.

    If the client never reads, the jobs' `max_tokens` bounds the queue.
    """

    def __init__(self) -> None:
        self._outputs: list[JobOutput] = []
        self._error: ApiError | None = None
        self._has_changed = asyncio.Event()

    def put(self, output: JobOutput) -> None:
        self._outputs.append(output)
        self._has_changed.set()

    def fail(self, error: ApiError) -> None:
        """Make `get` raise this error, once it has returned the outputs that came before."""
        self._error = error
        self._has_changed.set()

    async def get(self) -> list[JobOutput]:
        """Wait until there is an output, and return all that there are."""
        while not self._outputs:
            if self._error:
                raise self._error
            self._has_changed.clear()
            await self._has_changed.wait()
        outputs = self._outputs
        self._outputs = []
        return outputs
