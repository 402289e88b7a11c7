"""This module keeps clients from holding the router's connections, and with them its open files.

uvicorn has no deadline for headers or for reading a reply, and accepts until no file is left.
"""

import asyncio
import fcntl
import logging
import math
import resource
import select
import sys
import termios
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from splitflash.router.api.auth import PROBE_PATHS
from splitflash.router.api.http import error_response
from splitflash.router.api.refusals import new_request_id, record_refusal
from splitflash.router.metrics import DropReason, Metrics
from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError

log = logging.getLogger(__name__)

# This is longer than clients keep an idle connection, so that they are the ones to close it.
KEEP_ALIVE_S = 75
# The other files are for workers, Ray and logs.
_CLIENTS_SHARE_OF_FILES = 0.75
# This many of the newest connections are never closed for room, so that a probe gets its turn.
_NUM_SPARED_CONNECTIONS = 32
_MAX_PIPELINED_REQUESTS = 256
_CHECK_INTERVAL_S = 0.5
_WARNING_INTERVAL_S = 10


def _max_open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Connections:
    """Tracks the clients' connections, ends those that are late, and makes room for new ones."""

    def __init__(
        self, timeout_s: float, metrics: Metrics, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.timeout_s = timeout_s
        self.metrics = metrics
        self.clock = clock
        self._open: set[HttpConnection] = set()
        # These have no whole request to answer. The one that has waited longest is first.
        self._waiting: OrderedDict[HttpConnection, None] = OrderedDict()
        self._warned_at = -math.inf

    def add(self, connection: "HttpConnection") -> None:
        self._open.add(connection)
        self.mark_waiting(connection)
        while len(self._open) > self._capacity() and len(self._waiting) > _NUM_SPARED_CONNECTIONS:
            self._warn_of_few_files()
            oldest = next(iter(self._waiting))
            if oldest.transport.get_write_buffer_size():
                self.mark_busy(oldest)  # The end of its last reply is still on the way.
            else:
                oldest.drop("open_files")

    def remove(self, connection: "HttpConnection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    def mark_waiting(self, connection: "HttpConnection") -> None:
        if connection in self._open:
            self._waiting[connection] = None
            self._waiting.move_to_end(connection)

    def mark_busy(self, connection: "HttpConnection") -> None:
        self._waiting.pop(connection, None)

    def admits_request(self) -> bool:
        """Return False if requests that are being answered hold all the clients' files."""
        if len(self._open) - len(self._waiting) <= self._capacity():
            return True
        self._warn_of_few_files()
        return False

    async def enforce_deadlines(self) -> None:
        """Check every connection from time to time, until cancelled."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            for connection in list(self._open):
                try:
                    connection.check_deadlines()
                except Exception:
                    # If this task ended, no connection would have a deadline any more.
                    log.exception("A connection is closed, since it could not be checked")
                    connection.transport.abort()
                    self.remove(connection)

    def _capacity(self) -> int:
        return int(_max_open_files() * _CLIENTS_SHARE_OF_FILES)

    def _warn_of_few_files(self) -> None:
        if self.clock() - self._warned_at < _WARNING_INTERVAL_S:
            return
        self._warned_at = self.clock()
        log.warning(
            "Open files are running short: clients hold %d of the %d allowed. Idle connections "
            "are being closed, and if none is left, requests get 503. Raise `ulimit -n`.",
            len(self._open),
            _max_open_files(),
        )


class HttpConnection(HttpToolsProtocol):
    """Serves one connection as uvicorn does, and notes what it is waiting for."""

    def __init__(self, tracker: Connections, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._tracker = tracker
        self._headers_deadline = tracker.clock() + tracker.timeout_s
        self._is_in_headers = False
        self._num_header_bytes = 0
        self._ignores_input = False
        self._num_unread_bytes = 0
        self._last_read_at = 0.0
        self._is_reply_in_buffer = False  # The reply is complete, but has not all been sent.
        # This is the request that is being answered. uvicorn's `cycle` is the one parsed last.
        self._answered_cycle: RequestResponseCycle | None = None

    def check_deadlines(self) -> None:
        # uvicorn stops reading when a request is pipelined, and would then miss a hang-up.
        if self.pipeline and not self.transport.is_closing() and self._has_client_hung_up():
            self.transport.abort()
            return
        now = self._tracker.clock()
        if self.transport.get_write_buffer_size():
            self._check_reply_is_read(now)
            return
        self._num_unread_bytes = 0
        if self._is_reply_in_buffer:
            self._is_reply_in_buffer = False
            self._tracker.mark_waiting(self)
        if now > self._headers_deadline:
            if self._is_in_headers:
                self._refuse(ApiError("The headers came too slowly.", status=408))
            self.drop("no_request")

    def drop(self, reason: DropReason) -> None:
        """Close the connection at once, whatever it has left to send."""
        self._tracker.metrics.record_dropped_connection(reason)
        self._tracker.remove(self)
        self.transport.abort()

    def _file_number(self) -> int:
        return self.transport.get_extra_info("socket").fileno()

    def _has_client_hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._file_number(), select.POLLRDHUP)
        return bool(poller.poll(0))

    def _check_reply_is_read(self, now: float) -> None:
        # The kernel's buffer counts too. A slow reader would take minutes to make ours move.
        in_kernel = fcntl.ioctl(self._file_number(), termios.TIOCOUTQ, bytes(4))
        num_bytes = self.transport.get_write_buffer_size()
        num_bytes += int.from_bytes(in_kernel, sys.byteorder)
        if num_bytes != self._num_unread_bytes:
            self._num_unread_bytes = num_bytes
            self._last_read_at = now
        elif now - self._last_read_at > self._tracker.timeout_s:
            cycle = self._answered_cycle
            request_id = cycle.scope["state"].get("request_id") if cycle else None
            log.info("[%s] is dropped: its client does not read the reply", request_id)
            self.drop("reply_unread")

    def _refuse(self, error: ApiError) -> None:
        """Answer bytes that never became a request, and close the connection."""
        if self.transport.is_closing():
            return
        request_id = new_request_id()
        record_refusal(self._tracker.metrics, request_id, "a connection", error.status, str(error))
        path = self.url.decode("latin-1") if self._is_in_headers else ""
        body = msgspec.json.encode(error.body_for(path))
        headers = (
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
            f"x-request-id: {request_id}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(STATUS_LINE[error.status] + headers.encode() + body)
        self.transport.close()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._tracker.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tracker.remove(self)
        super().connection_lost(exc)
        if self._answered_cycle and not self._answered_cycle.response_complete:
            self._answered_cycle.disconnected = True
            self._answered_cycle.message_event.set()
        # A connection is part of a reference cycle, and so is freed long after its end.
        self.pipeline.clear()
        if self.cycle:
            self.cycle.body = bytearray()

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        self._num_header_bytes += len(data)  # The parser's calls below reset this.
        super().data_received(data)
        if self._num_header_bytes > limits.MAX_HEADER_BYTES:
            message = f"The headers are over {limits.MAX_HEADER_BYTES >> 10} KiB."
            self._refuse(ApiError(message, status=431))
        elif len(self.pipeline) > _MAX_PIPELINED_REQUESTS:
            # The connection ends after these. HTTP has a client send the others again.
            self._ignores_input = True
            self.cycle.keep_alive = False

    # uvicorn and its parser call these.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_headers = True
        if self.cycle and self.cycle.response_complete:
            self._headers_deadline = self._tracker.clock() + self._tracker.timeout_s

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if not self.pipeline:
            self._answered_cycle = self.cycle
        if self.scope["http_version"] == "1.0":
            _send_without_chunks(self.cycle)
        self._is_in_headers = False
        self._is_reply_in_buffer = False
        self._num_header_bytes = 0
        self._headers_deadline = math.inf  # `BodyReader` has the deadline for the body.

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._num_header_bytes = 0
        if not self.pipeline:
            self._tracker.mark_waiting(self)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._num_header_bytes = 0
        if not self.cycle.response_complete:
            self._tracker.mark_busy(self)

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._answered_cycle, _ = self.pipeline[-1]
        else:
            # uvicorn's own timer ends at any byte, such as one of a body that was refused unread.
            self._headers_deadline = self._tracker.clock() + KEEP_ALIVE_S
            self.cycle.body = bytearray()
            self._is_reply_in_buffer = self.transport.get_write_buffer_size() > 0
            self._tracker.mark_waiting(self)
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError("This is not a valid HTTP request."))


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """Let the connection's end mark the reply's end. HTTP/1.0 has no chunked encoding."""
    send = cycle.send

    async def send_as_it_is(message: Any) -> None:
        # Without chunks, uvicorn holds a body to its declared length, and there may be none.
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding = False
    cycle.send = send_as_it_is  # type: ignore[method-assign]


class OpenFilesMiddleware:
    """Refuses all but the probes while the requests being answered hold the clients' files."""

    def __init__(self, app: ASGIApp, connections: Connections) -> None:
        self._app = app
        self._connections = connections

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBE_PATHS or self._connections.admits_request():
            await self._app(scope, receive, send)
            return
        error = ApiError("The server has too many connections. Try again shortly.", status=503)
        await error_response(error, scope)(scope, receive, send)
