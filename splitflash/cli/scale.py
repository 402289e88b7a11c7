"""`splitflash scale`."""

import time
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from splitflash.cli.options import ApiKey, Url
from splitflash.client import DEFAULT_URL, Client
from splitflash.config.load import parse_topology
from splitflash.errors import SetupError

_POLL_S = 0.2


def scale(
    topology: Annotated[str | None, Argument(help="Such as 2P3D, or aggregated.")] = None,
    prefill: Annotated[int | None, Option(min=0, help="How many prefill workers.")] = None,
    decode: Annotated[int | None, Option(min=1, help="How many decode workers.")] = None,
    wait: Annotated[bool, Option(help="Until the workers are ready, or have drained.")] = True,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Add or drain workers of a running server."""
    shape = parse_topology(topology) if topology else {}
    replicas = {path.removesuffix(".replicas"): count for path, count in shape.items()}
    replicas |= {k: v for k, v in {"prefill": prefill, "decode": decode}.items() if v is not None}
    if not replicas:
        raise SetupError("give a topology such as 2P3D, or --prefill or --decode")
    client, console = Client(url, api_key), Console(highlight=False)
    state = client.json("/scale", replicas)
    goal = f"{state['prefill']}P{state['decode']}D"
    with console.status(f"Scaling to {goal}"):
        while wait and not state["reached"]:
            if state["error"]:
                raise SetupError(f"{state['error']} The server keeps trying, until scaled again.")
            time.sleep(_POLL_S)
            state = client.json("/scale")
    console.print(f"The server {'runs' if state['reached'] else 'is scaling to'} {goal}.")
