"""Implements `splitflash update`, which replaces a running server's workers while it serves."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Exit, Option

from splitflash.cli.options import AdminKey, Flags
from splitflash.client import DEFAULT_URL, Client, RefusedError
from splitflash.config.load import given_settings
from splitflash.config.schema import Config, Settings
from splitflash.errors import SetupError

_POLL_INTERVAL_S = 0.2
_INTERRUPTED_STATUS = 130
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def update(
    flags: Flags,
    allow_pause: Annotated[
        bool,
        Option(
            "--allow-pause",
            help="Let requests wait, if the only decode worker has to end before a new one fits.",
        ),
    ] = False,
    wait: Annotated[bool, Option(help="Wait until the update has ended.")] = True,
    url: Annotated[
        str | None,
        Option(
            help="The server's address. Without it, the settings' host and port are used.",
            envvar="SPLITFLASH_URL",
            show_default=DEFAULT_URL,
        ),
    ] = None,
    admin_key: AdminKey = None,
    # With these flags of `serve`, its command line can be repeated. A change is refused by name.
    topology: Annotated[str | None, Option(hidden=True)] = None,
    host: Annotated[str | None, Option(hidden=True)] = None,
    port: Annotated[int | None, Option(hidden=True)] = None,
    served_model_name: Annotated[str | None, Option(hidden=True)] = None,
    api_key: Annotated[str | None, Option(hidden=True)] = None,
    allowed_origins: Annotated[list[str] | None, Option(hidden=True)] = None,
) -> None:
    """Change a running server's drafter, weights or workers' settings. The rest is kept."""
    config = flags.load(
        topology,
        host=host,
        port=port,
        served_model_name=served_model_name,
        api_key=api_key,
        allowed_origins=allowed_origins or None,
    )
    # A server without an admin key says that updates are off only to a client with the API key.
    api_key = config.api_key or os.environ.get("SPLITFLASH_API_KEY")
    client = Client(url or _server_url(config), api_key, admin_key or config.admin_key)
    settings = with_absolute_paths(given_settings(config))
    console = Console(highlight=False, markup=False, soft_wrap=True)
    progress = client.json("/update", {"settings": settings, "allow_pause": allow_pause})
    if not wait:
        console.print("The server is updating. GET /update says how that stands.")
        return
    try:
        progress = _follow(client, progress, console)
    except KeyboardInterrupt:
        console.print("The server goes on with the update. GET /update says how that stands.")
        raise Exit(_INTERRUPTED_STATUS) from None
    if progress["state"] == "failed":
        raise SetupError(f"the update has failed: {progress['error']}")
    console.print(progress["summary"])


def _server_url(config: Config) -> str:
    """Return where a server with these settings listens, as seen from its own host."""
    host = _LOOPBACK_BY_WILDCARD.get(config.host, config.host)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{config.port}"


def with_absolute_paths(settings: Settings) -> Settings:
    """Spell out the paths that are relative to this folder, since the server runs in another."""
    absolute = {}
    for setting, value in settings.items():
        if isinstance(value, str) and _is_local_path(setting, value):
            absolute[setting] = str(Path(value).absolute())
    return settings | absolute


def _is_local_path(setting: str, value: str) -> bool:
    if value.startswith("~"):  # The server expands this, as it does for its own flags.
        return False
    if setting.endswith("kv_cache.disk_path"):
        return True
    # A name that is not there may be a hub id, a bundled drafter or an inline template.
    with suppress(OSError):  # A template may be too long for a file's name.
        if setting == "model" or setting.endswith("speculative.model"):
            return Path(value).is_dir()
        if setting == "chat_template":
            return Path(value).is_file()
    return False


def _follow(client: Client, progress: dict[str, Any], console: Console) -> dict[str, Any]:
    """Print each step of an update, and return its progress once it has ended."""
    generation = progress["generation"]
    last_step = None
    while progress["state"] == "running":
        if progress["step"] != last_step:
            last_step = progress["step"]
            console.print(last_step)
        time.sleep(_POLL_INTERVAL_S)
        try:
            progress = client.json("/update")
        except RefusedError:
            raise
        except SetupError:
            raise SetupError(
                f"{client.url} has stopped answering during the update. If the server still runs, "
                "it goes on with the update."
            ) from None
        if progress["generation"] != generation:
            raise SetupError("another update has begun since. The log says how this one ended.")
    return progress
