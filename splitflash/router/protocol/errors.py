"""This module defines the error that ends a request, and its form in each API."""

from typing import Any

# A message or a field's name may quote the request, which may be megabytes long.
_MAX_TEXT_CHARS = 1000
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def is_anthropic_path(path: str) -> bool:
    return path.startswith("/v1/messages")


class ApiError(Exception):
    """The request cannot be served. `param` names the field at fault, if there is one."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_MAX_TEXT_CHARS])
        self.param = param and param[:_MAX_TEXT_CHARS]
        self.status = status
        self.code = code

    def body_for(self, path: str) -> dict[str, Any]:
        """Return the JSON body of the error response, in the form of that path's API."""
        return self.anthropic_body() if is_anthropic_path(path) else self.body()

    def body(self) -> dict[str, Any]:
        """Return the error in OpenAI's form."""
        error = {"message": str(self), "type": self._type(), "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        """Return the error in Anthropic's form, and with `param`, which that form lacks."""
        error_type = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: dict[str, Any] = {"type": error_type, "message": str(self), "param": self.param}
        if self.param == "thread":
            # The SDK's tool runner asks for a thread by default. This code makes it do without.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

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
