"""This module writes the rules for a value that fits a JSON schema, in each syntax of arguments.

llguidance's `%json` does this for JSON, and is used wherever it can be. But it cannot write
arguments in tags or with bare keys, and it rounds large numbers. For those, the schema is followed
here, down to the parts that `%json` can take.

A method returns None for a schema that no value fits.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from splitflash.router.protocol import limits
from splitflash.router.text import unquoted_text
from splitflash.router.text.call_writer import write_bare_key, write_bare_key_value
from splitflash.router.text.chat_formats import TaggedArguments
from splitflash.router.text.grammars import keywords
from splitflash.router.text.grammars.integers import integer_range
from splitflash.router.text.grammars.keywords import MAX_EXACT_INTEGER, UnenforceableError
from splitflash.router.text.grammars.lark import NO_TEXT, LarkBuilder, one_of, regex, string
from splitflash.router.text.schemas import Schema, SchemaReader, as_list, named_schemas

# JSON gets fixed spacing, because a model that is free to write whitespace may write nothing else.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_SCHEMA_STEPS = 4 * limits.MAX_GRAMMAR_BYTES


class _Member(NamedTuple):
    """Holds the rule for an object's key and value together."""

    rule: str
    is_required: bool


class JsonRules:
    """Writes the rules for one schema's values as JSON. The other syntaxes derive from this."""

    item_separator = ", "

    def __init__(self, lark: LarkBuilder, root: Schema, *, is_strict: bool) -> None:
        """`root` is edited. Unless it is strict, what cannot be enforced is left out."""
        self._lark = lark
        self._root = root
        self._is_strict = is_strict
        self._reader = SchemaReader(root, _MAX_SCHEMA_STEPS)
        self._rules_by_schema: dict[str, str] = {}
        for schema in self._reader.walk(root):
            lark.check_time()
            keywords.drop_needless_keywords(schema)
            if not is_strict:
                keywords.drop_unenforceable_keywords(schema, self._reader)

    def root(self) -> str | None:
        """Return the expression for a value that fits the whole schema."""
        return self._value(self._root)

    def _value(self, schema: Any) -> str | None:
        if schema is False:
            return None
        if any(map(keywords.has_inexact_number, self._reader.walk(schema))):
            return self._value_by_branches(schema)
        return self._json(schema)

    def _json(self, schema: Any) -> str:
        """Leave a schema to llguidance."""
        if schema is not self._root:
            schema = self._reader.standalone(schema)
        options = _JSON_SPACING | {"lenient": not self._is_strict}
        return self._lark.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _value_by_branches(self, schema: Any) -> str | None:
        # The rule has its name before its parts are written, since they may refer to it.
        key = json.dumps(schema)
        if key not in self._rules_by_schema:
            name = self._rules_by_schema[key] = self._lark.new_name()
            alternatives = list(filter(None, map(self._branch, self._reader.branches(schema))))
            self._lark.define(name, " | ".join(alternatives) or NO_TEXT)
        return self._rules_by_schema[key]

    def _branch(self, branch: Schema) -> str | None:
        if "enum" in branch:
            return one_of(map(self._constant, branch["enum"]))
        match branch["type"]:
            case "object":
                return self._object(branch)
            case "array":
                return self._array(branch)
            case "string":
                return self._string(branch)
            case "integer" | "number":
                return self._number(branch)
            case "boolean":
                return one_of(map(self._constant, [True, False]))
        return self._constant(None)

    def _constant(self, value: Any) -> str:
        return string(json.dumps(value, ensure_ascii=False))

    def _string(self, branch: Schema) -> str:
        return self._json(branch)

    def _number(self, branch: Schema) -> str | None:
        if not keywords.has_inexact_number(branch):
            return self._json(branch)
        if self._is_strict and "multipleOf" in branch:
            raise UnenforceableError("multipleOf cannot be combined with bounds beyond 2^53")
        low, high = keywords.integer_bounds(branch)
        if branch["type"] == "integer":
            integers = integer_range(low, high)
            return integers and self._lark.terminal(integers)

        # A `number` has a branch for its integers too. This adds the fractions, all of them small.
        if (low or 0) >= MAX_EXACT_INTEGER or (high or 0) <= -MAX_EXACT_INTEGER:
            return None
        small_bounds = {"minimum": -MAX_EXACT_INTEGER, "maximum": MAX_EXACT_INTEGER}
        for name in keywords.BOUNDS:
            if name in branch and not keywords.has_inexact_number({name: branch[name]}):
                small_bounds[name] = branch[name]
        return self._json({"type": "number"} | small_bounds)

    def _array(self, branch: Schema) -> str | None:
        self._check_is_followed(branch)
        low, high = keywords.count_bounds(branch, "minItems", "maxItems")
        separator = string(self.item_separator)
        rest = branch.get("items", True)
        prefix = as_list(branch.get("prefixItems", []))
        if isinstance(rest, list):  # This is how older drafts write a tuple.
            prefix, rest = rest, False

        # Items that have their own schemas are all demanded, which the schema always allows.
        items = [self._value(schema) for schema in prefix[:high]]
        item = self._value(rest)
        if item and not items and high != 0:
            items.append(item)
        if (
            None in items
            or (item is None and len(items) < low)
            or (high is not None and high < low)
        ):
            return None
        body = f" {separator} ".join(filter(None, items))
        if item and (high is None or high > len(items)):
            max_repeats = "" if high is None else high - len(items)
            body += f" ({separator} {item}){{{max(low - len(items), 0)},{max_repeats}}}"
        if body and low == 0:
            body = f"({body})?"
        return f'"[" {body} "]"'

    def _object(self, branch: Schema) -> str | None:
        members = self._members(branch, self._member)
        if members is None:
            return None
        return f'"{{" {self._join_members(members, string(self.item_separator))} "}}"'

    def _member(self, key: str | None, schema: Any) -> str | None:
        """Return the expression for a key and its value. A key of None is any key."""
        value = self._value(schema)
        key_rule = self._json({"type": "string"}) if key is None else self._constant(key)
        return value and f'{key_rule} ": " {value}'

    def _members(
        self, branch: Schema, write_member: Callable[[str | None, Any], str | None]
    ) -> list[_Member] | str | None:
        """Return an object's members, or the one rule for all of them if any key will do.

        An object that lists properties gets no others, which its schema always allows.
        """
        self._check_is_followed(branch)
        other_values = branch.get("additionalProperties", True)
        required = {
            key: other_values for key in as_list(branch.get("required")) if isinstance(key, str)
        }
        properties = named_schemas(branch, "properties")
        schemas = properties | {key: required[key] for key in required if key not in properties}
        if not schemas:
            any_member = write_member(None, other_values)
            return self._lark.rule(any_member) if any_member else []

        members = []
        for key in self._order_keys(list(schemas)):
            if member := write_member(key, schemas[key]):
                members.append(_Member(self._lark.rule(member), key in required))
            elif key in required:
                return None
        return members

    def _order_keys(self, keys: list[str]) -> list[str]:
        return keys

    def _join_members(self, members: list[_Member] | str, separator: str) -> str:
        if isinstance(members, str):
            return f"({members} ({separator} {members})*)?"
        if not members:
            return ""
        leading, _ = self._member_rules(members, separator)
        return leading if any(member.is_required for member in members) else f"{leading}?"

    def _member_rules(self, members: list[_Member], separator: str) -> tuple[str, str]:
        """Return the rules for these members at an object's start, and after other members.

        The first has one member at least, with no separator before it. Halving the list keeps the
        grammar small and shallow, even if any of hundreds of members may come first.
        """
        if len(members) == 1:
            rule, is_required = members[0]
            return rule, f"({separator} {rule}){'' if is_required else '?'}"
        left, right = members[: len(members) // 2], members[len(members) // 2 :]
        left_leading, left_later = self._member_rules(left, separator)
        right_leading, right_later = self._member_rules(right, separator)
        leading = f"{left_leading} {right_later}"
        if not any(member.is_required for member in left):
            leading += f" | {right_leading}"
        return self._lark.rule(leading), self._lark.rule(f"{left_later} {right_later}")

    def _check_is_followed(self, branch: Schema) -> None:
        if self._is_strict and (unfollowed := keywords.unfollowed_keywords(branch)):
            raise UnenforceableError(f"{unfollowed[0]} is not supported here")

    def _raw_text(self, branch: Schema) -> str:
        """Return the terminal for a string that is written without quotes or escapes."""
        if "enum" in branch:
            return one_of(map(string, branch["enum"]))
        self._check_is_followed(branch)
        return " & ".join(keywords.string_conditions(branch))


class BareKeyRules(JsonRules):
    """Writes values as Gemma 4 does."""

    item_separator = ","

    def __init__(self, lark: LarkBuilder, root: Schema, quote: str, *, is_strict: bool) -> None:
        super().__init__(lark, root, is_strict=is_strict)
        self._quote = quote

    def _value(self, schema: Any) -> str | None:
        return None if schema is False else self._value_by_branches(schema)

    def _branch(self, branch: Schema) -> str | None:
        return self._string(branch) if branch["type"] == "string" else super()._branch(branch)

    def _constant(self, value: Any) -> str:
        if value is None:
            return one_of(map(string, _spellings(None)))
        return self._with_quotes(write_bare_key_value(value, self._quote))

    def _with_quotes(self, text: str) -> str:
        """Return the expression for exactly this text. A quote may be a token of its own."""
        return f" {self._lark.markup(self._quote)} ".join(map(string, text.split(self._quote)))

    def _string(self, branch: Schema) -> str:
        text_and_quote = self._lark.text_then(self._raw_text(branch), self._quote)
        return f"{self._lark.markup(self._quote)} {text_and_quote}"

    def _member(self, key: str | None, schema: Any) -> str | None:
        value = self._value(schema)
        if key is None:
            key_rule = self._lark.terminal(regex(f"{unquoted_text.BARE_KEY}:"))
        else:
            key_rule = self._with_quotes(f"{write_bare_key(key, self._quote)}:")
        return value and f"{key_rule} {value}"

    def _order_keys(self, keys: list[str]) -> list[str]:
        """The template sorts keys, so that is the order that the model has learned."""
        return sorted(keys, key=str.lower)


class TaggedRules(JsonRules):
    """Writes an object as a series of tags. Values other than strings are JSON."""

    def __init__(
        self, lark: LarkBuilder, root: Schema, tags: TaggedArguments, *, is_strict: bool
    ) -> None:
        super().__init__(lark, root, is_strict=is_strict)
        self._tags = tags

    def root(self) -> str | None:
        alternatives = []
        for branch in self._reader.branches(self._root):
            members = self._members(branch, self._tagged_member)
            if isinstance(members, str):
                alternatives.append(f"{members}*")
            elif members is not None:
                rules = [rule if is_required else f"{rule}?" for rule, is_required in members]
                alternatives.append(" ".join(rules) or '""')
        return one_of(alternatives) if alternatives else None

    def _tagged_member(self, key: str | None, schema: Any) -> str | None:
        if key is not None and not unquoted_text.fits(key, unquoted_text.KEY_IN_TAG):
            if self._is_strict:
                raise UnenforceableError(f"this model's calls cannot have the key {key[:80]!r}")
            return None
        key_terminal = regex(unquoted_text.KEY_IN_TAG) if key is None else string(key)
        start = self._lark.markup(self._tags.start, key=key_terminal)
        values = list(self._values_with_end_tag(schema))
        return f"{start} {one_of(values)}" if values else None

    def _values_with_end_tag(self, schema: Any) -> Iterator[str]:
        end = self._lark.markup(self._tags.end)
        branches = self._reader.branches(schema)
        for branch in branches:
            if branch["type"] == "string":
                text = " & ".join([self._raw_text(branch), *self._unlike(branches)])
                yield self._lark.text_then(text, self._tags.end)
            elif branch["type"] in ("boolean", "null"):
                defaults = [True, False] if branch["type"] == "boolean" else [None]
                for value in branch.get("enum", defaults):
                    yield f"{one_of(map(string, _spellings(value)))} {end}"
            elif value := self._value(branch):
                yield f"{value} {end}"

    def _unlike(self, branches: list[Schema]) -> list[str]:
        """Return the terminals that keep a string from passing for another branch's value.

        The parser would read it as one, though it has not been held to that branch's keywords.
        """
        if not self._is_strict:
            return []
        types = {branch["type"] for branch in branches if len(branch) > 1} - {"string"}
        return [f"~{regex(unquoted_text.VALUES_BY_TYPE[name])}" for name in sorted(types)]


def _spellings(value: bool | None) -> list[str]:
    """Return the value as JSON and as Python, since a model may have learned either."""
    return [json.dumps(value), repr(value)]
