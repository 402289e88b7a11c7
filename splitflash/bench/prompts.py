"""Reads a file of prompts: JSONL, a JSON array, CSV, or plain text with a prompt on each line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from splitflash.errors import SetupError
from splitflash.textfile import read_text

_BUNDLED_PROMPTS = Path(__file__).parent / "prompts.jsonl"
# The first of these keys, or CSV columns, that a record has holds its prompt.
_PROMPT_KEYS = ("prompt", "question", "instruction", "turns", "text")
_STARTS_LIKE_JSON = re.compile(r'\s*[\[{][\s{]*"')
_CSV_DELIMITERS = ",;\t|"


class _Record(NamedTuple):
    location: str  # such as "line 3", for error messages
    value: Any  # the prompt, or a dict that holds it


class _BadRecordError(Exception):
    """A record is unusable. The message begins with its location, and lacks the file's name."""


def read_prompts(path: Path | None = None) -> list[str]:
    """Return the prompts in a file, or the bundled prompts if there is no file.

    A bad file raises SetupError, which names the line.
    """
    path = path or _BUNDLED_PROMPTS
    try:
        prompts = [_extract_prompt(record) for record in _read_records(path)]
    except _BadRecordError as error:
        raise SetupError(f"{path}, {error}") from None
    if not prompts:
        raise SetupError(f"{path} has no prompts")
    return prompts


def _read_records(path: Path) -> Iterator[_Record]:
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _csv_records(text)
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_LIKE_JSON.match(text):
        return _json_records(text)
    return _line_records(text)


def _line_records(text: str) -> Iterator[_Record]:
    for line_number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield _Record(f"line {line_number}", line.strip())


def _json_records(text: str) -> Iterator[_Record]:
    """Yield JSON values that follow one another, on one line each or not. An array is its items."""
    decoder = json.JSONDecoder()
    line_number = 1
    end = 0  # of the last value
    while (start := _skip_whitespace(text, end)) < len(text):
        line_number += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _BadRecordError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
        if isinstance(value, list):
            for item_number, item in enumerate(value, start=1):
                yield _Record(f"line {line_number}, item {item_number}", item)
        else:
            yield _Record(f"line {line_number}", value)
        line_number += text.count("\n", start, end)


def _skip_whitespace(text: str, offset: int) -> int:
    while offset < len(text) and text[offset].isspace():
        offset += 1
    return offset


def _csv_records(text: str) -> Iterator[_Record]:
    """Yield the rows after the header. The delimiter is the first with which a header is found."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for delimiter in _CSV_DELIMITERS:
        rows = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        header = _find_header(rows)
        if header:
            break
    else:
        keys = ", ".join(_PROMPT_KEYS)
        raise _BadRecordError(f"line 1: no header names a column of prompts: {keys}")

    try:
        for row in rows:
            cells = _normalize_cells(row)
            if any(cells[len(header) :]):
                raise csv.Error(f"more fields than the header has. Quote any with {delimiter!r}")
            # Files that were joined together repeat their header.
            if any(cells) and cells != header:
                yield _Record(f"line {rows.line_num}", dict(zip(header, row, strict=False)))
    except csv.Error as error:
        raise _BadRecordError(f"line {rows.line_num}: {error}") from None


def _find_header(rows: Iterator[list[str]]) -> list[str] | None:
    """Consume rows up to the first that names a column of prompts, and return that row."""
    try:
        for row in rows:
            cells = _normalize_cells(row)
            if any(cell in _PROMPT_KEYS for cell in cells):
                return cells
    except csv.Error:
        pass  # the file has another delimiter, under which its quotes make sense
    return None


def _normalize_cells(row: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in row]


def _extract_prompt(record: _Record) -> str:
    prompt = record.value
    if isinstance(record.value, dict):
        fields = {key.strip().lower(): value for key, value in record.value.items()}
        key = next((key for key in _PROMPT_KEYS if key in fields), None)
        if key is None:
            raise _BadRecordError(f"{record.location}: none of the keys {', '.join(_PROMPT_KEYS)}")
        prompt = fields[key]
        if key == "turns" and isinstance(prompt, list) and prompt:  # MT-Bench's form
            prompt = prompt[0]
        if key == "instruction" and isinstance(prompt, str) and fields.get("input"):  # Alpaca's
            prompt = f"{prompt}\n\n{fields['input']}"
    if not isinstance(prompt, str) or not prompt.strip():
        shown = json.dumps(prompt)[:40]
        raise _BadRecordError(f"{record.location}: the prompt must be text, and is {shown}")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise _BadRecordError(f"{record.location}: the prompt has half of a surrogate pair")
    return prompt
