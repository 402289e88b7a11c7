"""This module reads request bodies and writes responses, at the level of ASGI."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from splitflash.router.api.request_handler import RequestHandler
from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError

Json = dict[str, Any]


async def read_body(request: Request) -> bytes:
    """Read a request's body, and stop with a 413 as soon as it is known to be too large."""
    too_large = ApiError(f"The body is over {limits.MAX_BODY_BYTES >> 20} MiB.", status=413)
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limits.MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("The body ended early.") from None
    return bytes(body)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(
        msgspec.json.encode(body),
        status_code=status,
        headers=headers,
        media_type="application/json",
    )


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers())


class GenerationResponse(Response):
    """Sends a request's reply, whole or as server-sent events, unless the client hangs up first.

    However the response ends, the handler is closed exactly once, which aborts unfinished jobs.
    """

    def __init__(self, handler: RequestHandler, request_id: str, *, stream: bool) -> None:
        super().__init__()
        self._handler = handler
        self._request_id_header = (b"x-request-id", request_id.encode())
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stream:
            sending = asyncio.create_task(self._send_events(self._handler.stream(), send))
        else:
            sending = asyncio.create_task(self._send_whole_reply(scope, receive, send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()  # This raises whatever the task raised.
        finally:
            sending.cancel()
            disconnect.cancel()
            self._handler.close()

    async def _send_whole_reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._handler.whole_reply())
        except ApiError as error:
            response = error_response(error)
        response.raw_headers.append(self._request_id_header)
        await response(scope, receive, send)

    async def _send_events(self, chunk_lists: AsyncIterator[list[Json]], send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            self._request_id_header,
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last_events = b"data: [DONE]\n\n"
        try:
            async for chunks in chunk_lists:
                # Chunks that are ready together go out in one write.
                if events := b"".join(map(_encode_event, chunks)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except ApiError as error:
            # The status has been sent already, so the error becomes an event.
            last_events = _encode_event(error.body()) + last_events
        await send({"type": "http.response.body", "body": last_events})


def _encode_event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
