"""This module writes the rule for a request's structured output, under any of its fields' names."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_json
from splitflash.router.protocol.requests import GenerationRequest, JsonSchema
from splitflash.router.text.chat_formats import JsonArguments
from splitflash.router.text.grammars.gbnf import GbnfError, translate_gbnf
from splitflash.router.text.grammars.lark import LarkBuilder, check_size, one_of, regex, string
from splitflash.router.text.grammars.schema_rules import SchemaRules


class AnswerFormat(NamedTuple):
    """Holds the request's field that asks for a format, and what writes that format's rule."""

    param: str
    write_rule: Callable[[LarkBuilder], str]


def find_answer_format(body: GenerationRequest) -> AnswerFormat | None:
    """Return the one format that the request asks for, if any."""
    formats = [
        AnswerFormat(param, partial(write_rule, param, value))
        for param, value, write_rule in _fields(body)
        if value is not None
    ]
    if len(formats) > 1:
        first, second, *_ = formats
        raise ApiError(f"Give {first.param} or {second.param}, not both.", second.param)
    return formats[0] if formats else None


def _fields(body: GenerationRequest) -> Iterator[tuple[str, Any, Callable[..., str]]]:
    structured = body.structured_outputs
    yield "response_format", _schema_of_response_format(body), _json_rule
    yield "structured_outputs", structured.definition, _json_rule
    yield "json_schema", body.json_schema, _json_rule
    yield "guided_json", body.guided_json, _json_rule
    yield "structured_outputs", structured.regex, _regex_rule
    yield "regex", body.regex, _regex_rule
    yield "guided_regex", body.guided_regex, _regex_rule
    yield "structured_outputs", structured.choice, _choice_rule
    yield "guided_choice", body.guided_choice, _choice_rule
    # Front ends send an empty grammar for none.
    yield "structured_outputs", structured.grammar or None, _ebnf_rule
    yield "grammar", body.grammar or None, _ebnf_rule
    yield "ebnf", body.ebnf or None, _ebnf_rule
    yield "guided_grammar", body.guided_grammar or None, _ebnf_rule


def _schema_of_response_format(body: GenerationRequest) -> JsonSchema | None:
    response_format = body.response_format
    if response_format is None or response_format.type == "text":
        return {"type": "object"} if body.structured_outputs.json_object else None
    if response_format.type == "json_schema" and response_format.json_schema:
        return response_format.json_schema.definition
    if response_format.definition is not None:
        return response_format.definition
    if response_format.type == "json_schema":
        raise ApiError("response_format needs its json_schema.", "response_format")
    return {"type": "object"}


def _json_rule(param: str, schema: JsonSchema | str, lark: LarkBuilder) -> str:
    parsed: Any = parse_json(schema, param) if isinstance(schema, str) else schema
    if not isinstance(parsed, dict):
        raise ApiError(f"{param} must be a JSON object.", param)
    return SchemaRules(lark, param).rule(parsed, JsonArguments(), is_strict=True)


def _regex_rule(param: str, pattern: str, lark: LarkBuilder) -> str:
    check_size(len(pattern), param)
    check_size(len(pattern.encode()), param)
    lark.allow_spelling(pattern)
    return lark.rule(regex(pattern))


def _choice_rule(param: str, texts: list[str], lark: LarkBuilder) -> str:
    check_size(len(texts) + sum(map(len, texts)), param)
    alternatives = one_of(map(string, texts))
    check_size(len(alternatives.encode()), param)
    lark.allow_spelling(alternatives)
    return lark.terminal(alternatives)


def _ebnf_rule(param: str, grammar: str, lark: LarkBuilder) -> str:
    check_size(len(grammar), param)
    lark.allow_spelling(grammar)
    try:
        return translate_gbnf(grammar, lark)
    except GbnfError as error:
        raise ApiError(f"{param} is not a grammar in GBNF: {error}.", param) from None
