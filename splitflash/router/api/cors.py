"""This module lets web pages of the origins in `allowed_origins` call the server."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from splitflash.router.api.http import json_response
from splitflash.router.protocol.errors import ApiError

# A page can read only the headers that are named to it. The SDKs read these.
_EXPOSED_HEADERS = ("X-Request-Id", "Request-Id", "Retry-After", "X-Should-Retry")


class AllowedOriginsMiddleware(CORSMiddleware):
    """Answers preflights, and marks every other response for the origins that may read it."""

    def __init__(self, app: ASGIApp, origins: list[str]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # Each SDK adds headers of its own.
            expose_headers=_EXPOSED_HEADERS,
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        """Refuse in the form of every other error, so that the log names the origin."""
        response = super().preflight_response(request_headers)
        if response.status_code == 200:
            return response
        reason = bytes(response.body).decode()
        error = ApiError(f"{reason}, for {request_headers['origin']}. See --allowed-origins.")
        return json_response(error.body(), error.status)
