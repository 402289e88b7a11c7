"""`splitflash status`."""

import contextlib
import time
from typing import Annotated

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from typer import Option

from splitflash.cli.options import ApiKey, Url
from splitflash.client import DEFAULT_URL, Client

_REFRESH_S = 0.5
_FIGURES = {
    "Running": "{running}",
    "Waiting": "{waiting}",
    "Pages": "{pages_in_use}/{pages_total}",
    "Transfers": "{open_transfers}",
    "Preempted": "{preemptions}",
    "Fallbacks": "{fallbacks}",
}


def status(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    once: Annotated[bool, Option("--once", help="Print it and exit, as when piped.")] = False,
) -> None:
    """A live table of a running server's workers. Ctrl-C leaves."""
    client, console = Client(url, api_key), Console()
    if once or not console.is_terminal:
        console.print(_table(client))
        return
    with contextlib.suppress(KeyboardInterrupt), Live(_table(client), auto_refresh=False) as live:
        while True:
            time.sleep(_REFRESH_S)
            live.update(_table(client), refresh=True)


def _table(client: Client) -> Table:
    workers = client.json("/status")["workers"]
    table = Table(
        *("Worker", "Ready"),
        *(Column(heading, justify="right") for heading in _FIGURES),
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
        caption=None if workers else "The server is starting.",
    )
    for worker in workers:
        ready = "[green]yes" if worker["ready"] else "[red]no"
        table.add_row(worker["name"], ready, *(cell.format(**worker) for cell in _FIGURES.values()))
    return table
