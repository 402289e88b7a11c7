"""This module reads request bodies, within a deadline and a bound on the bytes in flight."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import Request

from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError

# The HTTP server buffers this much of any upload anyway, so such a body never waits for room.
_FREE_BYTES = 64 << 10
# Bodies up to this size have a budget of their own, so that they do not wait for larger ones.
_MAX_MEDIUM_BODY_BYTES = 1 << 20
_BUDGET_BYTES = 32 << 20
_ROOM_TIMEOUT_S = 300
_MIN_UPLOAD_BYTES_PER_S = 1 << 10
# An upload that keeps others waiting has to be faster, or a few trickles would hold all the room.
_MIN_CONTENDED_BYTES_PER_S = 256 << 10


class ByteBudget:
    """Bounds the bytes of the bodies that are being uploaded, or wait, or are being parsed.

    Bytes count as they arrive, so an upload that stalls holds only what it has sent. Unfinished
    uploads alone may fill the budget, so one at a time may go on to its end beyond it.
    """

    def __init__(self, max_bytes: int, max_waiting: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._max_waiting = max_waiting
        self._num_waiting = 0
        self._bytes_by_upload: dict[object, int] = {}
        self._overdrawing_upload: object | None = None
        self._released = asyncio.Event()

    async def add(self, upload: object, num_bytes: int) -> None:
        """Count bytes that have arrived, and wait until the upload may read more."""
        self.num_bytes += num_bytes
        self._bytes_by_upload[upload] = self._bytes_by_upload.get(upload, 0) + num_bytes
        if self._try_to_continue(upload):
            return
        too_busy = "Too many large requests are arriving. Try again shortly."
        if self._num_waiting >= self._max_waiting:
            raise ApiError(too_busy, status=429)
        self._num_waiting += 1
        try:
            async with asyncio.timeout(_ROOM_TIMEOUT_S):
                while not self._try_to_continue(upload):
                    await self._released.wait()
        except TimeoutError:
            raise ApiError(too_busy, status=429) from None
        finally:
            self._num_waiting -= 1

    def min_bytes_per_s(self, upload: object) -> int:
        """Return how fast this upload has to be for now."""
        if self._num_waiting and upload in self._bytes_by_upload:
            return _MIN_CONTENDED_BYTES_PER_S
        return _MIN_UPLOAD_BYTES_PER_S

    def release(self, upload: object) -> None:
        if upload not in self._bytes_by_upload:
            return
        self.num_bytes -= self._bytes_by_upload.pop(upload)
        if self._overdrawing_upload is upload:
            self._overdrawing_upload = None
        self._released.set()
        self._released.clear()

    def _try_to_continue(self, upload: object) -> bool:
        if self.num_bytes <= self._max_bytes:
            return True
        if self._overdrawing_upload is None:
            self._overdrawing_upload = upload
        return self._overdrawing_upload is upload


class BodyReader:
    """Reads the bodies of all routes. `timeout_s` is how long a client may send nothing."""

    def __init__(self, timeout_s: float, max_waiting: int) -> None:
        self._timeout_s = timeout_s
        self._medium_budget = ByteBudget(_BUDGET_BYTES, max_waiting)
        self._large_budget = ByteBudget(_BUDGET_BYTES, max_waiting)

    @property
    def num_bytes_in_flight(self) -> int:
        return self._medium_budget.num_bytes + self._large_budget.num_bytes

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """Give the body, which counts as in flight until the block ends and empties it."""
        # A chunked upload does not say how large it will be.
        declared_bytes = int(request.headers.get("content-length", limits.MAX_BODY_BYTES))
        _check_size(declared_bytes)
        is_large = declared_bytes > _MAX_MEDIUM_BODY_BYTES
        budget = self._large_budget if is_large else self._medium_budget

        upload = object()
        body = bytearray()
        try:
            async for part in self._receive_parts(request, partial(budget.min_bytes_per_s, upload)):
                body += part
                _check_size(len(body))
                if len(body) > _FREE_BYTES:
                    await budget.add(upload, len(part))
            yield body
        finally:
            # An error's traceback refers to the body, and may outlive the request by far.
            body.clear()
            budget.release(upload)

    async def _receive_parts(
        self, request: Request, min_bytes_per_s: Callable[[], int]
    ) -> AsyncIterator[bytes]:
        """Yield the parts as they come, unless the client stalls or trickles.

        Waiting for the client uses up its time, and each byte earns a little of it back.
        """
        time_left_s = self._timeout_s
        has_more = True
        while has_more:
            started_at = time.monotonic()
            try:
                async with asyncio.timeout(time_left_s):
                    message = await request.receive()
            except TimeoutError:
                raise ApiError("The body came too slowly.", status=408) from None
            if message["type"] == "http.disconnect":
                raise ApiError("The body ended early.")
            part = message["body"]
            has_more = message["more_body"]
            time_left_s -= time.monotonic() - started_at
            time_left_s = min(self._timeout_s, time_left_s + len(part) / min_bytes_per_s())
            yield part


def _check_size(num_bytes: int) -> None:
    if num_bytes > limits.MAX_BODY_BYTES:
        raise ApiError(f"The body is over {limits.MAX_BODY_BYTES >> 20} MiB.", status=413)
