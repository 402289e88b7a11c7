"""This module checks the API key and the admin key."""

import hashlib
import hmac

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from splitflash.errors import SetupError
from splitflash.router.api.http import error_response
from splitflash.router.protocol.errors import ApiError

PROBE_PATHS = ("/health", "/live")
_ADMIN_PATHS = ("/scale", "/update")


class Key:
    """Recognizes one key in a request's headers, in constant time."""

    def __init__(self, key: str) -> None:
        # A key that was read from a file often ends in a line break, which no header can carry.
        stripped_key = key.encode().strip()
        if not stripped_key:  # It would match a request that has no key.
            raise SetupError("api_key and admin_key cannot be blank")
        self._digest = hashlib.sha256(stripped_key).digest()

    def is_in(self, scope: Scope) -> bool:
        """Accept OpenAI's header or Anthropic's. A client may send both, with a dummy in one."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        has_bearer_key = self._matches(token) and scheme.lower() == "bearer"
        return has_bearer_key or self._matches(headers.get("x-api-key", ""))

    def _matches(self, key: str) -> bool:
        # Digests are compared, so that the time taken does not even reveal the key's length.
        digest = hashlib.sha256(key.encode("latin-1").strip()).digest()
        return hmac.compare_digest(digest, self._digest)


class ApiKeyMiddleware:
    """Demands the key on every path but the probes, so that no new route can forget to.

    On the paths that change the workers, the admin key will do in its place.
    """

    def __init__(self, app: ASGIApp, api_key: Key, admin_key: Key | None) -> None:
        self._app = app
        self._api_key = api_key
        self._admin_key = admin_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self._refusal(scope):
            await error_response(error, scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        if scope["path"] in PROBE_PATHS or self._api_key.is_in(scope):
            return None
        if self._admin_key and scope["path"] in _ADMIN_PATHS:
            return None if self._admin_key.is_in(scope) else _admin_key_error()
        return ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")


def require_admin_key(request: Request, admin_key: Key) -> None:
    if not admin_key.is_in(request.scope):
        raise _admin_key_error()


def _admin_key_error() -> ApiError:
    return ApiError("The admin key is missing or wrong.", status=401, code="invalid_admin_key")
