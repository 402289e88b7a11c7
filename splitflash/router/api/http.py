"""This module writes responses, at the level of ASGI."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from splitflash.router.api.fragments import deferred_json, encode_fragments
from splitflash.router.api.request_handler import RequestHandler
from splitflash.router.dispatch.pacing import wait_for_turn
from splitflash.router.protocol.errors import ApiError

Json = dict[str, Any]

# A piece of a reply ends at either of these, and takes a few milliseconds to render.
_BYTES_PER_PIECE = 64 << 10
_FRAGMENTS_PER_PIECE = 100


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(
        msgspec.json.encode(body),
        status_code=status,
        headers=headers,
        media_type="application/json",
    )


def error_response(error: ApiError, scope: Scope) -> Response:
    """Return the response for an error, in the form of the API that the request was sent to."""
    return json_response(error.body_for(scope["path"]), error.status, error.headers())


class EncodedJsonResponse(Response):
    """Sends JSON that is encoded already, in pieces if it is large."""

    def __init__(self, encoded: bytes) -> None:
        super().__init__()
        self._encoded = encoded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = _BodyWriter(send, [(b"content-type", b"application/json")])
        await writer.write(encode_fragments(deferred_json(self._encoded)))
        await writer.end()


class GenerationResponse(Response):
    """Sends a request's reply, whole or as server-sent events, unless the client hangs up first.

    However the response ends, the handler is closed exactly once, which aborts unfinished jobs.
    """

    def __init__(self, handler: RequestHandler, request_id: str, *, stream: bool) -> None:
        super().__init__()
        self._handler = handler
        self._request_id_header = (b"x-request-id", request_id.encode())
        self._stream = stream
        self._failure_status: int | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stream:
            sending = asyncio.create_task(self._send_events(send))
        else:
            sending = asyncio.create_task(self._send_whole_reply(scope, receive, send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        outcome = "abandoned"
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()  # This raises whatever the task raised.
                outcome = "answered"
        except Exception:
            self._failure_status = 500
            raise
        finally:
            sending.cancel()
            disconnect.cancel()
            if self._failure_status:
                outcome = f"failed with {self._failure_status}"
            self._handler.close(outcome)

    async def _send_whole_reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._handler.whole_reply()
        except ApiError as error:
            self._failure_status = error.status
            response = error_response(error, scope)
            response.raw_headers.append(self._request_id_header)
            await response(scope, receive, send)
            return
        writer = _BodyWriter(
            send, [(b"content-type", b"application/json"), self._request_id_header]
        )
        await writer.write(encode_fragments(reply))
        await writer.end()

    async def _send_events(self, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            self._request_id_header,
        ]
        writer = _BodyWriter(send, headers)
        await writer.start()
        try:
            async for chunks in self._handler.stream():
                # Chunks that are ready together go out in one write, unless they are large.
                for chunk in chunks:
                    for fragment in self._encode_event(chunk):
                        if writer.add(fragment):
                            await writer.end_piece()
                await writer.flush()
        except ApiError as error:
            # The status has been sent already, so the error becomes an event.
            self._failure_status = error.status
            for chunk in self._handler.reply.error_chunks(error):
                await writer.write(self._encode_event(chunk))
        if not self._handler.reply.names_events:
            await writer.write([b"data: [DONE]\n\n"])
        await writer.end()

    def _encode_event(self, data: Json) -> Iterable[bytes]:
        prefix = b"data: "
        if self._handler.reply.names_events:
            prefix = f"event: {data['type']}\ndata: ".encode()
        return encode_fragments(data, prefix=prefix, suffix=b"\n\n")


class _BodyWriter:
    """Sends a response of status 200, and pauses between bounded pieces of its body.

    Fragments are made as they are taken, and `send` waits for a slow client. So a reply of any size
    has about one piece in memory.
    """

    def __init__(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self._send = send
        self._headers = headers
        self._has_started = False
        self._unsent = b""
        self._num_fragments = 0

    async def start(self) -> None:
        self._has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})

    async def write(self, fragments: Iterable[bytes]) -> None:
        for fragment in fragments:
            if self.add(fragment):
                await self.end_piece()

    def add(self, fragment: bytes) -> bool:
        """Add a fragment, and return whether the piece is full. If it is, call `end_piece`."""
        self._unsent += fragment
        self._num_fragments += 1
        return len(self._unsent) >= _BYTES_PER_PIECE or self._num_fragments >= _FRAGMENTS_PER_PIECE

    async def end_piece(self) -> None:
        self._num_fragments = 0
        if len(self._unsent) >= _BYTES_PER_PIECE:
            await self.flush()
        await wait_for_turn()

    async def flush(self) -> None:
        if not self._has_started:
            await self.start()
        if self._unsent:
            body = self._unsent
            self._unsent = b""
            self._num_fragments = 0
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def end(self) -> None:
        """Send the rest. A body that is all here is sent with its length, and not in chunks."""
        if not self._has_started:
            self._headers.append((b"content-length", b"%d" % len(self._unsent)))
            await self.start()
        await self._send({"type": "http.response.body", "body": self._unsent})


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
