"""Implements `splitflash serve`: reads the flags, and then runs cluster/serve.py."""

import logging
import os
from contextlib import suppress
from typing import Annotated

from typer import Exit, Option

from splitflash.cli.options import AdminKey, ApiKey, Flags
from splitflash.signals import signals_deferred, signals_interrupt

log = logging.getLogger(__name__)


def serve(
    flags: Flags,
    topology: Annotated[
        str | None, Option(help="Such as 1P1D (the default), 2P3D or aggregated.")
    ] = None,
    host: Annotated[str | None, Option(help="Where to listen.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="0 takes a free one.", show_default="8000")] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    allowed_origins: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let its web pages call the API (CORS). Repeatable."),
    ] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    config = flags.load(
        topology,
        host=host,
        port=port,
        served_model_name=served_model_name,
        api_key=api_key,
        admin_key=admin_key,
        allowed_origins=allowed_origins or None,
    )
    if config.api_key is None and os.environ.get("VLLM_API_KEY"):
        log.warning("The server needs no key: VLLM_API_KEY is not read. Set SPLITFLASH_API_KEY.")
    if config.admin_key and config.admin_key == config.api_key:
        log.warning("admin_key is the API key, so every client can make the server load files.")
    # The workers of an embedded Ray would inherit these, and only the router needs them.
    for variable in ("SPLITFLASH_API_KEY", "SPLITFLASH_ADMIN_KEY"):
        os.environ.pop(variable, None)
    with signals_interrupt(), suppress(KeyboardInterrupt):
        with signals_deferred():  # an interrupted import of torch may crash
            from splitflash.cluster.serve import serve as run_server

        exit_status = run_server(config)
        raise Exit(exit_status)
