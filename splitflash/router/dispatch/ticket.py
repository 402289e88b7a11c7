"""What a request holds while its jobs run, on whichever workers."""

import asyncio
from collections.abc import Callable

from splitflash.messages import JobOutput
from splitflash.router.api.errors import ApiError


class Ticket:
    """The outputs of one request's jobs, in order. Closing it aborts those that have not ended."""

    def __init__(self, ids: list[str], abort: Callable[[str], None]) -> None:
        self._ids, self.drop = ids, abort
        self._inbox: list[
            JobOutput
        ] = []  # bounded by the jobs' max_tokens, if the client never reads
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def deliver(self, output: JobOutput) -> None:
        self._inbox.append(output)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def outputs(self) -> list[JobOutput]:
        """All that have come, and at least one."""
        while not self._inbox:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        outputs, self._inbox = self._inbox, []
        return outputs

    def close(self) -> None:
        for id in self._ids:
            self.drop(id)
