"""This module reads one call's arguments in each of their syntaxes, and writes them as JSON.

Text is written as soon as its meaning is certain. A number is copied, and so never rounded.
If the answer is cut in a call, the JSON stays unfinished, as it does with OpenAI.
"""

import json
from collections.abc import Collection

import msgspec
import regex

from splitflash.router.text.parsing.patterns import TagPatterns
from splitflash.router.text.parsing.scanner import Reading, Scanner, Write
from splitflash.router.text.schemas import (
    JSON_TYPES,
    Schema,
    SchemaReader,
    SchemaTooComplexError,
    named_schemas,
)
from splitflash.router.text.unquoted_text import PYTHON_LITERALS, VALUES_BY_TYPE

# JSON has no "<" outside of a string, so there it is markup that ends an unbalanced object.
_JSON_STRUCTURE = regex.compile(r'["{}\[\]]|(?=<)')
_JSON_STRING_END = regex.compile(r'(?s)\\.|"')
_BARE_KEY_STRUCTURE = regex.compile(r'["{}\[\],:]|(?=<)')

_STARTS_OF_OTHER_TYPES = {
    "integer": r"[-0-9]",
    "number": r"[-0-9]",
    "boolean": r"[Tt]rue|[Ff]alse",
    "null": r"null|None",
    "array": r"\[",
    "object": r"\{",
}
_CONTAINER_START = regex.compile(r"\s{0,32}+[{\[]")
_MAX_SCHEMA_STEPS = 2048  # A parameter's types are looked up on the event loop.


def read_json_object(scanner: Scanner, write: Write) -> Reading[None]:
    """Pass on the JSON object with which the unread text begins, as the model wrote it."""
    depth = 0
    while (match := (yield from scanner.read_until(_JSON_STRUCTURE, write))) and match[0]:
        write(match[0])
        if match[0] == '"':
            yield from _read_rest_of_json_string(scanner, write)
        else:
            depth += 1 if match[0] in "{[" else -1
        if depth == 0:
            return


def _read_rest_of_json_string(scanner: Scanner, write: Write) -> Reading[None]:
    while match := (yield from scanner.read_until(_JSON_STRING_END, write)):
        write(match[0])
        if match[0] == '"':
            return


def read_bare_key_object(scanner: Scanner, write: Write, quote: str) -> Reading[None]:
    """Translate an object with bare keys, and strings between two `quote`s, to JSON."""
    quote_pattern = regex.compile(regex.escape(quote))
    depth = 0
    while True:
        pieces: list[str] = []
        match = yield from scanner.read_until(_BARE_KEY_STRUCTURE, pieces.append)
        if match is None:
            return
        if word := "".join(pieces).strip():
            is_key = match[0] == ":"
            write(_json_string(word) if is_key else _to_json(word, types=()))

        if match[0] == '"':  # Models slip into JSON's own strings.
            write('"')
            yield from _read_rest_of_json_string(scanner, write)
        elif match[0]:
            write(match[0] + " " if match[0] in ",:" else match[0])
            depth += (match[0] in "{[") - (match[0] in "}]")
            if depth == 0:
                return
        elif (yield from scanner.match(quote_pattern)):
            write('"')
            if (yield from scanner.read_until(quote_pattern, _escaping(write), drop_if_cut=True)):
                write('"')
        else:
            scanner.drop_if_cut_inside(quote_pattern)
            return


def read_tagged_arguments(
    scanner: Scanner, write: Write, tags: TagPatterns, parameters: Schema
) -> Reading[None]:
    """Translate arguments that stand in tags to a JSON object. The schema gives their types."""
    prefix = "{"
    while match := (yield from scanner.match(tags.start)):
        key = match["key"].strip()
        write(f"{prefix}{_json_string(key)}: ")
        prefix = ", "
        yield from scanner.match(tags.padding)
        if not (yield from _read_tagged_value(scanner, write, tags, _types_of(parameters, key))):
            return
    if not scanner.drop_if_cut_inside(tags.start):
        write("{}" if prefix == "{" else "}")


def _read_tagged_value(
    scanner: Scanner, write: Write, tags: TagPatterns, types: Collection[str]
) -> Reading[bool]:
    """Write one value as JSON, and return False if the answer was cut in it."""
    if "string" not in types and (yield from scanner.peek(_CONTAINER_START)):
        return (yield from _read_to_end_tag(scanner, write, tags))

    other_starts = [start for name, start in _STARTS_OF_OTHER_TYPES.items() if name in types]
    other_start = regex.compile(rf"\s{{0,32}}+(?:{'|'.join(other_starts) or '(?!)'})")
    if "string" in types and not (yield from scanner.peek(other_start)):
        write('"')
        is_whole = yield from _read_to_end_tag(scanner, _escaping(write), tags)
        if is_whole:
            write('"')
        return is_whole

    # Only the whole value shows its type.
    pieces: list[str] = []
    is_whole = yield from _read_to_end_tag(scanner, pieces.append, tags)
    if is_whole:
        write(_to_json("".join(pieces), types))
    return is_whole


def _read_to_end_tag(scanner: Scanner, write: Write, tags: TagPatterns) -> Reading[bool]:
    """Pass on a value's text, and return False if the answer was cut in it."""

    def write_without_last_tag(text: str) -> None:
        write(tags.last_end.sub("", text) if scanner.has_ended else text)

    match = yield from scanner.read_until(tags.end, write_without_last_tag, drop_if_cut=True)
    return match is not None or not scanner.was_cut


def _types_of(parameters: Schema, key: str) -> Collection[str]:
    """Return the types that a parameter may have. That is all of them if the schema is unclear."""
    reader = SchemaReader(parameters, _MAX_SCHEMA_STEPS)
    types = set()
    try:
        for branch in reader.branches(parameters | {"type": "object"}):
            schema = named_schemas(branch, "properties").get(
                key, branch.get("additionalProperties")
            )
            if schema is not None:
                types |= reader.types(schema)
    except (SchemaTooComplexError, RecursionError):
        return JSON_TYPES
    return types or JSON_TYPES


def _to_json(text: str, types: Collection[str]) -> str:
    """Return the text itself if it is JSON of a fitting type, and otherwise as a JSON string."""
    literal = PYTHON_LITERALS.get(text.strip(), text.strip())
    if "string" in types:
        other_values = (VALUES_BY_TYPE[name] for name in types if name != "string")
        if not any(regex.fullmatch(value, text) for value in other_values):
            return _json_string(text)
    try:
        msgspec.json.decode(literal, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return _json_string(text)
    return literal


def _json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaping(write: Write) -> Write:
    """Return a `Write` for the inside of a JSON string."""
    return lambda text: write(_json_string(text)[1:-1])
