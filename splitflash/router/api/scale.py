"""This module has the /scale routes, which change how many workers there are."""

import asyncio
from collections.abc import Callable
from ipaddress import ip_address
from typing import Annotated, Any, Protocol

from fastapi import FastAPI, Request
from pydantic import ConfigDict, Field

from splitflash.config.schema import RoleName
from splitflash.errors import SetupError
from splitflash.router.api.auth import Key, require_admin_key
from splitflash.router.api.intake import Intake
from splitflash.router.api.openapi import request_body_spec
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import Body

_MAX_REPLICAS = 1024


class ScaleRequest(Body):
    model_config = ConfigDict(extra="forbid")

    prefill: Annotated[int, Field(ge=0, le=_MAX_REPLICAS)] | None = None
    decode: Annotated[int, Field(ge=1, le=_MAX_REPLICAS)] | None = None


class Scaler(Protocol):
    """Starts and stops workers for the router. Its methods may be called from any thread."""

    def scale(self, replicas: dict[RoleName, int]) -> None:
        """Set the numbers of workers to work towards. Raise `SetupError` if they cannot be had."""

    def progress(self) -> dict[str, Any]:
        """Return the body of `GET /scale`."""


def add_scale_routes(
    app: FastAPI,
    intake: Intake,
    get_scaler: Callable[[], Scaler],
    admin_key: Key | None,
    *,
    has_api_key: bool,
) -> None:
    @app.get("/scale")
    async def progress() -> dict[str, Any]:
        """Returns the numbers wanted, whether they are reached, and why a start last failed."""
        return get_scaler().progress()

    @app.post("/scale", openapi_extra=request_body_spec(ScaleRequest))
    async def scale(request: Request) -> dict[str, Any]:
        """Sets the numbers of workers wanted, and returns without waiting for them."""
        if admin_key:
            require_admin_key(request, admin_key)
        elif not has_api_key and not _is_from_local_program(request):
            raise ApiError("Without an API key, only this host may scale the server.", status=403)
        body = await intake.parse(request, ScaleRequest)
        replicas: Any = body.model_dump(exclude_none=True)
        try:
            await asyncio.to_thread(get_scaler().scale, replicas)
        except SetupError as error:
            raise ApiError(str(error), status=409) from None
        return get_scaler().progress()


def _is_from_local_program(request: Request) -> bool:
    # A web page's request comes from loopback too, but the browser adds an Origin header to it.
    if request.client is None or "origin" in request.headers:
        return False
    try:
        return ip_address(request.client.host).is_loopback
    except ValueError:
        return False
