"""The `splitflash` command. Each command imports what it needs, so that `--help` is quick."""

import sys

import typer

from splitflash.cli import bench, chat, doctor, run_batch, scale, serve, status, train
from splitflash.errors import SetupError
from splitflash.logs import configure_logging

app = typer.Typer(
    help="An LLM server that splits prefill from decode and keeps its speculative speed.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
for command in (
    serve.serve,
    chat.chat,
    run_batch.run_batch,
    status.status,
    scale.scale,
    doctor.doctor,
    train.train_draft,
):
    app.command()(command)
app.add_typer(bench.app, name="bench")


def main() -> None:
    configure_logging()
    try:
        app()
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
