"""What a request must pass before any work is done for it."""

import hashlib
import hmac
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from splitflash.router.api import limits
from splitflash.router.api.errors import ApiError
from splitflash.router.api.responses import error_response

PROBES = ("/health", "/live")
Model = TypeVar("Model", bound=BaseModel)


class RequireKey:
    """Middleware, so that a route added later is covered without anyone remembering it."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBES or self._presented(scope):
            await self._app(scope, receive, send)
        else:
            refusal = ApiError(
                "The API key is missing or wrong.", status=401, code="invalid_api_key"
            )
            await error_response(refusal)(scope, receive, send)

    def _presented(self, scope: Scope) -> bool:
        """Digests are compared, so that the time tells nothing of the key's length either."""
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"


async def read_body(request: Request) -> bytes:
    too_large = ApiError(f"The body is over {limits.BODY_BYTES >> 20} MiB.", status=413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limits.BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("The body ended early.") from None
    return bytes(body)


def parse_json(text: bytes | str, param: str | None = None) -> Any:
    what = param or "The body"
    too_deep = ApiError(f"{what} is nested more than {limits.NESTING} deep.", param)
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"{what} is not valid JSON in UTF-8: {error}", param) from None
    except RecursionError:
        raise too_deep from None
    level, count = [value], 0
    for _ in range(limits.NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        if (count := count + len(containers)) > limits.CONTAINERS:
            raise ApiError(f"{what} has more than {limits.CONTAINERS} arrays and objects.", param)
        level = [child for c in containers for child in (c.values() if isinstance(c, dict) else c)]
    raise too_deep


def parse_body(body: bytes, kind: type[Model]) -> Model:
    try:
        return kind.model_validate(parse_json(body))
    except ValidationError as invalid:
        # A union fails once for each member. The error that got furthest is the likely meaning.
        errors = invalid.errors(include_input=False, include_url=False)
        same_field = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
        error = max(same_field, key=lambda e: (len(e["loc"]), not e["type"].endswith("_type")))
        path = [str(part) for part in error["loc"] if _names_a_field(part)]
        message = error["msg"].removeprefix("Value error, ")
        where = f"{'.'.join(path)}: " if path else ""
        raise ApiError(f"{where}{message}.", path[0] if path else None) from None


def _names_a_field(part: int | str) -> bool:
    """pydantic also puts the members of unions in a location."""
    return isinstance(part, int) or (part.isidentifier() and part.islower() and part != "str")
