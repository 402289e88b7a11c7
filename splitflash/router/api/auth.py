"""This module checks the API key."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from splitflash.router.api.http import error_response
from splitflash.router.protocol.errors import ApiError

PROBE_PATHS = ("/health", "/live")


class ApiKeyMiddleware:
    """Demands the key on every path but the probes, so that no new route can forget to."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key_digest = hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBE_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        error = ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        await error_response(error, scope)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        """Accept OpenAI's header or Anthropic's. A client may send both, with a dummy in one."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        has_bearer_key = self._is_key(token) and scheme.lower() == "bearer"
        return has_bearer_key or self._is_key(headers.get("x-api-key", ""))

    def _is_key(self, key: str) -> bool:
        # Digests are compared, so that the time taken does not even reveal the key's length.
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return hmac.compare_digest(digest, self._key_digest)
