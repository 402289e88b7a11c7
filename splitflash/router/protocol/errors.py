"""This module defines the error that ends a request, and its form in OpenAI's API."""

from typing import Any

# A message or a field's name may quote the request, which may be megabytes long.
_MAX_TEXT_CHARS = 1000


class ApiError(Exception):
    """The request cannot be served. `param` names the field at fault, if there is one."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_MAX_TEXT_CHARS])
        self.param = param and param[:_MAX_TEXT_CHARS]
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        """Return the JSON body of the error response."""
        error = {"message": str(self), "type": self._type(), "param": self.param, "code": self.code}
        return {"error": error}

    def headers(self) -> dict[str, str]:
        """Return the headers that tell a client whether to try again."""
        if self.status == 500:
            # OpenAI's clients retry a 500 twice, and this request may be what kills the workers.
            return {"X-Should-Retry": "false"}
        if self.status == 408:
            return {"Connection": "close"}
        if self.status in (429, 503):
            return {"Retry-After": "1"}
        return {}

    def _type(self) -> str:
        if self.status == 401:
            return "authentication_error"
        if self.status == 429:
            return "rate_limit_error"
        if self.status >= 500:
            return "server_error"
        return "invalid_request_error"
