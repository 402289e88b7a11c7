"""Runs each part in a process of its own, and records its results as they come.

A CUDA fault poisons its process, and a kernel or a collective may hang. So after a crash or a
timeout, a new process takes the part's remaining checks.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup, SkippedError
from splitflash.bench.gpu.checks import checks_by_title
from splitflash.bench.gpu.report import Report
from splitflash.bench.gpu.results import Check, CheckResult, Figure, Status

OpenSetups = Callable[[], Sequence[CheckSetup]]
"""Returns a setup for each dtype. It is pickled, and called in each part's process."""

_MIN_START_TIMEOUT_S = 120  # importing torch from a cold disk is slow


# A part's process sends these, and between the first two a check's findings.


class _CheckStarted(NamedTuple):
    title: str


class _CheckEnded(NamedTuple):
    status: Status
    reason: str = ""


class _Crashed(NamedTuple):
    reason: str


class _PartEnded(NamedTuple):
    pass


def run_parts(
    open_setups: OpenSetups, parts: Sequence[str], report: Report, timeout_s: float
) -> int:
    """Run the checks that the report lacks, print a summary, and return the exit status."""
    started_at = time.monotonic()
    for part in parts:
        while part not in report.finished_parts:
            _PartRun(part, report, timeout_s).run(open_setups)

    figures = [figure for result in report.results for figure in result.figures]
    if with_targets := [figure for figure in figures if figure.has_target]:
        print("\nFigures against their targets:", *with_targets, sep="\n  ")
    failures = [result for result in report.results if result.status == "failed"]
    if failures:
        print("\nFailed:", *(f"{each.part}: {each.check}" for each in failures), sep="\n  ")
    print(f"\nThe results are in {report.path}.")
    print(f"{len(failures) or 'None'} failed in {time.monotonic() - started_at:.0f} s.")
    return 1 if failures else 0


class _PartRun:
    """Follows one process, until its part has ended or the process is of no more use."""

    def __init__(self, part: str, report: Report, timeout_s: float) -> None:
        self._part = part
        self._report = report
        self._timeout_s = timeout_s
        self._result: CheckResult | None = None  # of the check that is running
        self._check_started_at = time.monotonic()

    def run(self, open_setups: OpenSetups) -> None:
        done = {result.check for result in self._report.results if result.part == self._part}
        with _part_process(open_setups, self._part, done) as receive:
            timeout_s = max(self._timeout_s, _MIN_START_TIMEOUT_S)
            while True:
                message = receive(timeout_s)
                timeout_s = self._timeout_s
                self._record(message)
                self._report.save()
                if isinstance(message, _Crashed | _PartEnded):
                    return

    def _record(self, message: object) -> None:
        match message:
            case _CheckStarted(title):
                self._start_check(title)
            case _CheckEnded(status, reason):
                self._end_check(status, reason)
            case _Crashed(reason):
                if self._result is None:  # no check is to blame, so a new process would fail too
                    self._start_check(f"the start of {self._part}")
                    self._report.finished_parts.append(self._part)
                self._end_check("failed", reason)
            case _PartEnded():
                self._report.finished_parts.append(self._part)
            case finding:
                assert self._result
                if isinstance(finding, Figure):
                    self._result.figures.append(finding)
                else:
                    self._result.notes.append(str(finding))
                print(f"ok    {self._result.check}: {finding}", flush=True)

    def _start_check(self, title: str) -> None:
        self._result = CheckResult(part=self._part, check=title)
        self._report.results.append(self._result)
        self._check_started_at = time.monotonic()

    def _end_check(self, status: Status, reason: str) -> None:
        result = self._result
        assert result
        result.status = status
        result.reason = reason
        result.seconds = round(time.monotonic() - self._check_started_at, 1)
        if status != "ok":
            label = "skip" if status == "skipped" else "FAIL"
            print(f"{label}  {result.check}: {reason}", flush=True)
        self._result = None


@contextmanager
def _part_process(
    open_setups: OpenSetups, part: str, done: set[str]
) -> Iterator[Callable[[float], object]]:
    """Start a part's process, and give a function that waits for its next message.

    Leaving ends the process and all that it has started, which frees their GPU memory.
    """
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run_part, args=(open_setups, part, done, writer))
    process.start()
    writer.close()

    def receive(timeout_s: float) -> object:
        if not reader.poll(timeout_s):
            return _Crashed(f"it gave no result for {timeout_s:g} s, and was stopped")
        try:
            return reader.recv()
        except EOFError:
            process.join(timeout_s)
            return _Crashed(f"its process ended with status {process.exitcode}")

    try:
        yield receive
    finally:
        assert process.pid
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join(timeout=30)
        reader.close()


def _run_part(open_setups: OpenSetups, part: str, done: set[str], writer: Connection) -> None:
    """Run a part's checks but those that are `done`. This is the main function of its process."""
    os.setsid()  # so that its own children can be ended with it
    os.set_inheritable(writer.fileno(), False)  # they must not keep the pipe open
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    try:
        for title, check in checks_by_title(part, open_setups()).items():
            if title not in done:
                writer.send(_CheckStarted(title))
                writer.send(_run_check(check, writer.send))
    except Exception:
        writer.send(_Crashed(traceback.format_exc()))
    else:
        writer.send(_PartEnded())


def _end_with_the_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor
    supervisor.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _run_check(check: Check, send: Callable[[object], None]) -> _CheckEnded:
    """Send the check's findings. An error that the check did not raise itself passes through."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        findings = check()
        for finding in [findings] if isinstance(findings, str | Figure) else findings:
            send(finding)
    except SkippedError as reason:
        return _CheckEnded("skipped", str(reason))
    except CheckError as reason:
        return _CheckEnded("failed", str(reason))
    return _CheckEnded("ok")
