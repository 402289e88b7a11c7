"""This module has the /update routes, which replace the workers with others while serving."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from fastapi import FastAPI, Request
from pydantic import ConfigDict, Field

from splitflash.config.schema import Settings
from splitflash.errors import SetupError
from splitflash.router.api.auth import Key, require_admin_key
from splitflash.router.api.intake import Intake
from splitflash.router.api.openapi import request_body_spec
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import Body


class UpdateRequest(Body):
    model_config = ConfigDict(extra="forbid")

    settings: dict[str, Any] = Field(default_factory=dict)
    allow_pause: bool = False


class BusyError(SetupError):
    """An update is under way, so the workers cannot be changed in any other way now."""


class Updater(Protocol):
    """Replaces workers for the router. Its methods may be called from any thread."""

    def begin(self, settings: Settings, *, allow_pause: bool) -> dict[str, Any]:
        """Start an update and return its progress. Raise `SetupError` if it is refused."""

    def progress(self) -> dict[str, Any]:
        """Return the body of `GET /update`."""


def add_update_routes(
    app: FastAPI, intake: Intake, get_updater: Callable[[], Updater], admin_key: Key | None
) -> None:
    def authorize(request: Request) -> None:
        if admin_key is None:
            raise ApiError(
                "Updates are off, since they load files and this server has no admin_key. "
                "Start it with --admin-key or SPLITFLASH_ADMIN_KEY.",
                status=403,
            )
        require_admin_key(request, admin_key)

    @app.get("/update")
    async def update_progress(request: Request) -> dict[str, Any]:
        """Returns how the latest update stands, and why it failed if it did."""
        authorize(request)
        return get_updater().progress()

    @app.post("/update", openapi_extra=request_body_spec(UpdateRequest))
    async def update(request: Request) -> dict[str, Any]:
        """Begins to replace the workers by ones with these settings, and does not wait for it."""
        authorize(request)
        body = await intake.parse(request, UpdateRequest)
        begin = get_updater().begin
        try:
            return await asyncio.to_thread(begin, body.settings, allow_pause=body.allow_pause)
        except BusyError as error:
            raise ApiError(str(error), status=409) from None
        except SetupError as error:
            raise ApiError(str(error), "settings") from None
