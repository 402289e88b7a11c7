"""This module draws the progress bar of `LLM` and `run-batch`."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


class ProgressBar:
    """Shows finished requests and generated tokens a second, if stderr is a terminal."""

    def __init__(self, num_requests: int, *, num_done: int = 0, enabled: bool = True) -> None:
        self._progress = Progress(
            TextColumn("Generating"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[tokens_per_s]:,.0f} tokens/s"),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=2,  # Drawing takes the GIL from the steps.
            redirect_stdout=False,
        )
        self._task = self._progress.add_task(
            "", total=num_requests, completed=num_done, tokens_per_s=0
        )
        self._is_shown = enabled and sys.stderr.isatty()
        self._started_at = time.monotonic()
        self._num_tokens = 0

    def __enter__(self) -> Self:
        if self._is_shown:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            self._progress.stop()

    def advance(self, num_generated_tokens: int) -> None:
        """Count one finished request."""
        self._num_tokens += num_generated_tokens
        tokens_per_s = self._num_tokens / (time.monotonic() - self._started_at)
        self._progress.update(self._task, advance=1, tokens_per_s=tokens_per_s)
