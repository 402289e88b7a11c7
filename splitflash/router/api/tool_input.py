"""This module makes a call's arguments fit for the Messages API, where they are a JSON object.

A model may write anything there, or be cut short. Anthropic's SDK raises at what is not JSON.
"""

from typing import Any

import msgspec
import pydantic_core

from splitflash.router.api.blocks import Block
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_json

Json = dict[str, Any]

# A check reads the arguments from their start. So the next one waits until they have grown by this
# share, which keeps the work in proportion to their length.
_GROWTH_BETWEEN_CHECKS = 1 / 256


def whole_tool_input(arguments: str) -> msgspec.Raw | Json:
    """Return the object. If it was cut short, it has the values that are whole."""
    try:
        if isinstance(parse_json(arguments, "input"), dict):
            return msgspec.Raw(arguments)  # Encoding them again could round a number.
        return {}
    except ApiError:
        return _parse_start_of_object(arguments) or {}


class ToolInputStream:
    """Releases one call's arguments as they come, and as far as they begin a JSON object."""

    def __init__(self, call: Block) -> None:
        self._call = call
        self._num_checked_chars = 0
        self._num_released_chars = 0

    def release(self, *, has_ended: bool) -> str:
        """Return the text that may be sent now, which may be none."""
        num_new_chars = self._call.buffer.tell() - self._num_checked_chars
        if not has_ended and num_new_chars < self._num_checked_chars * _GROWTH_BETWEEN_CHECKS:
            return ""
        arguments = self._call.text
        self._num_checked_chars = len(arguments)
        if _parse_start_of_object(arguments) is None:
            return ""
        new_text = arguments[self._num_released_chars :]
        self._num_released_chars = len(arguments)
        return new_text


def _parse_start_of_object(text: str) -> Json | None:
    """Parse as Anthropic's SDK does, with the same parser. Return None if this is no object."""
    try:
        value = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
