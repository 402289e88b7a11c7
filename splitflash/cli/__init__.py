"""The `splitflash` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from splitflash.cli import bench, chat, doctor, plan, run_batch, scale, serve, status, train, update
from splitflash.cli.options import add_model_command
from splitflash.errors import SetupError
from splitflash.logs import configure_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
add_model_command(app, serve.serve)
app.command()(chat.chat)
add_model_command(app, run_batch.run_batch)
app.command()(status.status)
app.command()(scale.scale)
add_model_command(app, update.update)
add_model_command(app, plan.plan)
add_model_command(app, doctor.doctor)
app.command()(train.train_draft)
app.add_typer(bench.app, name="bench")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"splitflash {version('splitflash')}")
        raise typer.Exit


@app.callback()
def _global_flags(
    _: Annotated[
        bool,
        typer.Option(
            "--version",
            "-v",
            help="Show the version and exit.",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    """An LLM server that splits prefill from decode and keeps its speculative speed."""


def main() -> None:
    configure_logging()
    try:
        app()
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
