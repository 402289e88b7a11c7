"""Reads a file of prompts: JSONL, a JSON array, CSV, or plain text with a prompt on each line.

A JSON record may also be a chat, as in a log of requests or a file for fine-tuning, or a line of an
OpenAI batch file, which has the request under "body".
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from splitflash.errors import SetupError
from splitflash.textfile import read_text

PROMPT_FILE_HELP = "JSONL, JSON or CSV of prompts or chats, a batch file, or a prompt a line."

Chat = dict[str, Any]
"""These are the fields of a chat request that make its prompt: "messages", and maybe "tools"."""

_BUNDLED_PROMPTS = Path(__file__).parent / "prompts.jsonl"
# The first of these keys, or CSV columns, that a record has holds its prompt.
_PROMPT_KEYS = ("prompt", "question", "instruction", "turns", "text")
_CHAT_KEYS = ("messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort")
_STARTS_LIKE_JSON = re.compile(r'\s*[\[{][\s{]*"')
_CSV_DELIMITERS = ",;\t|"


class LocatedPrompt(NamedTuple):
    location: str  # such as "prompts.jsonl, line 3", for error messages
    prompt: str | Chat


class _Record(NamedTuple):
    location: str  # such as "line 3", for error messages
    value: Any  # the prompt, or a dict that holds it


class _BadRecordError(Exception):
    """A record is unusable. The message begins with its location, and lacks the file's name."""


def read_prompts(path: Path | None = None) -> list[str]:
    """Do as `read_prompts_or_chats` does, for a caller that can use only text."""
    prompts = read_prompts_or_chats(path)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts):
        raise SetupError(f"{path} has chats, and only plain prompts can be used here")
    return texts


def read_prompts_or_chats(path: Path | None = None) -> list[str | Chat]:
    """Return the prompts in a file, or the bundled prompts if there is no file.

    A bad file raises SetupError, which names the line.
    """
    return [located.prompt for located in read_located_prompts(path)]


def read_located_prompts(path: Path | None) -> list[LocatedPrompt]:
    """Return a file's prompts with their places in it, for a caller that checks them further."""
    path = path or _BUNDLED_PROMPTS
    try:
        prompts = [
            LocatedPrompt(f"{path}, {record.location}", _extract_prompt(record))
            for record in _read_records(path)
        ]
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


def _extract_prompt(record: _Record) -> str | Chat:
    prompt = record.value
    if isinstance(record.value, dict):
        fields = {key.strip().lower(): value for key, value in record.value.items()}
        key = next((key for key in _PROMPT_KEYS if key in fields), None)
        if key is None and "messages" in fields:
            return _extract_chat(record.location, fields)
        if key is None and isinstance(fields.get("body"), dict):
            return _extract_prompt(_Record(record.location, fields["body"]))
        if key is None:
            keys = ", ".join([*_PROMPT_KEYS, "messages"])
            raise _BadRecordError(f"{record.location}: none of the keys {keys}")
        prompt = fields[key]
        if key == "turns" and isinstance(prompt, list) and prompt:  # MT-Bench's form
            prompt = prompt[0]
        if key == "instruction" and isinstance(prompt, str) and fields.get("input"):  # Alpaca's
            prompt = f"{prompt}\n\n{fields['input']}"
    if not isinstance(prompt, str) or not prompt.strip():
        shown = json.dumps(prompt)[:40]
        raise _BadRecordError(f"{record.location}: the prompt must be text, and is {shown}")
    _check_surrogates(record.location, prompt)
    return prompt


def _extract_chat(location: str, fields: dict[str, Any]) -> Chat:
    """Return a request's chat. If it ends with a recorded answer, that is left out."""
    messages = fields["messages"]
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and "role" in message for message in messages
    ):
        raise _BadRecordError(f"{location}: messages must be a list of objects with a role")
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        raise _BadRecordError(f"{location}: messages has nothing for the model to answer")

    chat = {key: fields[key] for key in _CHAT_KEYS if fields.get(key)} | {"messages": messages}
    _check_surrogates(location, json.dumps(chat, ensure_ascii=False))
    return chat


def _check_surrogates(location: str, text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise _BadRecordError(f"{location}: the prompt has half of a surrogate pair")
