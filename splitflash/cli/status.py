"""Implements `splitflash status`, which shows a server's `/status` as a table."""

import contextlib
import time
from typing import Annotated

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from typer import Option

from splitflash.cli.options import ApiKey, Url
from splitflash.client import DEFAULT_URL, Client

_REFRESH_INTERVAL_S = 0.5
# Each heading has a format string over the fields of one worker in `/status`.
_NUMBER_COLUMNS = {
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
    """Show a live table of a running server's workers. Ctrl-C leaves."""
    client = Client(url, api_key)
    console = Console()
    if once or not console.is_terminal:
        console.print(_fetch_table(client))
        return
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(_fetch_table(client), auto_refresh=False) as live,
    ):
        while True:
            time.sleep(_REFRESH_INTERVAL_S)
            live.update(_fetch_table(client), refresh=True)


def _fetch_table(client: Client) -> Table:
    workers = client.json("/status")["workers"]
    table = Table("Worker", "Ready", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for heading in _NUMBER_COLUMNS:
        table.add_column(heading, justify="right")
    if not workers:
        table.caption = "The server is starting."
    for worker in workers:
        ready = "[green]yes" if worker["ready"] else "[red]no"
        numbers = [template.format(**worker) for template in _NUMBER_COLUMNS.values()]
        table.add_row(worker["name"], ready, *numbers)
    return table
