"""This module reads a client's JSON schemas. The parser and the grammars both need that."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TYPES_OF_VALUES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_KEYWORDS_WITH_SCHEMAS = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
)
_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties")
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions")


class SchemaTooComplexError(Exception):
    """A schema has taken more steps to read than its reader may spend."""


class SchemaReader:
    """Reads the parts of one schema. It counts its steps, since references can multiply them."""

    def __init__(self, root: Schema, max_steps: int) -> None:
        self.root = root
        self._steps_left = max_steps

    def resolve(self, reference: Any) -> Any:
        """Return what a `$ref` points at, or None unless it is a pointer into this schema."""
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        target: Any = self.root
        for part in unquote(reference).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key)] if isinstance(target, list) else target[key]
            except (LookupError, TypeError, ValueError):
                return None
        return target

    def walk(self, schema: Any, *, follows_references: bool = True) -> Iterator[Schema]:
        """Yield a schema, and once each schema that it contains or refers to.

        The caller may edit the one that it is given, and the walk follows what is left of it.
        """
        seen = set()
        pending = [schema]
        while pending:
            self._spend(1)
            node = pending.pop()
            if isinstance(node, list):
                pending += node
            elif isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += [node[key] for key in _KEYWORDS_WITH_SCHEMAS if key in node]
                for keyword in _KEYWORDS_WITH_NAMED_SCHEMAS:
                    pending += named_schemas(node, keyword).values()
                if follows_references and "$ref" in node:
                    pending.append(self.resolve(node["$ref"]))

    def standalone(self, schema: Any) -> Schema:
        """Return a part of the schema as a schema of its own, with all that it refers to."""
        names: dict[str, str] = {}  # Each reference gets a number for its name.
        definitions: Schema = {}

        def copy(part: Any) -> Any:
            part = json.loads(json.dumps(_without_definitions(part)))
            for node in self.walk(part, follows_references=False):
                node.pop("$id", None)
                if (target := self.resolve(node.get("$ref"))) is not None:
                    if node["$ref"] not in names:
                        name = names[node["$ref"]] = str(len(names))
                        definitions[name] = copy(target)
                    node["$ref"] = f"#/$defs/{names[node['$ref']]}"
            return part

        copied = copy(schema) if isinstance(schema, dict) else {}
        return copied | {"$defs": definitions} if definitions else copied

    def branches(self, schema: Any) -> list[Schema]:
        """Return plain schemas, of which a value must fit one. Each has a single `type`.

        References and unions are gone from their top level, and a `const` is an `enum`. Where two
        keywords could not be merged into one, the branch has the second under `allOf`.
        """
        return [branch for each in self._expand(schema) for branch in self._split_by_type(each)]

    def types(self, schema: Any) -> set[str]:
        """Return the types of the branches. A string's long `enum` takes no steps here."""
        types = set()
        for each in self._expand(schema):
            if each.get("type") == "string":
                types.add("string")
            else:
                types.update(branch["type"] for branch in self._split_by_type(each))
        return types

    def _expand(self, schema: Any) -> list[Schema]:
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        self._spend(1 + len(schema))
        own = dict(schema)
        if "const" in own:
            own["enum"] = [own.pop("const")]

        # A value must fit one alternative from each of these lists.
        alternative_lists = []
        if (target := self.resolve(own.get("$ref"))) is not None:
            del own["$ref"]
            alternative_lists.append(self._expand(target))
        for part in as_list(own.pop("allOf", [])):
            alternative_lists.append(self._expand(part))
        for keyword in ("anyOf", "oneOf"):
            if parts := as_list(own.pop(keyword, [])):
                alternative_lists.append([each for part in parts for each in self._expand(part)])

        expanded = [own]
        for alternatives in alternative_lists:
            expanded = [self._merge(first, second) for first in expanded for second in alternatives]
        return expanded

    def _merge(self, first: Schema, second: Schema) -> Schema:
        self._spend(1 + len(first) + len(second))
        merged = second | first
        for keyword in first.keys() & second.keys() - set(_ANNOTATIONS):
            if keyword == "properties":
                merged[keyword] = self._merge_properties(first, second)
            elif keyword == "required":
                merged[keyword] = as_list(first[keyword]) + as_list(second[keyword])
                self._spend(len(merged[keyword]))
            elif keyword == "type":
                merged[keyword] = [each for each in _types(first) if each in _types(second)]
            elif first[keyword] != second[keyword]:
                merged["allOf"] = [{keyword: second[keyword]}]
        return merged

    def _merge_properties(self, first: Schema, second: Schema) -> Schema:
        merged = dict(named_schemas(first, "properties"))
        for name, schema in named_schemas(second, "properties").items():
            merged[name] = {"allOf": [merged[name], schema]} if name in merged else schema
        self._spend(len(merged))
        return merged

    def _split_by_type(self, schema: Schema) -> Iterator[Schema]:
        for json_type in _types(schema):
            branch = schema | {"type": json_type}
            if "enum" in schema:
                values = as_list(schema["enum"])
                self._spend(len(values))
                branch["enum"] = [value for value in values if _has_type(value, json_type)]
                if not branch["enum"]:
                    continue
            yield branch

    def _spend(self, num_steps: int) -> None:
        self._steps_left -= num_steps
        if self._steps_left < 0:
            raise SchemaTooComplexError


def named_schemas(schema: Schema, keyword: str) -> Schema:
    """Return the object under a keyword such as `properties`, or an empty one if there is none."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_definitions(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}


def _types(schema: Schema) -> list[str]:
    """Return the types that a schema allows. That is all of them, unless it names some."""
    named = as_list(schema.get("type"))[: len(JSON_TYPES)]
    if named and not any(name in JSON_TYPES for name in named):
        return list(JSON_TYPES)
    if "number" in named:
        named.append("integer")
    return [json_type for json_type in JSON_TYPES if json_type in named]


def _has_type(value: Any, json_type: str) -> bool:
    if isinstance(value, float) and value.is_integer():
        return json_type == "integer"
    return _TYPES_OF_VALUES.get(type(value)) == json_type
