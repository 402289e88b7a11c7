"""Implements `splitflash scale`, which changes how many workers a running server has."""

import time
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from splitflash.cli.options import AdminKey, ApiKey, Url
from splitflash.client import DEFAULT_URL, Client
from splitflash.config.load import parse_topology
from splitflash.errors import SetupError

_POLL_INTERVAL_S = 0.2


def scale(
    topology: Annotated[str | None, Argument(help="Such as 2P3D, or aggregated.")] = None,
    prefill: Annotated[int | None, Option(min=0, help="How many prefill workers.")] = None,
    decode: Annotated[int | None, Option(min=1, help="How many decode workers.")] = None,
    wait: Annotated[bool, Option(help="Wait until the server has those workers.")] = True,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Add or drain workers of a running server."""
    replicas = {}
    if topology:
        for path, count in parse_topology(topology).items():
            replicas[path.removesuffix(".replicas")] = count
    if prefill is not None:
        replicas["prefill"] = prefill
    if decode is not None:
        replicas["decode"] = decode
    if not replicas:
        raise SetupError("give a topology such as 2P3D, or --prefill or --decode")

    client = Client(url, api_key, admin_key)
    console = Console(highlight=False)
    progress = client.json("/scale", replicas)
    goal = f"{progress['prefill']}P{progress['decode']}D"
    with console.status(f"Scaling to {goal}"):
        while wait and not progress["reached"]:
            if error := progress["error"]:
                raise SetupError(f"{error} The server keeps trying, until scaled again.")
            time.sleep(_POLL_INTERVAL_S)
            progress = client.json("/scale")
    if progress["reached"]:
        console.print(f"The server runs {goal}.")
    else:
        console.print(f"The server is scaling to {goal}.")
