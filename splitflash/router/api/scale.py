"""The route that changes how many workers there are."""

import asyncio
from collections.abc import Callable
from ipaddress import ip_address
from typing import Annotated, Any, Protocol

from fastapi import FastAPI, Request
from pydantic import ConfigDict, Field

from splitflash.config.schema import RoleName
from splitflash.errors import SetupError
from splitflash.router.api.errors import ApiError
from splitflash.router.api.guards import parse_body, read_body
from splitflash.router.api.openapi import takes
from splitflash.router.api.schema import Body

_MAX_REPLICAS = 1024


class ScaleRequest(Body):
    model_config = ConfigDict(extra="forbid")

    prefill: Annotated[int, Field(ge=0, le=_MAX_REPLICAS)] | None = None
    decode: Annotated[int, Field(ge=1, le=_MAX_REPLICAS)] | None = None


class Scaler(Protocol):
    """Both methods may be called from any thread."""

    def scale(self, replicas: dict[RoleName, int]) -> None:
        """Set the numbers to work towards. Raises `SetupError` if they cannot be had."""

    def progress(self) -> dict[str, Any]: ...


def add_scale_routes(app: FastAPI, scaler: Callable[[], Scaler], *, has_key: bool) -> None:
    @app.get("/scale")
    async def progress() -> dict[str, Any]:
        """The numbers wanted, whether they are reached, and why a start last failed."""
        return scaler().progress()

    @app.post("/scale", openapi_extra=takes(ScaleRequest))
    async def scale(request: Request) -> dict[str, Any]:
        if not has_key and not _from_this_host(request):
            raise ApiError("Without an API key, only this host may scale the server.", status=403)
        replicas: Any = parse_body(await read_body(request), ScaleRequest).model_dump(
            exclude_none=True
        )
        try:
            await asyncio.to_thread(scaler().scale, replicas)
        except SetupError as error:
            raise ApiError(str(error), status=409) from None
        return scaler().progress()


def _from_this_host(request: Request) -> bool:
    """A web page's request comes from loopback too, but its browser adds an Origin."""
    try:
        local = request.client is not None and ip_address(request.client.host).is_loopback
    except ValueError:
        return False
    return local and "origin" not in request.headers
