"""A chat's grammar allows all that the request does, and nothing that would break its schemas."""

import itertools
import json

import jsonschema
import numpy as np
import pytest

from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.call_writer import write_call
from splitflash.router.text.chat_formats import GEMMA4, HARMONY, HERMES, MUSE, QWEN3_CODER, THINK
from splitflash.router.text.grammars import lark
from tests.support.chats import MARKER_KINDS, Chat, each_format, format_model, reasoning_of, tool

each_syntax = pytest.mark.parametrize(
    "chat_format", [HERMES, QWEN3_CODER, GEMMA4], ids=lambda each: each.name
)
each_marker_kind = pytest.mark.parametrize("markers_as", MARKER_KINDS)


def closed(properties, required=None, **keywords):
    required = list(properties) if required is None else required
    return {
        "properties": properties,
        "required": required,
        "additionalProperties": False,
        **keywords,
    }


SHORT_TEXT = {"type": "string", "maxLength": 4}
TREE = closed(
    {
        "name": SHORT_TEXT,
        "twigs": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1},
    },
    required=["name"],
    type="object",
)
# The keys are sorted, which is the only order that Gemma 4's grammar allows.
PARAMETERS = closed(
    {
        "code": {"type": "string", "pattern": r"^[A-C]\d{2}$"},
        "count": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "day": {"type": "string", "format": "date"},
        "mode": {"enum": ["a b", 3, None, True, 2**60 + 1]},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT_TEXT], "items": False},
        "tree": {"$ref": "#/$defs/tree"},
        "word": {"anyOf": [SHORT_TEXT | {"minLength": 2}, {"type": "null"}]},
    },
    required=["mode"],
    **{"$defs": {"tree": TREE}},
)
ARGUMENTS = {
    "code": "B12",
    "count": 2**63 - 1,
    "day": "2024-02-29",
    "mode": 2**60 + 1,
    "pair": [True, "é"],
    "tree": {"name": "", "twigs": [{"name": "b"}]},
    "word": None,
}
STRICT_TOOLS = [tool("plant", PARAMETERS, strict=True), tool("plan", strict=True)]


def answer_in(chat_format, text):
    return chat_format.channels.answer_headers[0] + text if chat_format.channels else text


def thought_in(chat_format, text):
    reasoning = reasoning_of(chat_format)
    return reasoning.start + text + reasoning.end


def allows_value(chat_format, schema, value, *, strict=True):
    tools = [tool("f", closed({"x": schema}), strict=strict)]
    chat = Chat(format_model(chat_format), tools=tools, tool_choice="required")
    return chat.allows(write_call(chat_format, "f", {"x": value}))


@each_marker_kind
@each_format
def test_every_forced_call_parses_to_arguments_that_fit_the_schema(chat_format, markers_as):
    model = format_model(chat_format, markers_as)
    chat = Chat(model, tools=STRICT_TOOLS, tool_choice="required", reasoning_effort="none")
    assert chat.allows(write_call(chat_format, "plant", ARGUMENTS))

    rng = np.random.default_rng(0)
    num_calls = 0
    for token_ids in filter(None, [chat.random_answer(rng) for _ in range(8)]):
        parsed = chat.parse([model.tokenizer.decode(token_ids)])
        assert parsed["calls"]
        assert not parsed["content"]
        for name, arguments in parsed["calls"]:
            num_calls += 1
            schema = PARAMETERS if name == "plant" else closed({})
            jsonschema.validate(
                arguments, schema | {"type": "object"}, format_checker=jsonschema.FormatChecker()
            )
    assert num_calls >= 3


@each_marker_kind
@each_format
def test_under_auto_only_strict_tools_are_held_to_their_schemas(chat_format, markers_as):
    model = format_model(chat_format, markers_as)
    chat = Chat(model, tools=[*STRICT_TOOLS, tool("loose", PARAMETERS)])
    thought = thought_in(chat_format, "hm")
    assert chat.allows(thought + answer_in(chat_format, "No <tool> is {needed}."))
    assert chat.allows(answer_in(chat_format, '{"name": "Ada"}'))
    assert chat.allows(thought + write_call(chat_format, "plant", {"mode": 3}))
    assert not chat.allows(thought + write_call(chat_format, "plant", {"mode": 4}))
    assert chat.allows(write_call(chat_format, "loose", {"mode": 4, "other": ["a", {"b": 1}]}))

    assert Chat(model, tools=[tool("loose", PARAMETERS)]).request.grammar is None


@each_marker_kind
@each_format
def test_with_tools_and_a_schema_the_model_may_call_or_answer(chat_format, markers_as):
    schema = closed({"name": {"type": "string"}}, type="object")
    chat = Chat(format_model(chat_format, markers_as), tools=[tool("now")], guided_json=schema)
    for thought in ("", thought_in(chat_format, "a <b> c")):
        assert chat.allows(thought + write_call(chat_format, "now", {}))
        assert chat.allows(thought + answer_in(chat_format, '{"name": "nowhere"}'))
        assert not chat.allows(thought + answer_in(chat_format, "Nowhere."))


def test_allowed_tools_leave_the_prompt_alone_and_rule_the_others_out():
    model = format_model(HERMES)
    tools = [tool("now"), tool("then")]

    def chat_with(mode, name):
        allowed_tools = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        return Chat(
            model,
            tools=tools,
            tool_choice={"type": "allowed_tools", "allowed_tools": allowed_tools},
        )

    for mode in ("auto", "required"):
        chat = chat_with(mode, "now")
        assert chat.prompt == Chat(model, tools=tools).prompt
        assert chat.allows(write_call(HERMES, "now", {}))
        assert not chat.allows(write_call(HERMES, "then", {}))
        assert chat.allows("Hello") == (mode == "auto")
    with pytest.raises(ApiError, match="not among the tools"):
        chat_with("auto", "never")


def test_a_marker_that_is_spelled_out_does_not_evade_a_strict_tool():
    chat = Chat(format_model(HERMES), tools=STRICT_TOOLS)
    grammar = chat.grammar()
    grammar.accept_tokens([chat.model.tokenizer.encode(char)[0] for char in "<tool_call>"])
    assert grammar.compute_mask() is None


@each_marker_kind
@each_format
def test_reasoning_ends_at_its_budget(chat_format, markers_as):
    model = format_model(chat_format, markers_as)
    answer = answer_in(chat_format, "Yes")
    chat = Chat(model, thinking_token_budget=5, tools=[tool("now")])
    assert chat.allows(thought_in(chat_format, "abcde") + answer)
    assert chat.allows(thought_in(chat_format, "a") + write_call(chat_format, "now", {}))
    assert chat.allows(answer)
    assert not chat.allows(thought_in(chat_format, "abcdef") + answer)
    assert not Chat(model, reasoning_effort="none").allows(thought_in(chat_format, "a") + answer)


@pytest.mark.parametrize("chat_format", [HERMES, HARMONY], ids=lambda each: each.name)
def test_a_budget_that_ends_inside_a_character_is_no_dead_end(chat_format):
    opening = {"opening": reasoning_of(chat_format).start}
    chat = Chat(
        format_model(chat_format),
        thinking_token_budget=3,
        chat_template_kwargs=opening,
        regex="Yes",
    )
    rng = np.random.default_rng(0)
    for _ in range(30):
        text = chat.model.tokenizer.decode(chat.random_answer(rng))
        assert chat.parse([text])["content"] == "Yes"


def test_a_prompt_that_has_closed_the_reasoning_needs_no_budget():
    closed_thought = {"opening": THINK.start + THINK.end}
    chat = Chat(format_model(HERMES), reasoning_effort="none", chat_template_kwargs=closed_thought)
    assert chat.request.grammar is None


@each_syntax
@pytest.mark.parametrize(
    ("low", "high"),
    [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (2**53 + 1, 2**53 + 10), (-(10**20), -7)],
)
def test_large_bounds_are_exact(chat_format, low, high):
    schema = {"type": "integer", "minimum": low, "exclusiveMaximum": high + 1}
    for value in (low - 1, low, low + 1, 0, 9, (low + high) // 2, high, high + 1, high * 10):
        assert allows_value(chat_format, schema, value) == (low <= value <= high), value


@each_syntax
@pytest.mark.parametrize(
    ("schema", "fits", "does_not_fit"),
    [
        ({"enum": [1234567890123456789]}, 1234567890123456789, 1234567890123456768),
        ({"const": {"a": [2**64 + 1]}}, {"a": [2**64 + 1]}, {"a": [2**64]}),
        ({"type": "number", "minimum": 0.5, "maximum": 1.7976931348623157e308}, 0.75, 0.25),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 10**30, 10**39),
        ({"type": "string", "pattern": "b+"}, "abba", "aa"),
        ({"type": "array", "items": {"type": "null"}, "minItems": 2}, [None] * 3, [None]),
        ({"type": "array", "uniqueItems": False, "maxItems": 0}, [], [1]),
        ({"allOf": [closed({"a": {"const": 1}})], "type": "object"}, {"a": 1}, {}),
        (
            {
                "type": "object",
                "propertyNames": {"type": "string"},
                "additionalProperties": SHORT_TEXT,
            },
            {"a": "b", "c": "d"},
            {"a": 1},
        ),
        *(
            ({"type": "string", "format": name}, fits, fits[1:] + "!  ")
            for name, fits in {
                "date-time": "2026-12-31T23:59:59.5+01:00",
                "duration": "P1DT2H",
                "email": "a.b@example.org",
                "ipv4": "10.0.0.255",
                "ipv6": "fe80::1",
                "uri": "https://example.org/a?b=%20",
                "uuid": "123e4567-e89b-12d3-a456-426614174000",
            }.items()
        ),
    ],
)
def test_a_strict_schema_is_enforced_in_each_syntax(chat_format, schema, fits, does_not_fit):
    assert allows_value(chat_format, schema, fits)
    assert not allows_value(chat_format, schema, does_not_fit)


@each_syntax
@pytest.mark.parametrize(
    ("schema", "fits"),
    [
        ({"type": "array", "uniqueItems": True}, [1]),
        ({"type": "string", "format": "binary"}, "a"),
        ({"type": "string", "pattern": "^(?!b)"}, "a"),
        ({"type": "string", "not": {"const": "b"}}, "a"),
        ({"type": "object", "propertyNames": {"minLength": 1}}, {"a": 1}),
        ({"type": "object", "patternProperties": {"a": {}, "ab": {}}}, {"a": 1}),
        ({"type": "integer", "multipleOf": 2**40}, 0),
        ({"$ref": "https://example.org/schema"}, 1),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(chat_format, schema, fits):
    assert allows_value(chat_format, schema, fits, strict=False)
    with pytest.raises(ApiError, match="tools cannot be enforced"):
        allows_value(chat_format, schema, fits)


@each_syntax
def test_unions_that_multiply_are_refused(chat_format):
    union = {"anyOf": [{"minimum": 2**60}, {"maximum": 1}]}
    with pytest.raises(ApiError, match="too large a grammar"):
        allows_value(chat_format, {"allOf": [union] * 40}, 1)


def test_a_structured_answer_has_exact_numbers():
    schema = {"type": "array", "items": {"enum": [2**63 + 1]}}
    chat = Chat(format_model(HERMES), guided_json=schema)
    assert chat.allows(json.dumps([2**63 + 1]))
    assert not chat.allows(json.dumps([2**63]))


@each_marker_kind
@each_syntax
@pytest.mark.parametrize("schema", [{"maxLength": 100_000}, {"maxLength": 4096, "pattern": "e"}])
def test_a_string_may_have_a_generous_bound_on_its_length(chat_format, markers_as, schema):
    tools = [tool("f", closed({"x": {"type": "string"} | schema}), strict=True)]
    chat = Chat(format_model(chat_format, markers_as), tools=tools)
    assert chat.allows(write_call(chat_format, "f", {"x": "one <b>"}))


def forced_arguments(chat_format, parameters, *, strict):
    """Return the arguments of some random calls, as the parser reads them."""
    tools = [tool("f", parameters, strict=strict)]
    fields = {"tool_choice": tool("f"), "reasoning_effort": "none"}
    chat = Chat(format_model(chat_format), tools=tools, **fields)
    rng = np.random.default_rng(0)
    answers = filter(None, [chat.random_answer(rng, max_tokens=200) for _ in range(12)])
    calls = [chat.parse([chat.model.tokenizer.decode(answer)])["calls"] for answer in answers]
    assert calls
    return [arguments for ((_, arguments),) in calls]


@each_syntax
@pytest.mark.parametrize(
    "properties",
    [
        {"x": {"anyOf": [{"type": "string", "pattern": r"^\d(\.5)?$"}, {"const": 77}]}},
        {"x": {"enum": ["1", 2, "true", False]}},
        {"x": {"anyOf": [{"type": "string", "enum": [*map(str, range(3000))]}, {"type": "null"}]}},
        {"dc:title": {"const": 1}, "page[size]": {"const": {"a,b": 1}}},
        {"$name": {"const": "$key"}, "$ref": {"const": "$id"}},
        {"x": {"const": "a <think> tag"}},
    ],
)
def test_strict_arguments_still_fit_once_they_are_parsed(chat_format, properties):
    for arguments in forced_arguments(chat_format, closed(properties), strict=True):
        jsonschema.validate(arguments, closed(properties, type="object"))


@each_syntax
@pytest.mark.parametrize(
    "parameters",
    [
        closed({"x": {"const": 1}}, type="dict"),
        closed({"x": {"type": "boolean", "enum": None, "items": None}}),
        closed({"x": {"type": "string", "minLength": "1", "maxLength": 1}, "y": "string"}, ["x"]),
        {"properties": [], "required": None, "additionalProperties": False},
    ],
)
def test_a_sloppy_schema_that_is_not_strict_still_gives_an_object(chat_format, parameters):
    for arguments in forced_arguments(chat_format, parameters, strict=False):
        assert isinstance(arguments, dict)


@pytest.mark.parametrize(
    ("chat_format", "name", "key"),
    [(QWEN3_CODER, "f", "a>b"), (GEMMA4, "f{", "a"), (HARMONY, "f g", "a"), (MUSE, "self", "a")],
)
def test_a_name_that_the_format_cannot_spell_is_refused(chat_format, name, key):
    tools = [tool(name, closed({key: {}}), strict=True)]
    with pytest.raises(ApiError, match="calls cannot"):
        Chat(format_model(chat_format), tools=tools)
    Chat(format_model(HERMES), tools=tools)


@pytest.mark.parametrize(
    "fields",
    [{"regex": r"a<\/think>"}, {"guided_choice": ["a</think>"]}, {"ebnf": 'root ::= "a</think>"'}],
)
def test_an_answer_may_spell_a_special_token(fields):
    closed_thought = {"opening": THINK.start + THINK.end}
    chat = Chat(format_model(HERMES), chat_template_kwargs=closed_thought, **fields)
    token_ids = chat.random_answer(np.random.default_rng(0))
    assert chat.model.tokenizer.decode(token_ids) == "a</think>"


def test_rules_that_take_too_long_to_write_are_refused(monkeypatch):
    monkeypatch.setattr(lark, "_MAX_WRITING_S", -1)
    with pytest.raises(ApiError, match="too large a grammar"):
        Chat(format_model(QWEN3_CODER), tools=STRICT_TOOLS)


@pytest.mark.parametrize("required", ["", "a", "c", "be"])
def test_bare_keys_may_be_any_that_include_the_required_ones(required):
    schema = closed({key: {"const": 1} for key in "abcde"}, list(required))
    chat = Chat(format_model(GEMMA4), tools=[tool("f", schema, strict=True)])
    for is_present in itertools.product([False, True], repeat=5):
        keys = list(itertools.compress("abcde", is_present))
        call = write_call(GEMMA4, "f", dict.fromkeys(keys, 1))
        assert chat.allows(call) == (set(required) <= set(keys))


def test_an_object_with_bare_keys_may_have_hundreds_of_optional_ones():
    schema = closed({f"p{index:03}": {"type": "boolean"} for index in range(400)}, required=[])
    chat = Chat(format_model(GEMMA4), tools=[tool("f", schema, strict=True)])
    assert chat.allows(write_call(GEMMA4, "f", {"p001": True, "p399": False}))
