"""This module is the command `splitflash run-batch`."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from splitflash.cli.options import ApiKey, Flags
from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.signals import signals_deferred, signals_interrupt

if TYPE_CHECKING:
    from splitflash.offline.batch.run import Backend

_INTERRUPTED_EXIT_STATUS = 130


def run_batch(
    flags: Flags,
    input_file: Annotated[
        Path,
        Option("--input-file", "-i", metavar="FILE", help="OpenAI's batch lines, in JSONL."),
    ],
    output_file: Annotated[
        Path,
        Option("--output-file", "-o", metavar="FILE", help="Results are appended to this."),
    ],
    url: Annotated[
        str | None, Option(help="Send the lines to this server, and load no model.")
    ] = None,
    api_key: ApiKey = None,
    served_model_name: Annotated[
        str | None, Option(help="The model's name in the lines, if it is not MODEL.")
    ] = None,
    concurrency: Annotated[
        int | None,
        Option(min=1, help="Lines in flight.", show_default="twice scheduler.max_running, or 128"),
    ] = None,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Run the lines that have an error again.")
    ] = False,
) -> None:
    """Answer a file of requests. The same command resumes a run that was interrupted."""
    from splitflash.offline.batch import run
    from splitflash.offline.batch.remote import RemoteBackend
    from splitflash.offline.settings import single_worker_config

    if "-" in (str(input_file), str(output_file)):
        raise SetupError("`-` names no file here. For a pipe, give /dev/stdin or /dev/stdout.")
    config = flags.load(served_model_name=served_model_name)
    open_backend: Callable[[], Backend]
    if url is None:
        open_backend = partial(_load_model, single_worker_config(config), concurrency)
    elif config.model_fields_set:
        given = ", ".join(sorted(config.model_fields_set))
        raise SetupError(f"with --url, the server's own settings apply. Remove these: {given}.")
    else:
        open_backend = partial(RemoteBackend, url, api_key, concurrency)

    try:
        with signals_interrupt():
            run.run_batch(input_file, output_file, open_backend, retry_failed=retry_failed)
    except KeyboardInterrupt:
        raise Exit(_INTERRUPTED_EXIT_STATUS) from None


def _load_model(config: Config, concurrency: int | None) -> "Backend":
    with signals_deferred():  # An import of torch that is interrupted may crash the process.
        from splitflash.offline.batch.local import LocalBackend

    # The worker logs the end of every request, which would bury the progress bar.
    logging.getLogger("splitflash.worker").setLevel(logging.WARNING)
    return LocalBackend(config, concurrency)
