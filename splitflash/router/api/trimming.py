"""This module gives the memory that requests have freed back to the operating system."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from splitflash.heap import trim_heap

_TRIM_DELAY_S = 2


class TrimHeapMiddleware:
    """Trims the heap, on a thread, soon after a POST ends. Those that end meanwhile share it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._is_trim_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        finally:
            if scope["method"] == "POST" and not self._is_trim_due:
                self._is_trim_due = True
                asyncio.get_running_loop().call_later(_TRIM_DELAY_S, self._trim)

    def _trim(self) -> None:
        self._is_trim_due = False
        asyncio.get_running_loop().run_in_executor(None, trim_heap)
