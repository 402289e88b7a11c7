"""Reads a file of prompts: JSONL, a JSON array, CSV, or plain text with a prompt on each line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splitflash.errors import SetupError
from splitflash.textfile import read_text

_SHIPPED = Path(__file__).parent / "prompts.jsonl"
_KEYS = ("prompt", "question", "instruction", "turns", "text")
_LIKE_JSON = re.compile(r'\s*[\[{][\s{]*"')

Records = Iterator[tuple[str, Any]]
"""Each with where it stands in the file."""


class _BadRecordError(Exception):
    pass


def read_prompts(path: Path | None = None) -> list[str]:
    path = path or _SHIPPED
    try:
        prompts = [_prompt(place, record) for place, record in _records(path, read_text(path))]
    except _BadRecordError as error:
        raise SetupError(f"{path}, {error}") from None
    if not prompts:
        raise SetupError(f"{path} has no prompts")
    return prompts


def _records(path: Path, text: str) -> Records:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _table(text)
    if suffix in (".json", ".jsonl", ".ndjson") or _LIKE_JSON.match(text):
        return _json_values(text)
    lines = enumerate(text.split("\n"), start=1)
    return ((f"line {number}", line.strip()) for number, line in lines if line.strip())


def _json_values(text: str) -> Records:
    """Values one after another, on a line each or not. An array counts as its items."""
    decoder, offset, line = json.JSONDecoder(), 0, 1
    while (start := _skip_space(text, offset)) < len(text):
        line += text.count("\n", offset, start)
        try:
            value, offset = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _BadRecordError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
        if isinstance(value, list):
            for number, item in enumerate(value, start=1):
                yield f"line {line}, item {number}", item
        else:
            yield f"line {line}", value
        line += text.count("\n", start, offset)


def _skip_space(text: str, offset: int) -> int:
    while offset < len(text) and text[offset].isspace():
        offset += 1
    return offset


def _table(text: str) -> Records:
    """The header is the first row that names a prompt column, and it shows the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for delimiter in ",;\t|":
        rows = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        header: list[str] = []
        try:
            for row in rows:
                cells = [cell.strip().lower() for cell in row]
                if not header:
                    header = cells if any(cell in _KEYS for cell in cells) else []
                elif any(cells[len(header) :]):
                    raise csv.Error(
                        f"more fields than the header has. Quote any with {delimiter!r}"
                    )
                elif any(cells) and cells != header:
                    yield f"line {rows.line_num}", dict(zip(header, row, strict=False))
        except csv.Error as error:
            if header:
                raise _BadRecordError(f"line {rows.line_num}: {error}") from None
        if header:
            return
    raise _BadRecordError(f"line 1: no header names a column of prompts: {', '.join(_KEYS)}")


def _prompt(place: str, record: Any) -> str:
    value = record
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        key = next((key for key in _KEYS if key in fields), None)
        if key is None:
            raise _BadRecordError(f"{place}: none of the keys {', '.join(_KEYS)}")
        value = fields[key]
        if key == "turns" and isinstance(value, list) and value:
            value = value[0]
        if key == "instruction" and isinstance(value, str) and fields.get("input"):
            value = f"{value}\n\n{fields['input']}"
    if not isinstance(value, str) or not value.strip():
        raise _BadRecordError(f"{place}: the prompt must be text, and is {json.dumps(value)[:40]}")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise _BadRecordError(f"{place}: the prompt has half of a surrogate pair")
    return value
