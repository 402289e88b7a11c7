"""Shows a benchmark's figures: always as a table, and as JSON or a chart if asked."""

import importlib.util
import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table

from splitflash.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Run = dict[str, Any]
_CHART_TYPES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Report:
    """Checks its files at once, so that no long run ends with nowhere to write."""

    json_file: Path | None = None
    plot_file: Path | None = None

    def __post_init__(self) -> None:
        for path in filter(None, (self.json_file, self.plot_file)):
            if path.is_dir() or not os.access(path.parent, os.W_OK):
                raise SetupError(f"cannot write {path}: name a file in a folder that exists")
        if self.plot_file and self.plot_file.suffix.lower() not in _CHART_TYPES:
            raise SetupError(f"--plot writes a file that ends in one of {', '.join(_CHART_TYPES)}")
        if self.plot_file and importlib.util.find_spec("matplotlib") is None:
            raise SetupError("--plot needs matplotlib. Install it with `pip install matplotlib`.")

    def show(
        self,
        runs: list[Run],
        columns: dict[str, str],
        method: dict[str, Any],
        draw: Callable[["Figure"], None],
    ) -> None:
        """`columns` maps each heading to a format string over a run's fields."""
        first, *others = columns
        table = Table(Column(first, no_wrap=True), *(Column(h, justify="right") for h in others))
        for run in runs:
            table.add_row(*(cell.format(**run) for cell in columns.values()))
        console = Console()  # a narrow terminal should wrap lines, and not cut figures short
        console.width = console.measure(table, options=console.options.update_width(999)).maximum
        console.print(table)
        if self.json_file:
            document = method | {"processor": _processor(), "runs": runs}
            self.json_file.write_text(json.dumps(document, indent=2) + "\n")
        if self.plot_file:
            from matplotlib.figure import Figure

            figure = Figure(figsize=(9, 3.2), layout="constrained")
            draw(figure)
            figure.savefig(self.plot_file, dpi=150)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
