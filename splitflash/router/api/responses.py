"""Responses that take a while, and so watch for their client hanging up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from splitflash.router.api.errors import ApiError

Json = dict[str, Any]


class _Attended(Response):
    """`close` is called exactly once, however the response ends."""

    def __init__(self, close: Callable[[], None], request_id: str) -> None:
        super().__init__()
        self._close, self._id_header = close, (b"x-request-id", request_id.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(scope, receive, send))
        hanging_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait([responding, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            hanging_up.cancel()
            self._close()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class LateJson(_Attended):
    def __init__(
        self, body: Callable[[], Awaitable[Json]], close: Callable[[], None], request_id: str
    ) -> None:
        super().__init__(close, request_id)
        self._body = body

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._body())
        except ApiError as error:
            response = error_response(error)
        response.raw_headers.append(self._id_header)
        await response(scope, receive, send)


class EventStream(_Attended):
    """Server-sent events. The chunks of one list go out in one write."""

    def __init__(
        self,
        chunks: Callable[[], AsyncIterator[list[Json]]],
        close: Callable[[], None],
        request_id: str,
    ) -> None:
        super().__init__(close, request_id)
        self._chunks = chunks

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            self._id_header,
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ending = b"data: [DONE]\n\n"
        try:
            async for chunks in self._chunks():
                if events := b"".join(map(_event, chunks)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except ApiError as error:
            ending = _event(error.body()) + ending
        await send({"type": "http.response.body", "body": ending})


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers())


def _event(chunk: Json) -> bytes:
    return b"data: " + msgspec.json.encode(chunk) + b"\n\n"


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
