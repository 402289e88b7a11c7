"""`splitflash doctor`."""

from rich.console import Console
from rich.text import Text
from typer import Exit

from splitflash.cli.options import Flags, with_model_flags

_STYLES = {"ok": "green", "warn": "yellow", "fail": "red"}


@with_model_flags
def doctor(flags: Flags) -> None:
    """Check what serving needs on this machine, and say how to mend what is missing."""
    config, console, failed = flags.load(), Console(highlight=False, soft_wrap=True), False
    from splitflash.bench.checkup import check_up

    for subject, (grade, detail) in check_up(config):
        console.print(Text.assemble((f"{grade:5}", _STYLES[grade]), f"{subject:8}{detail}"))
        failed |= grade == "fail"
    raise Exit(int(failed))
