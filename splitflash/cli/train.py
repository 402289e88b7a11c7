"""Implements `splitflash train-draft`: checks the flags, and then runs training/run.py."""

import math
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, echo

from splitflash.bench.prompts import PROMPT_FILE_HELP, read_located_prompts
from splitflash.config.chat_template import read_chat_template
from splitflash.config.load import load_config
from splitflash.config.schema import DEFAULT_MODEL
from splitflash.errors import SetupError
from splitflash.signals import signals_interrupt

_INTERRUPTED_EXIT_STATUS = 130  # what a shell reports after Ctrl-C


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


def train_draft(
    out: Annotated[Path, Option(help="A folder for the drafter and the run.", metavar="DIR")],
    model: Annotated[
        str, Option(help="A hub id or a folder.", metavar="ID_OR_DIR")
    ] = DEFAULT_MODEL,
    prompts: Annotated[Path | None, Option(help=PROMPT_FILE_HELP, metavar="FILE")] = None,
    minutes: Annotated[
        float, Option(help="The whole run's time, generation included.", metavar="N")
    ] = 30,
    family: Annotated[
        str, Option(help="eagle3, dflash, dflash2 or dspark.", metavar="NAME")
    ] = "eagle3",
    device: Device = Device.auto,
    revision: Annotated[
        str | None, Option(help="The model's branch, tag or commit.", metavar="REV")
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="The Jinja template that it will be served with.", metavar="FILE")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None, Option(help="The template's variables, as for serve.", metavar="JSON")
    ] = None,
) -> None:
    """Train a drafter on a model's own answers. The same command resumes an interrupted run."""
    if not (math.isfinite(minutes) and minutes > 0):
        raise SetupError(f"--minutes should be above 0 (got {minutes:g})")
    located_prompts = read_located_prompts(prompts) if prompts else []
    template = read_chat_template(chat_template)
    settings = load_config(flags={"--default-chat-template-kwargs": default_chat_template_kwargs})
    try:
        with signals_interrupt():
            # Importing torch takes seconds, so other commands must not pay for it.
            from splitflash.training import run, run_folder, students

            if family not in students.STUDENTS:
                names = ", ".join(students.STUDENTS)
                raise SetupError(f"--family is one of {names}, not {family!r}")
            config = run.TrainingConfig(
                model=model,
                revision=revision,
                out=out.expanduser(),
                prompts=[located.prompt for located in located_prompts],
                minutes=minutes,
                family=family,
                device=device.value,
                prompt_locations=[located.location for located in located_prompts],
                chat_template=template,
                chat_template_kwargs=settings.chat_template_kwargs,
            )
            summary = run.train_draft(config)
    except KeyboardInterrupt:
        summary = None
    if summary is None:
        echo("Interrupted. The same command resumes the run.", err=True)
        raise Exit(_INTERRUPTED_EXIT_STATUS)

    serve_command = ["splitflash", "serve", "--model", model, "--draft", str(out)]
    shared_flags = {
        "--revision": revision,
        "--chat-template": chat_template,
        "--default-chat-template-kwargs": default_chat_template_kwargs,
    }
    for flag, value in shared_flags.items():
        if value:
            serve_command += [flag, value]
    echo(f"{summary.describe()}\nTo use the drafter:\n")
    echo(f"  {shlex.join(serve_command)}\n")
    run_files = out / run_folder.SUBFOLDER_NAME
    echo(f"A larger --minutes trains it further. Otherwise {run_files} can be removed.")
