"""This module takes a request's JSON schemas, holds them to the limits, and has rules written."""

import json
from typing import Any

from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.chat_formats import Arguments, BareKeyArguments, TaggedArguments
from splitflash.router.text.grammars.keywords import UnenforceableError
from splitflash.router.text.grammars.lark import LarkBuilder, check_size
from splitflash.router.text.grammars.values import BareKeyRules, JsonRules, TaggedRules
from splitflash.router.text.schemas import Schema, SchemaTooComplexError


class SchemaRules:
    """Writes the rules for the schemas in one field of a request, which share one limit of size."""

    def __init__(self, lark: LarkBuilder, param: str) -> None:
        self._lark = lark
        self._param = param
        self._num_chars = 0

    def rule(self, schema: Schema, syntax: Arguments, *, is_strict: bool) -> str:
        """Return the expression for a value that fits the schema, or raise `ApiError`."""
        param = self._param
        schema = self._bounded_copy(schema)
        if _reference_depth_bound(schema) > limits.MAX_REFERENCE_DEPTH:
            raise ApiError(f"{param} has too many different $refs, or has them too deep.", param)
        try:
            if expression := self._rules_for(schema, syntax, is_strict).root():
                return expression
            problem = "no text fits it"
        except UnenforceableError as error:
            problem = str(error)
        except (SchemaTooComplexError, RecursionError):
            problem = "its references, unions or properties make too large a grammar"
        raise ApiError(f"{param} cannot be enforced: {problem}", param)

    def _rules_for(self, schema: Schema, syntax: Arguments, is_strict: bool) -> JsonRules:
        match syntax:
            case TaggedArguments():
                return TaggedRules(self._lark, schema, syntax, is_strict=is_strict)
            case BareKeyArguments(quote):
                return BareKeyRules(self._lark, schema, quote, is_strict=is_strict)
        return JsonRules(self._lark, schema, is_strict=is_strict)

    def _bounded_copy(self, schema: Schema) -> Schema:
        # `json.dumps` would hold the GIL to the end of a schema that is far too large.
        pieces = []
        for piece in json.JSONEncoder().iterencode(schema):
            pieces.append(piece)
            self._num_chars += len(piece)
            check_size(self._num_chars, self._param)
        text = "".join(pieces)
        self._lark.allow_spelling(text)
        return json.loads(text)


def _reference_depth_bound(schema: Schema) -> int:
    """Return a bound on how deep llguidance recurses while it follows the schema's `$ref`s.

    A chain of references visits each target once, so it is no deeper than the sum, over all
    targets, of the deepest place that refers to each.
    """
    depth_by_target: dict[tuple[int, str], int] = {}

    def visit(node: Any, depth: int, scope: int) -> None:
        if isinstance(node, list):
            for child in node:
                visit(child, depth + 1, scope)
        elif isinstance(node, dict):
            if isinstance(node.get("$id", node.get("id")), str):
                scope = id(node)  # Below an `$id`, the same reference has another target.
            if isinstance(node.get("$ref"), str):
                target = (scope, node["$ref"])
                depth_by_target[target] = max(depth, depth_by_target.get(target, 0))
            for child in node.values():
                visit(child, depth + 1, scope)

    visit(schema, depth=1, scope=0)
    return sum(depth_by_target.values())
