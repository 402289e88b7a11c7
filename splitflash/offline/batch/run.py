"""This module runs a batch: it finds the lines that have no result yet, and gets them one."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from splitflash.errors import SetupError
from splitflash.offline.batch.input_file import InputLine, read_input
from splitflash.offline.batch.output_file import OutputFile, Response
from splitflash.offline.progress import ProgressBar

log = logging.getLogger(__name__)


class Backend(Protocol):
    def answer(
        self, lines: list[InputLine], on_response: Callable[[InputLine, Response], None]
    ) -> None:
        """Call `on_response` for each line as soon as it ends, on the caller's thread."""


def run_batch(
    input_path: Path,
    output_path: Path,
    open_backend: Callable[[], Backend],
    *,
    retry_failed: bool = False,
) -> None:
    """Append a result for each input line that has none in the output.

    Both files are checked before `open_backend` is called, and it is not called if no request is
    left: loading a model may take minutes.
    """
    lines = read_input(input_path)
    if output_path.is_file() and output_path.samefile(input_path):
        raise SetupError(f"{output_path} is the input file. Name another --output-file.")

    with OutputFile(output_path, lines, retry_failed=retry_failed) as output:
        if output.done_ids:
            models = ", ".join(sorted(output.model_names)) or "no model"
            log.info("Resuming after %d lines, answered by %s", len(output.done_ids), models)
        requests = []
        for line in lines:
            if line.id in output.done_ids:
                continue
            if line.problem:
                output.append(line, response=None)
            else:
                requests.append(line)
        try:
            if requests:
                _answer(requests, open_backend(), output, num_lines=len(lines))
        finally:
            _log_summary(output, output_path, num_lines=len(lines))


def _answer(
    requests: list[InputLine], backend: Backend, output: OutputFile, *, num_lines: int
) -> None:
    with ProgressBar(num_lines, num_done=len(output.done_ids)) as progress:

        def on_response(line: InputLine, response: Response) -> None:
            output.append(line, response)
            usage = response.body.get("usage") or {}
            progress.advance(usage.get("completion_tokens") or usage.get("output_tokens", 0))

        backend.answer(requests, on_response)


def _log_summary(output: OutputFile, output_path: Path, *, num_lines: int) -> None:
    num_done = len(output.done_ids)
    summary = f"{num_done} of {num_lines} lines have a result in {output_path}."
    if output.num_failed:
        summary += f" Errors among them: {output.num_failed}. --retry-failed runs them again."
    if 0 < num_done < num_lines:
        summary += " The same command goes on from there."
    log.info("%s", summary)
