"""This module says what a name, a key or a value may look like where a format has no quotes.

The parser reads by these expressions, and the grammar writes by them, so the two agree. Each is
valid both in Python and in llguidance.
"""

import re

TOOL_NAME = r'[^\n"\\<>\[\]{}]{1,256}'
KEY_IN_TAG = r'[^\n"<>]{1,256}'
BARE_KEY = r'[^\s"{}\[\],:<][^\n"{}\[\],:<]{0,255}'

# Some templates write these as Python does, and so do their models.
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}

_INTEGER = "-?(0|[1-9][0-9]*)"
_VALUES = {
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
    "array": r"\[(?s:.*)\]",
    "object": r"\{(?s:.*)\}",
}
# A value of any type but a string looks like this. So may a string.
VALUES_BY_TYPE = {name: rf"[ \n]*({source})[ \n]*" for name, source in _VALUES.items()}


def fits(text: str, pattern: str) -> bool:
    """Return whether a name or a key would be read back. The parser strips its whitespace."""
    return text == text.strip() and re.fullmatch(pattern, text) is not None
