"""Shows a benchmark's figures: always as a table, and as JSON or a chart if the user asks."""

import importlib.util
import json
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from splitflash.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Run = dict[str, Any]
"""The figures of one measured case, by name. They are a row of the table, and a JSON object."""

Column = str | Callable[[Run], str]
"""A cell is made by a format string over a run's fields, or by a function of the run."""

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Report:
    """Names the files that a benchmark writes.

    Creating a report checks the files, so that no long run ends with nowhere to write.
    """

    json_file: Path | None = None
    plot_file: Path | None = None

    def __post_init__(self) -> None:
        for path in self._files:
            _check_writable(path)
        if len({path.resolve() for path in self._files}) < len(self._files):
            raise SetupError("--json and --plot name the same file")
        if self.plot_file is None:
            return
        if self.plot_file.suffix.lower() not in _CHART_SUFFIXES:
            suffixes = ", ".join(_CHART_SUFFIXES)
            raise SetupError(f"--plot writes a file that ends in one of {suffixes}")
        if importlib.util.find_spec("matplotlib") is None:
            raise SetupError("--plot needs matplotlib. Install it with `pip install matplotlib`.")

    @property
    def _files(self) -> list[Path]:
        return [path for path in (self.json_file, self.plot_file) if path]

    def refuse_to_replace(self, input_file: Path | None) -> None:
        """Raise SetupError if the report would replace a file that the benchmark reads."""
        for path in self._files:
            with suppress(OSError):  # the reader says what is wrong with an input
                if input_file and path.is_file() and path.samefile(input_file):
                    raise SetupError(f"cannot write {path}: it is an input of this command")

    def show(
        self,
        runs: list[Run],
        columns: Mapping[str, Column],
        method: dict[str, Any],
        draw: Callable[["Figure"], None],
    ) -> None:
        """Print the runs as a table, and write the files that were asked for.

        `columns` are by heading. `method` says how the runs were made, and goes into the JSON file.
        `draw` fills the chart's empty figure.
        """
        print_table(runs, columns)
        self.save(runs, method, draw)

    def save(
        self, runs: list[Run], method: dict[str, Any], draw: Callable[["Figure"], None]
    ) -> None:
        """Write the files as `show` does, and print nothing."""
        if self.json_file:
            document = method | {"processor": _describe_processor(), "runs": runs}
            with _writing(self.json_file):
                self.json_file.write_text(json.dumps(document, indent=2) + "\n")
        if self.plot_file:
            from matplotlib.figure import Figure

            figure = Figure(figsize=(9, 3.2), layout="constrained")
            draw(figure)
            with _writing(self.plot_file):
                figure.savefig(self.plot_file, dpi=150)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _check_writable(path: Path) -> None:
    """Raise SetupError unless the file can be written. It is left as it was."""
    with _writing(path):
        if path.is_dir() or not path.parent.is_dir():
            raise SetupError(f"cannot write {path}: name a file in a folder that exists")
        if not path.exists():
            path.touch()
            path.resolve().unlink()  # the path may be a link to a file that is yet to be made
        elif not os.access(path, os.W_OK):  # opening a named pipe would end its reader's input
            raise SetupError(f"cannot write {path}: it is read-only")


def print_table(runs: list[Run], columns: Mapping[str, Column]) -> None:
    first_heading, *other_headings = columns
    table = Table()
    table.add_column(first_heading, no_wrap=True)
    for heading in other_headings:
        table.add_column(heading, justify="right")
    for run in runs:
        table.add_row(*(_cell(column, run) for column in columns.values()))
    # In a narrow terminal rich would cut figures short, so it is told that the table fits.
    console = Console(markup=False, emoji=False)  # a cell may have a name that the user gave
    console.width = console.measure(table, options=console.options.update_width(999)).maximum
    console.print(table)


def _cell(column: Column, run: Run) -> str:
    return column.format(**run) if isinstance(column, str) else column(run)


def _describe_processor() -> str:
    name = platform.machine()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
            break
    return f"{name}, {len(os.sched_getaffinity(0))} cores"
