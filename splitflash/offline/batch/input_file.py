"""This module reads a batch's input: one JSON object a line, with `custom_id`, `url` and `body`."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitflash.errors import SetupError
from splitflash.router.protocol.chat import ChatRequest, RequestBody
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.protocol.responses.body import ResponsesRequest
from splitflash.textfile import read_text

BODY_TYPES: dict[str, type[RequestBody | ResponsesRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}
# An output file is read again on resuming, so this has the version of how its ids are made.
LINE_ID_PREFIX = "batch_req_v1_"

CustomId = str | int


@dataclass(frozen=True)
class InputLine:
    """Holds one line: either a request, or the problem that keeps it from being one."""

    number: int  # Lines count from 1, blank ones included, as in an editor.
    # This is a hash of the line's content. The output repeats it, which is how a later run knows
    # that a result answers this very request.
    id: str
    custom_id: CustomId | None
    url: str = ""
    body: bytes = b""
    problem: str = ""


class _BadLineError(Exception):
    """The line is no request. Its message goes into the output."""


def read_input(path: Path) -> list[InputLine]:
    """Return every line that is not blank. Raise `SetupError` if the file as a whole is wrong."""
    text = read_text(path)
    if not text.strip():
        raise SetupError(f"{path} is empty")
    if _is_one_json_document(text):
        raise SetupError(
            f"{path} is one JSON document, but a batch has one request on each line. "
            "`jq -c '.[]'` converts a list, and `jq -c .` an indented object."
        )
    lines = []
    line_numbers: dict[CustomId, int] = {}
    # `splitlines` would also split at U+2028 and its like, which a JSON string may hold as it is.
    for number, line_text in enumerate(text.split("\n"), start=1):
        # Files that were joined with `cat` have byte order marks in the middle.
        if line_text := line_text.strip().removeprefix("\ufeff"):
            lines.append(_parse_line(number, line_text, line_numbers))
    return lines


def encode_json(value: Any) -> bytes:
    """Encode JSON with its text left readable. Only half a surrogate pair becomes an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def _is_one_json_document(text: str) -> bool:
    """Return whether the text is a JSON list, or one object that is spread over several lines."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(document, list) or "\n" in text.strip()


def _parse_line(number: int, text: str, line_numbers: dict[CustomId, int]) -> InputLine:
    """Parse one line, and add its `custom_id` to `line_numbers`."""
    custom_id = None
    try:
        fields = _parse_object(text)
        custom_id = _unique_custom_id(fields, line_numbers)
        line_numbers[custom_id] = number
        url, body = _url_and_body(fields)
    except _BadLineError as problem:
        line_id = _line_id(encode_json([number, text, str(problem)]))
        return InputLine(number, line_id, custom_id, problem=str(problem))
    line_id = _line_id(encode_json([custom_id, url]) + body)
    return InputLine(number, line_id, custom_id, url=url, body=body)


def _parse_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise _BadLineError(f"This is not valid JSON. {error.msg}: column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise _BadLineError("This JSON is nested too deep, or has too long a number.") from None
    if not isinstance(fields, dict):
        raise _BadLineError("A line must be a JSON object, with custom_id, url and body.")
    return fields


def _unique_custom_id(fields: dict[str, Any], line_numbers: dict[CustomId, int]) -> CustomId:
    custom_id = fields.get("custom_id")
    if custom_id is None or custom_id == "":
        raise _BadLineError("custom_id is missing.")
    if isinstance(custom_id, bool) or not isinstance(custom_id, str | int):
        raise _BadLineError("custom_id must be a string or an integer.")
    if custom_id in line_numbers:
        # This line's error gets no custom_id, so that it cannot hide the first line's answer.
        first_number = line_numbers[custom_id]
        raise _BadLineError(f"The custom_id {custom_id!r} is already used on line {first_number}.")
    return custom_id


def _url_and_body(fields: dict[str, Any]) -> tuple[str, bytes]:
    if str(fields.get("method") or "POST").upper() != "POST":
        raise _BadLineError("method must be POST.")
    url = fields.get("url")
    if not isinstance(url, str) or url not in BODY_TYPES:
        raise _BadLineError(f"url must be {' or '.join(BODY_TYPES)}.")
    body = fields.get("body")
    if not isinstance(body, dict):
        raise _BadLineError("body must be a JSON object.")
    # A result is always one whole reply.
    body.pop("stream", None)
    body.pop("stream_options", None)
    # The order of the body's own keys must not change the line's id. The order within them stays,
    # because that of a schema's properties shapes the answer.
    return url, encode_json(dict(sorted(body.items())))


def _line_id(content: bytes) -> str:
    return LINE_ID_PREFIX + hashlib.sha256(content).hexdigest()[:32]
