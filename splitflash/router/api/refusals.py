"""This module gives every request an id, and logs and counts those that are refused."""

import logging
import re
import uuid

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitflash.router.metrics import Metrics
from splitflash.router.protocol.errors import is_anthropic_path

log = logging.getLogger(__name__)

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_ID_HEADER = b"x-request-id"
_ANTHROPIC_ID_HEADER = b"request-id"
_MAX_LOGGED_PATH_CHARS = 200


def new_request_id() -> str:
    return uuid.uuid4().hex


def record_refusal(metrics: Metrics, request_id: str, what: str, status: int, reason: str) -> None:
    """Count a refusal and log it. A client's words are escaped, so that they forge no line."""
    metrics.record_refusal(status)
    log.info("[%s] refused %r with %d: %r", request_id, what, status, reason)


class RefusalMiddleware:
    """Watches every response, so that no route or other middleware can refuse unseen.

    Routes find the id in `request.state.request_id`.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics, log_prompts: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._log_prompts = log_prompts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = _choose_request_id(scope)
        scope.setdefault("state", {})["request_id"] = request_id
        status = 0  # This stays 0 until the response has begun.

        async def send_and_watch(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = [header for header in message["headers"] if header[0] != _ID_HEADER]
                message["headers"] = [*headers, (_ID_HEADER, request_id.encode())]
                if is_anthropic_path(scope["path"]):
                    message["headers"].append((_ANTHROPIC_ID_HEADER, request_id.encode()))
            elif status >= 400 and message.get("body"):  # The 503 of /health has no body.
                what = f"{scope['method']} {scope['path'][:_MAX_LOGGED_PATH_CHARS]}"
                reason = self._reason(message["body"])
                record_refusal(self._metrics, request_id, what, status, reason)
            await send(message)

        await self._app(scope, receive, send_and_watch)

    def _reason(self, error_body: bytes) -> str:
        error = msgspec.json.decode(error_body)["error"]
        if error["param"] in ("messages", "input") and not self._log_prompts:
            # What follows the colon may come from the chat template, which may quote the prompt.
            return error["message"].partition(":")[0]
        return error["message"]


def _choose_request_id(scope: Scope) -> str:
    """Take the client's X-Request-Id if it is safe to log, and otherwise make an id."""
    request_id = Headers(scope=scope).get("x-request-id", "")
    if _VALID_REQUEST_ID.fullmatch(request_id):
        return request_id
    return new_request_id()
