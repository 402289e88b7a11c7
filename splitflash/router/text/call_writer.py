"""This module writes a tool call as a model of a given format would."""

import json
from typing import Any

from splitflash.router.text import unquoted_text
from splitflash.router.text.chat_formats import BareKeyArguments, Calls, ChatFormat, TaggedArguments

EXAMPLE_CALL_ID = "call00001"  # Mistral's templates demand nine letters or digits.


def write_call(chat_format: ChatFormat, name: str, arguments: dict[str, Any]) -> str:
    """Return one call in a block of its own, after its header if the format has one."""
    calls = chat_format.calls
    header = chat_format.channels.call_headers[0] if chat_format.channels else ""

    def fill(markup: str) -> str:
        return markup.replace("$id", EXAMPLE_CALL_ID).replace("$name", name)

    start = fill(header + calls.block_start + calls.call_start)
    return start + _write_arguments(calls, arguments) + fill(calls.call_end + calls.block_end)


def _write_arguments(calls: Calls, arguments: dict[str, Any]) -> str:
    match calls.arguments:
        case TaggedArguments(start, end):
            return "".join(
                start.replace("$key", key) + _write_tagged_value(value) + end
                for key, value in arguments.items()
            )
        case BareKeyArguments(quote):
            return write_bare_key_value(arguments, quote)
    return json.dumps(arguments, ensure_ascii=False)


def _write_tagged_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def write_bare_key(key: str, quote: str) -> str:
    """A key such as `dc:title` would be read as structure, and so is quoted after all."""
    return key if unquoted_text.fits(key, unquoted_text.BARE_KEY) else quote + key + quote


def write_bare_key_value(value: Any, quote: str) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return "[" + ",".join(write_bare_key_value(item, quote) for item in value) + "]"
    if isinstance(value, dict):
        members = (
            f"{write_bare_key(key, quote)}:{write_bare_key_value(item, quote)}"
            for key, item in value.items()
        )
        return "{" + ",".join(members) + "}"
    return json.dumps(value)
