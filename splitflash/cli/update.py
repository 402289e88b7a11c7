"""Implements `splitflash doctor`, which prints the findings of bench/checkup.py."""

from rich.console import Console
from rich.text import Text
from typer import Exit

from splitflash.bench.checkup import run_checks
from splitflash.cli.options import Flags

_STYLE_OF_GRADE = {"ok": "green", "warn": "yellow", "fail": "red"}


def update(flags: Flags) -> None:
    """Check what serving needs on this machine, and say how to mend what is missing."""
    config = flags.load()
    console = Console(highlight=False, soft_wrap=True)
    exit_status = 0
    for subject, finding in run_checks(config):
        grade = Text(f"{finding.grade:5}", style=_STYLE_OF_GRADE[finding.grade])
        console.print(Text.assemble(grade, f"{subject:8}{finding.detail}"))
        if finding.grade == "fail":
            exit_status = 1
    raise Exit(exit_status)
