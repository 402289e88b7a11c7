"""This module appends a batch's results to its output file, and resumes from what is there.

The file is the run's only state. Each result is one line, written as soon as it is known, whose
`id` is the hash of the input line that it answers.
"""

import fcntl
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from splitflash.errors import SetupError
from splitflash.offline.batch.input_file import LINE_ID_PREFIX, CustomId, InputLine, encode_json

log = logging.getLogger(__name__)

Json = dict[str, Any]

_LINE_START = f'{{"id": "{LINE_ID_PREFIX}'.encode()
# JSON allows these in a string, but many readers of lines would split a result at them.
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"


@dataclass(frozen=True)
class Response:
    """Holds the HTTP status and the JSON body with which the API answers a request."""

    status_code: int
    body: Json


@dataclass(frozen=True)
class _SavedResult:
    """Holds what resuming needs to know of one line that an earlier run wrote."""

    line_number: int  # This counts lines of the output file.
    id: str
    custom_id: CustomId | None
    failed: bool
    model_name: str | None


class OutputFile:
    """Holds the output open and locked. Entering it finds the results of earlier runs.

    It raises `SetupError`, and changes nothing, if the file is not the output of this input.
    """

    def __init__(self, path: Path, input_lines: list[InputLine], *, retry_failed: bool) -> None:
        self.done_ids: set[str] = set()
        self.num_failed = 0
        self.model_names: set[str] = set()
        self._path = path
        self._input_lines = input_lines
        self._retry_failed = retry_failed
        self._open_files = ExitStack()
        self._file: IO[bytes]

    def __enter__(self) -> Self:
        try:
            with self._reporting_os_errors():
                self._open()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # Every line has been flushed, unless a write failed, and that has been reported already.
        with suppress(OSError):
            self._open_files.close()

    def append(self, line: InputLine, response: Response | None) -> None:
        """Write a line's result. A line that was no request has no response."""
        result = _make_result(line, response)
        data = encode_json(result)
        for line_break in _UNICODE_LINE_BREAKS:
            data = data.replace(line_break.encode(), f"\\u{ord(line_break):04x}".encode())
        with self._reporting_os_errors():
            self._file.write(data + b"\n")
            self._file.flush()

        self.done_ids.add(line.id)
        if result["error"]:
            if self.num_failed == 0:
                log.warning("The first error is on %s", result["error"]["message"])
            self.num_failed += 1
        elif response:
            self._note_model(str(response.body.get("model")))

    def _note_model(self, name: str) -> None:
        if self.model_names and name not in self.model_names:
            others = ", ".join(sorted(self.model_names))
            log.warning("%s now mixes answers from %s and from %s", self._path, others, name)
        self.model_names.add(name)

    def _open(self) -> None:
        self._file = self._open_files.enter_context(self._path.open("ab"))
        if not self._path.is_file():  # A pipe or a terminal has nothing to resume from.
            return
        self._lock()
        saved_results, torn_line_offset = self._read_saved_results()
        self._check_belongs_to_input(saved_results)

        # All checks have passed, so the file may be changed from here on.
        if torn_line_offset is not None:
            self._file.truncate(torn_line_offset)
        input_ids = {line.id for line in self._input_lines}
        outdated_line_numbers = set()
        for result in saved_results:
            if result.failed and (self._retry_failed or result.id not in input_ids):
                outdated_line_numbers.add(result.line_number)
                continue
            self.done_ids.add(result.id)
            if result.failed:
                self.num_failed += 1
            elif result.model_name:
                self.model_names.add(result.model_name)
        if outdated_line_numbers:
            self._remove_lines(outdated_line_numbers)
        self._end_last_line()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another run-batch is writing to {self._path}") from None

    def _read_saved_results(self) -> tuple[list[_SavedResult], int | None]:
        """Return the results, and the offset of the last line if a killed run left it torn."""
        results = []
        offset = 0
        with self._path.open("rb") as file:
            for line_number, data in enumerate(file, start=1):
                if result := _parse_saved_result(line_number, data):
                    results.append(result)
                elif _is_torn_line(data):
                    return results, offset
                elif data.strip():
                    raise self._refusal(f"its line {line_number} is no result of run-batch")
                offset += len(data)
        return results, None

    def _check_belongs_to_input(self, saved_results: list[_SavedResult]) -> None:
        """Refuse an answer that no input line asks for. An error's line may have been mended."""
        input_ids = {line.id for line in self._input_lines}
        input_custom_ids = {line.custom_id for line in self._input_lines}
        named_results = [result for result in saved_results if result.custom_id is not None]
        shares_a_custom_id = any(result.custom_id in input_custom_ids for result in named_results)
        for result in named_results:
            if result.id in input_ids or (result.failed and shares_a_custom_id):
                continue
            if result.custom_id in input_custom_ids:
                reason = "which is another request in this input"
            else:
                reason = "which is not in this input"
            raise self._refusal(
                f"its line {result.line_number} is for {result.custom_id!r}, {reason}"
            )

    def _refusal(self, reason: str) -> SetupError:
        return SetupError(
            f"cannot resume from {self._path}: {reason}. Nothing in it has been changed. "
            "Name another --output-file, or delete what you do not need of this one."
        )

    def _remove_lines(self, line_numbers: set[int]) -> None:
        """Replace the file with a copy that lacks these lines, so that a kill loses no other."""
        path = self._path.resolve()
        descriptor, copy_name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        copy_path = Path(copy_name)
        # The old file stays open, and so stays locked against a run that opened it just now.
        self._file = self._open_files.enter_context(os.fdopen(descriptor, "ab"))
        try:
            self._lock()
            with path.open("rb") as old_file:
                for line_number, data in enumerate(old_file, start=1):
                    if line_number not in line_numbers:
                        self._file.write(data)
            self._file.flush()
            os.fsync(descriptor)
            shutil.copymode(path, copy_path)
            copy_path.replace(path)
        finally:
            copy_path.unlink(missing_ok=True)

    def _end_last_line(self) -> None:
        """Add the final newline, if an editor or a kill left a whole result without it."""
        with self._path.open("rb") as file:
            file.seek(max(0, self._path.stat().st_size - 1))
            last_byte = file.read(1)
        if last_byte not in (b"", b"\n"):
            self._file.write(b"\n")
            self._file.flush()

    @contextmanager
    def _reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write {self._path}: {error.strerror}") from None


def _make_result(line: InputLine, response: Response | None) -> Json:
    """Build one line of OpenAI's batch output. Every failure has an `error` with its line."""
    result: Json = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
    if response is None:
        result["error"] = _make_error(line, "invalid_line", line.problem)
        return result
    result["response"] = {
        "status_code": response.status_code,
        "request_id": line.id,
        "body": response.body,
    }
    if response.status_code != 200:
        error = response.body["error"]
        code = error.get("code") or error.get("type")
        result["error"] = _make_error(line, code, error.get("message"))
    return result


def _make_error(line: InputLine, code: str, message: str) -> Json:
    return {"code": code, "message": f"line {line.number}: {message}", "line": line.number}


def _parse_saved_result(line_number: int, data: bytes) -> _SavedResult | None:
    """Return None unless the line is a whole result, in the form that `_make_result` gives it."""
    try:
        result = json.loads(data)
        failed = result["error"] is not None
        # An answer has a custom_id, and other programs' errors have no line.
        is_ours = "line" in result["error"] if failed else result["custom_id"] is not None
        if not is_ours or not result["id"].startswith(LINE_ID_PREFIX):
            return None
        if not isinstance(result["custom_id"], str | int | None):
            return None
        model_name = None if failed else str(result["response"]["body"].get("model"))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return _SavedResult(line_number, result["id"], result["custom_id"], failed, model_name)


def _is_torn_line(data: bytes) -> bool:
    """Return whether this is the start of a result, with which the file ends."""
    if data.endswith(b"\n"):
        return False
    if not data.startswith(_LINE_START):
        return _LINE_START.startswith(data)
    # Whole JSON that is no result of ours was written by some other program.
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return True
    return False
