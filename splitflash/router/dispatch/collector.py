"""This module holds a request's outputs between the dispatcher and whoever awaits them."""

import asyncio
import copy
from collections import deque

import msgspec

from splitflash.messages import JobOutput
from splitflash.router.dispatch.pacing import wait_for_turn
from splitflash.router.protocol.errors import ApiError

_OUTPUTS_PER_BATCH = 64
_MAX_UNPACKED_BATCHES = 4

_batch_decoder = msgspec.msgpack.Decoder(list[JobOutput])


class OutputCollector:
    """Queues the outputs of one request's jobs in order, whichever workers they come from.

    They are taken in batches of a bounded size. A slow client's backlog is packed into bytes, which
    take a fraction of the memory, and which the garbage collector need not search.
    """

    def __init__(self) -> None:
        self._full_batches: deque[list[JobOutput] | bytes] = deque()
        self._last_batch: list[JobOutput] = []
        self._error: ApiError | None = None
        self._has_changed = asyncio.Event()

    def put(self, output: JobOutput) -> None:
        self._last_batch.append(output)
        if len(self._last_batch) == _OUTPUTS_PER_BATCH:
            self._close_batch()
        self._has_changed.set()

    def fail(self, error: ApiError) -> None:
        """Make `get` raise this error, once it has returned the outputs that came before."""
        self._error = error
        self._has_changed.set()

    async def get(self) -> list[JobOutput]:
        """Wait until there is an output, and return the oldest batch."""
        if self._last_batch or self._full_batches:
            # Without this pause, a backlog would keep the loop until it was worked off.
            await wait_for_turn()
        while not self._last_batch and not self._full_batches:
            if self._error:
                # A raised error refers to its frames. Kept here, it would keep the request alive.
                raise copy.copy(self._error)
            self._has_changed.clear()
            await self._has_changed.wait()
        if self._full_batches:
            batch = self._full_batches.popleft()
            return _batch_decoder.decode(batch) if isinstance(batch, bytes) else batch
        outputs = self._last_batch
        self._last_batch = []
        return outputs

    def _close_batch(self) -> None:
        batch = self._last_batch
        self._last_batch = []
        is_backlog = len(self._full_batches) >= _MAX_UNPACKED_BATCHES
        # A prompt's logprobs are packed already, and may be too large to copy in passing.
        if is_backlog and not any(output.prompt_logprobs for output in batch):
            self._full_batches.append(msgspec.msgpack.encode(batch))
        else:
            self._full_batches.append(batch)
