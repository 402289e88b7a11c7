"""What a request demands of its answer's form, as one grammar in llguidance's Lark."""

import json
import time
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from splitflash.config.schema import ToolFormat
from splitflash.engine.sampling.grammar import Grammar, Vocabulary
from splitflash.router.api import limits
from splitflash.router.api.errors import ApiError
from splitflash.router.api.guards import parse_json
from splitflash.router.api.schema import ChatRequest, Function, Generation, Schema, Tool
from splitflash.router.text.conversation import CALL_SYNTAX
from splitflash.router.text.tokenizer import CALL, END_CALL, END_THINK, THINK, Tokenizer

# Where whitespace is free, a model can spend its whole answer on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"

Demand = tuple[str, str]
"""The field that makes it, and Lark rules that define `answer`."""


def forced_tools(body: Generation) -> list[Function]:
    """The functions of which the answer must call one."""
    if not isinstance(body, ChatRequest) or body.tool_choice in ("auto", "none"):
        return []
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, Tool):
        functions = [f for f in functions if f.name == body.tool_choice.function.name][:1]
    if not functions:
        raise ApiError(
            "tool_choice asks for a function that is not among the tools.", "tool_choice"
        )
    return functions


def build_grammar(
    body: Generation,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    tool_format: ToolFormat,
    prompt: str = "",
) -> str:
    """Empty if nothing is demanded. A chat's `prompt` tells whether reasoning comes first."""
    demands = list(_formats(body))
    if len(demands) > 1:
        raise ApiError(f"Give {demands[0][0]} or {demands[1][0]}, not both.", demands[1][0])
    if isinstance(body, ChatRequest) and (functions := forced_tools(body)):
        several = body.parallel_tool_calls and body.tool_choice == "required"
        demands = [("tools", _calls(functions, several, tool_format, tokenizer))]
    if not demands:
        return ""
    ((field, rules),) = demands
    if len(rules.encode()) > limits.GRAMMAR_BYTES:
        raise ApiError(f"{field} is over {limits.GRAMMAR_BYTES >> 10} KiB.", field)
    if vocabulary.compiled is None:
        raise ApiError("This model's tokenizer does not support structured output.", field)
    grammar = f"{_start(tokenizer, prompt)}\n{rules}"
    if problem := _rehearse(grammar, vocabulary):
        raise ApiError(f"{field} cannot be enforced: {problem}", field)
    return grammar


def _rehearse(source: str, vocabulary: Vocabulary) -> str:
    """Takes a worker's first step here, where a slow one holds up no other answer."""
    started = time.thread_time()
    grammar = Grammar(vocabulary, source)
    grammar.forbidden(())
    if grammar.error:
        return grammar.error.splitlines()[0].replace("NoExtensionBias", "no text fits it")
    return "it is too slow to follow" if time.thread_time() - started > limits.FIRST_MASK_S else ""


def _formats(body: Generation) -> Iterator[Demand]:
    wish, own = body.response_format, body.structured_outputs
    if wish and wish.type == "json_schema":
        if wish.json_schema is None:
            raise ApiError("response_format needs its json_schema.", "response_format")
        yield "response_format", f"answer: {_json(wish.json_schema.definition, 'response_format')}"
    if (wish and wish.type == "json_object") or own.json_object:
        yield "response_format", f"answer: {_json({'type': 'object'}, 'response_format')}"
    schemas = {"structured_outputs": own.definition, "json_schema": body.json_schema}
    for field, schema in (schemas | {"guided_json": body.guided_json}).items():
        if schema is not None:
            parsed: Any = parse_json(schema, field) if isinstance(schema, str) else schema
            if not isinstance(parsed, dict):
                raise ApiError(f"{field} must be a JSON object.", field)
            yield field, f"answer: {_json(parsed, field)}"
    patterns = {"structured_outputs": own.regex, "regex": body.regex}
    for field, pattern in (patterns | {"guided_regex": body.guided_regex}).items():
        if pattern is not None:
            yield field, f"answer: /{regex_to_lark(pattern, '') or '(?:)'}/"
    lists = {"structured_outputs": own.choice, "guided_choice": body.guided_choice}
    for field, choices in lists.items():
        if choices is not None:
            yield field, f"answer: CHOICE\nCHOICE: {' | '.join(map(_literal, choices))}"


def _calls(
    functions: list[Function], several: bool, tool_format: ToolFormat, tokenizer: Tokenizer
) -> str:
    """In the model's own syntax, so that one parser reads forced and free calls alike."""
    key, hermes = CALL_SYNTAX[tool_format][1], tool_format == "hermes"
    body = " | ".join(
        f"{_literal(json.dumps({'name': function.name, key: 0})[:-2])} arguments_{index}"
        for index, function in enumerate(functions)
    )
    call = f'({body}) "}}"'
    if hermes:
        call = f'{_marker(CALL, tokenizer)} "\\n" {call} "\\n" {_marker(END_CALL, tokenizer)}'
    rules = [
        r'answer: call ("\n" call)*' if several and hermes else "answer: call",
        f"call: {call}",
    ]
    for index, function in enumerate(functions):
        schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        rules.append(f"arguments_{index}: {_json(schema, 'tools')}")
    return "\n".join(rules)


def _start(tokenizer: Tokenizer, prompt: str) -> str:
    """A reasoning model may think freely first, unless its prompt has closed the thought."""
    tail = prompt.rstrip()
    if not tokenizer.thinks or not prompt or tail.endswith(END_THINK):
        return "start: answer"
    if END_THINK in tokenizer.marker_ids:
        thought = f"thought: {_ANY_TEXT} {_marker(END_THINK, tokenizer)}"
    else:
        thought = f"thought[lazy]: {_ANY_TEXT} {_literal(END_THINK)}"
    opened = tail.endswith(THINK)
    lead = "thought GAP?" if opened else f"({_marker(THINK, tokenizer)} thought GAP?)?"
    return f"start: {lead} answer\n{thought}\nGAP: /\\n{{1,2}}/"


def _json(schema: Schema, field: str) -> str:
    if _reference_levels(schema) > limits.REFERENCE_LEVELS:
        raise ApiError(f"{field} has too many different $refs, or has them too deep.", field)
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def _reference_levels(schema: Schema) -> int:
    """No chain of references nests deeper than this, since it follows each one only once."""
    deepest: dict[tuple[int, str], int] = {}

    def visit(node: Any, depth: int, base: int) -> None:
        if isinstance(node, dict):
            if isinstance(node.get("$id", node.get("id")), str):
                base = id(node)  # below it, the same reference has another target
            if isinstance(target := node.get("$ref"), str):
                deepest[base, target] = max(depth, deepest.get((base, target), 0))
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            visit(child, depth + 1, base)

    visit(schema, 1, 0)
    return sum(deepest.values())


def _marker(marker: str, tokenizer: Tokenizer) -> str:
    """llguidance never matches an added token such as `<think>` against text."""
    id = tokenizer.marker_ids.get(marker)
    return _literal(marker) if id is None else f"<[{id}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
