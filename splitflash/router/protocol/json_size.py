"""This module measures JSON without parsing it, in a few quick passes over its bytes."""

import numpy as np

from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError

# An outline writes every object as an array, and every digit as 0.
_TO_OUTLINE = bytes.maketrans(b"{}123456789", b"[]000000000")
_TOO_LONG_NUMBER = b"0" * (limits.MAX_NUMBER_DIGITS + 1)


def check_json_size(data: bytes, param: str | None) -> int:
    """Refuse JSON whose shape is past a limit, and otherwise return its number of values.

    `param` names the field that holds the JSON. It is None for a whole body.
    """
    subject = param or "The body"
    outline = _outline(data)
    symbols = np.frombuffer(outline, dtype=np.uint8)
    is_opening = symbols == ord("[")

    # The first openings are enough to find either fault, and so bound the work.
    is_bracket = is_opening | (symbols == ord("]"))
    first_brackets = is_opening[is_bracket][: 2 * limits.MAX_JSON_CONTAINERS]
    depths = np.where(first_brackets, 1, -1).cumsum()
    if depths.max(initial=0) > limits.MAX_JSON_DEPTH:
        raise ApiError(f"{subject} is nested more than {limits.MAX_JSON_DEPTH} deep.", param)
    if np.count_nonzero(is_opening) > limits.MAX_JSON_CONTAINERS:
        message = f"{subject} has more than {limits.MAX_JSON_CONTAINERS} arrays and objects."
        raise ApiError(message, param)
    if _TOO_LONG_NUMBER in outline:
        raise ApiError(f"{subject} has a number of over {limits.MAX_NUMBER_DIGITS} digits.", param)
    return _count_values(outline)


def count_json_values(data: bytes) -> int:
    """Count the items of all arrays and objects. One that is empty counts as if it had one."""
    return _count_values(_outline(data))


def too_many_values(subject: str, param: str | None) -> ApiError:
    message = f"{subject} has more than {limits.MAX_JSON_VALUES} values, besides token ids."
    return ApiError(message, param)


def _outline(data: bytes) -> bytes:
    """Return the JSON without the text of its strings."""
    # Once these two escapes are gone, every quote begins or ends a string.
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    symbols = np.frombuffer(unescaped, dtype=np.uint8)
    is_in_string = np.logical_xor.accumulate(symbols == ord('"'))
    return symbols[~is_in_string].tobytes().translate(_TO_OUTLINE)


def _count_values(outline: bytes) -> int:
    return outline.count(b",") + outline.count(b"[")
