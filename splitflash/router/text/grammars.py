"""This module turns structured output and forced tool calls into one grammar.

The grammar is in llguidance's dialect of Lark. Its rule `start` allows for reasoning, and then
demands the rule `answer`, which the request defines.
"""

import json
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from splitflash.engine.sampling.grammar import Grammar, Vocabulary
from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import ChatRequest, Function, Tool
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_json
from splitflash.router.protocol.requests import GenerationRequest, JsonSchema
from splitflash.router.text.markers import (
    THINK_END,
    THINK_START,
    TOOL_CALL_END,
    TOOL_CALL_START,
    TOOL_CALL_SYNTAX,
)
from splitflash.router.text.served_model import ServedModel
from splitflash.router.text.tokenizer import Tokenizer

# JSON gets fixed spacing, because a model that is free to write whitespace may write nothing else.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"


class _OutputFormat(NamedTuple):
    """Holds the Lark rules that define `answer`, and the request's field that asked for them."""

    param: str
    rules: str


class RequestGrammar(NamedTuple):
    """Holds a whole grammar, and the request's field that asked for it."""

    param: str
    source: str


def build_grammar(
    model: ServedModel, body: GenerationRequest, chat_prompt: str = ""
) -> RequestGrammar | None:
    """Return the request's grammar, not yet compiled, or None if its answer is free.

    The end of a chat's prompt shows whether the model may reason before it answers.
    """
    output_format = _choose_output_format(model, body)
    if output_format is None:
        return None
    param, rules = output_format
    _check_size(len(rules.encode()), param)
    if model.vocabulary.compiled is None:
        raise ApiError("This model's tokenizer does not support structured output.", param)
    return RequestGrammar(param, f"{_start_rules(model.tokenizer, chat_prompt)}\n{rules}")


def check_grammar(model: ServedModel, grammar: RequestGrammar) -> None:
    """Compile a grammar, and refuse it if it cannot be used. This may take seconds."""
    if problem := _try_first_mask(grammar.source, model.vocabulary):
        raise ApiError(f"{grammar.param} cannot be enforced: {problem}", grammar.param)


def forced_functions(body: ChatRequest) -> list[Function]:
    """Return the functions of which the answer must call one. There are none if it is free."""
    if body.tool_choice in ("auto", "none"):
        return []
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        functions = [function for function in functions if function.name == name][:1]
    if not functions:
        message = "tool_choice asks for a function that is not among the tools."
        raise ApiError(message, "tool_choice")
    return functions


def _check_size(num_bytes: int, param: str) -> None:
    if num_bytes > limits.MAX_GRAMMAR_BYTES:
        raise ApiError(f"{param} is over {limits.MAX_GRAMMAR_BYTES >> 10} KiB.", param)


def _choose_output_format(model: ServedModel, body: GenerationRequest) -> _OutputFormat | None:
    """Return the one format that the request asks for. A forced tool call overrides any other."""
    formats = list(islice(_structured_output_formats(body), 2))
    if len(formats) > 1:
        first, second = formats
        raise ApiError(f"Give {first.param} or {second.param}, not both.", second.param)
    if isinstance(body, ChatRequest) and (functions := forced_functions(body)):
        allow_several = body.parallel_tool_calls and body.tool_choice == "required"
        rules = _tool_call_rules(model, functions, allow_several=allow_several)
        return _OutputFormat("tools", rules)
    return formats[0] if formats else None


def _try_first_mask(source: str, vocabulary: Vocabulary) -> str:
    """Compute the grammar's first token mask, and return what is wrong with it, or "".

    A worker will do the same. A slow grammar would hold up other requests there, but not here.
    """
    started_at = time.thread_time()
    grammar = Grammar(vocabulary, source)
    grammar.compute_mask()
    if grammar.error:
        return grammar.error
    if time.thread_time() - started_at > limits.MAX_FIRST_MASK_S:
        return "it is too slow to follow"
    return ""


def _structured_output_formats(body: GenerationRequest) -> Iterator[_OutputFormat]:
    """Yield a format for each field that asks for one, under any of its names."""
    structured = body.structured_outputs
    response_type = body.response_format.type if body.response_format else "text"
    if body.response_format and response_type == "json_schema":
        if body.response_format.json_schema is None:
            raise ApiError("response_format needs its json_schema.", "response_format")
        yield _json_format("response_format", body.response_format.json_schema.definition)
    if response_type == "json_object" or structured.json_object:
        yield _json_format("response_format", {"type": "object"})

    schemas = {
        "structured_outputs": structured.definition,
        "json_schema": body.json_schema,
        "guided_json": body.guided_json,
    }
    for param, schema in schemas.items():
        if schema is not None:
            yield _json_format(param, schema)

    patterns = {
        "structured_outputs": structured.regex,
        "regex": body.regex,
        "guided_regex": body.guided_regex,
    }
    for param, pattern in patterns.items():
        if pattern is not None:
            _check_size(len(pattern), param)
            # Lark has no empty regex, so an empty group stands for it.
            lark_pattern = regex_to_lark(pattern, "") or "(?:)"
            yield _OutputFormat(param, f"answer: /{lark_pattern}/")

    text_lists = {"structured_outputs": structured.choice, "guided_choice": body.guided_choice}
    for param, texts in text_lists.items():
        if texts is not None:
            _check_size(len(texts) + sum(map(len, texts)), param)
            alternatives = " | ".join(map(_lark_string, texts))
            yield _OutputFormat(param, f"answer: CHOICE\nCHOICE: {alternatives}")


def _json_format(param: str, schema: JsonSchema | str) -> _OutputFormat:
    parsed: Any = parse_json(schema, param) if isinstance(schema, str) else schema
    if not isinstance(parsed, dict):
        raise ApiError(f"{param} must be a JSON object.", param)
    return _OutputFormat(param, f"answer: {_lark_json(parsed, param)}")


def _tool_call_rules(model: ServedModel, functions: list[Function], *, allow_several: bool) -> str:
    """Demand calls in the model's own syntax, so that one parser reads forced and free calls."""
    arguments_key = TOOL_CALL_SYNTAX[model.tokenizer.chat_template.tool_format].arguments_key
    alternatives = []
    argument_rules = []
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name)}, "{arguments_key}": '
        alternatives.append(f"{_lark_string(opening)} arguments_{index}")
        schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS_SCHEMA)
        argument_rules.append(f"arguments_{index}: {_lark_json(schema, 'tools')}")

    call = f'({" | ".join(alternatives)}) "}}"'
    answer = "call"
    if model.tokenizer.chat_template.tool_format == "hermes":
        start_marker = _lark_marker(TOOL_CALL_START, model.tokenizer)
        end_marker = _lark_marker(TOOL_CALL_END, model.tokenizer)
        call = rf'{start_marker} "\n" {call} "\n" {end_marker}'
        if allow_several:
            answer = r'call ("\n" call)*'
    return "\n".join([f"answer: {answer}", f"call: {call}", *argument_rules])


def _start_rules(tokenizer: Tokenizer, chat_prompt: str) -> str:
    """Let a reasoning model think freely first, unless its prompt has closed the reasoning."""
    prompt_end = chat_prompt.rstrip()
    if not tokenizer.chat_template.can_reason or not chat_prompt or prompt_end.endswith(THINK_END):
        return "start: answer"

    if THINK_END in tokenizer.marker_token_ids:
        thought_rule = f"thought: {_ANY_TEXT} {_lark_marker(THINK_END, tokenizer)}"
    else:
        # Here the marker is ordinary text, so the thought has to end at its first occurrence.
        thought_rule = f"thought[lazy]: {_ANY_TEXT} {_lark_string(THINK_END)}"

    if prompt_end.endswith(THINK_START):
        reasoning = "thought GAP?"
    else:
        reasoning = f"({_lark_marker(THINK_START, tokenizer)} thought GAP?)?"
    return "\n".join([f"start: {reasoning} answer", thought_rule, r"GAP: /\n{1,2}/"])


def _lark_json(schema: JsonSchema, param: str) -> str:
    """Return the Lark expression that matches JSON of this schema."""
    if _reference_depth_bound(schema) > limits.MAX_REFERENCE_DEPTH:
        raise ApiError(f"{param} has too many different $refs, or has them too deep.", param)
    # `json.dumps` would hold the GIL to the end of a schema that is far too large.
    pieces = []
    num_chars = 0
    for piece in json.JSONEncoder().iterencode(schema | {"x-guidance": _JSON_SPACING}):
        pieces.append(piece)
        num_chars += len(piece)
        _check_size(num_chars, param)
    return f"%json {''.join(pieces)}"


def _reference_depth_bound(schema: JsonSchema) -> int:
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


def _lark_marker(marker: str, tokenizer: Tokenizer) -> str:
    """Name a marker by its token id if it has one: llguidance matches no added token as text."""
    if marker in tokenizer.marker_token_ids:
        return f"<[{tokenizer.marker_token_ids[marker]}]>"
    return _lark_string(marker)


def _lark_string(text: str) -> str:
    """Quote text as Lark does, which is as JSON does, except that DEL needs an escape too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
