"""This module knows what llguidance makes of the keywords of a JSON schema, and fills its gaps."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher

from splitflash.router.text.grammars.lark import regex
from splitflash.router.text.schemas import JSON_TYPES, Schema, SchemaReader, as_list, named_schemas

# llguidance reads every number as a double, which holds each integer only up to here.
MAX_EXACT_INTEGER = 2**53
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
)
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX_GROUP = "[0-9A-Fa-f]{1,4}"
_FEW_HEX_GROUPS = f"({_HEX_GROUP}(:{_HEX_GROUP}){{0,2}})?"
_CLOCK_DURATION = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS_DURATION = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
# llguidance has these formats only for strings in JSON's quotes.
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P([0-9]+W|{_CLOCK_DURATION}|{_DAYS_DURATION}({_CLOCK_DURATION})?)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_HEX_GROUP}(:{_HEX_GROUP}){{7}}|{_FEW_HEX_GROUPS}::{_FEW_HEX_GROUPS}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*",
}

# These constrain a value of that type, or of any, and our own rules do not follow them.
_UNFOLLOWED_BY_TYPE = {
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    "array": ("uniqueItems", "contains", "additionalItems", "unevaluatedItems"),
}
_UNFOLLOWED = (
    "allOf",
    "$ref",
    "not",
    "if",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
)
_TYPES_OF_KEYWORDS = {
    "properties": dict,
    "format": str,
    **dict.fromkeys(("required", "enum", "prefixItems", "anyOf", "oneOf", "allOf"), list),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
}


class UnenforceableError(Exception):
    """A schema asks for something that no grammar of ours can demand."""


def drop_needless_keywords(schema: Schema) -> None:
    """Remove what constrains nothing: notes, and some forms of keywords that llguidance lacks."""
    for keyword in ("title", "description", "default", "examples"):
        schema.pop(keyword, None)
    # Clients in Go and Java write null for a keyword that they have not set.
    for keyword in [key for key, value in schema.items() if value is None and key != "const"]:
        del schema[keyword]
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):
        del schema["propertyNames"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]


def drop_unenforceable_keywords(schema: Schema, reader: SchemaReader) -> None:
    """Remove the keywords that llguidance refuses even when it is told to be lenient."""
    for keyword, json_type in _TYPES_OF_KEYWORDS.items():
        if keyword in schema and not isinstance(schema[keyword], json_type):
            del schema[keyword]
    properties = named_schemas(schema, "properties")
    properties.update(
        {key: {} for key in properties if not isinstance(properties[key], dict | bool)}
    )
    if not all(name in JSON_TYPES for name in as_list(schema.get("type", []))):
        del schema["type"]
    if "$ref" in schema and reader.resolve(schema["$ref"]) is None:
        del schema["$ref"]
    for keyword in ("pattern", "multipleOf"):
        if keyword in schema and not _compiles({keyword: schema[keyword]}):
            del schema[keyword]
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and not _compiles(
        {"patternProperties": dict.fromkeys(patterns, True)}
    ):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)  # It was not meant for those properties.


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def unfollowed_keywords(branch: Schema) -> list[str]:
    """Return the keywords of a branch that the rules in `values` would let a model break."""
    keywords = [*_UNFOLLOWED, *_UNFOLLOWED_BY_TYPE.get(branch["type"], ())]
    unfollowed = [keyword for keyword in keywords if keyword in branch]
    if branch["type"] == "string" and branch.get("format", "uri") not in list(_STRING_FORMATS):
        unfollowed.append("format")
    return unfollowed


def has_inexact_number(schema: Schema) -> bool:
    """Return whether one of the schema's own keywords has a number that llguidance would round."""
    return _is_inexact([schema.get(keyword) for keyword in ("const", "enum", *BOUNDS)])


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_inexact, value.values()))
    if isinstance(value, list):
        return any(map(_is_inexact, value))
    return _is_number(value) and abs(value) > MAX_EXACT_INTEGER


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def integer_bounds(schema: Schema) -> tuple[int | None, int | None]:
    """Return the lowest and the highest integer that the schema's bounds allow."""
    bounds = {name: Decimal(repr(schema[name])) for name in BOUNDS if _is_number(schema.get(name))}
    lows = []
    highs = []
    if "minimum" in bounds:
        lows.append(math.ceil(bounds["minimum"]))
    if "exclusiveMinimum" in bounds:
        lows.append(math.floor(bounds["exclusiveMinimum"]) + 1)
    if "maximum" in bounds:
        highs.append(math.floor(bounds["maximum"]))
    if "exclusiveMaximum" in bounds:
        highs.append(math.ceil(bounds["exclusiveMaximum"]) - 1)
    return max(lows, default=None), min(highs, default=None)


def count_bounds(schema: Schema, low_keyword: str, high_keyword: str) -> tuple[int, int | None]:
    """Return a pair of bounds such as `minItems` and `maxItems`."""
    low, high = integer_bounds(
        {"minimum": schema.get(low_keyword), "maximum": schema.get(high_keyword)}
    )
    return max(low or 0, 0), high


def string_conditions(schema: Schema) -> list[str]:
    """Return the terminals that a string's text, without quotes or escapes, must all match."""
    low, high = count_bounds(schema, "minLength", "maxLength")
    conditions = [f"/(?s:.{{{low},{'' if high is None else high}}})/"]
    if isinstance(schema.get("pattern"), str):
        conditions.append(regex(_as_whole_match(schema["pattern"]), ascii_classes="dw"))
    if schema.get("format") in list(_STRING_FORMATS):
        conditions.append(regex(_STRING_FORMATS[schema["format"]]))
    return conditions


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, but a terminal matches the whole text."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if re.search(r"(?<!\\)\$$", pattern) else "(?s:.*)"
    return f"{before}(?:{pattern}){after}"
