"""A request's body becomes jobs: these tests cover templates, grammars, defaults and limits."""

import json

import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.served_model import served_model
from splitflash.config.load import load_config
from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.text.input_processor import prepare_request
from tests.support.checkpoints import EOS, TEMPLATE, edited_copy
from tests.support.server import user

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
HEAT_PARAMETERS = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
HEAT_TOOL = {"type": "function", "function": {"name": "heat", "parameters": HEAT_PARAMETERS}}
NOW_TOOL = {"type": "function", "function": {"name": "now"}}
TOOLS = [HEAT_TOOL, NOW_TOOL]
HEAT_CALL = '<tool_call>\n{"name": "heat", "arguments": {"unit": "C"}}\n</tool_call>'
NOW_CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
# The router takes this for the template of a model that reasons, and that renders tools itself.
REASONING_TEMPLATE = (
    TEMPLATE + "{{ opening }}{# <think> <tool_call> #}{% if tools %}{{ tools|length }}{% endif %}"
)


def load_served_model(folder):
    config = load_config(flags={"model": str(folder), "speculative.model": "none"})
    models = find_models(config)
    return served_model(config, models, resolve(config, models))


@pytest.fixture(scope="module")
def model(tiny):
    return load_served_model(tiny.model)


@pytest.fixture
def edited_model(tiny, tmp_path):
    """Returns a function that serves the tiny model with another tokenizer or other defaults."""

    def edit(template=TEMPLATE, added_tokens=(), generation_config=None):
        folder = edited_copy(tiny.model, tmp_path, vocab_size=300)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = template
        tokenizer.add_tokens(list(added_tokens))
        tokenizer.save_pretrained(folder)
        (tmp_path / "generation_config.json").write_text(json.dumps(generation_config or {}))
        return load_served_model(folder)

    return edit


def job_for(model, **fields):
    """Return the first job of a completion if there is a `prompt`, and otherwise of a chat."""
    if "prompt" in fields:
        body_type = CompletionRequest
    else:
        body_type = ChatRequest
        fields = {"messages": user("hi")} | fields
    body = parse_body(json.dumps(fields).encode(), body_type)
    return prepare_request(model, body, "id").jobs[0]


def grammar_allows(model, answer, **fields):
    grammar = job_for(model, **fields).constraints.grammar
    matcher = LLMatcher(model.vocabulary.compiled, grammar, log_level=0)
    return matcher.consume_tokens([*model.tokenizer.encode(answer), EOS])


def test_defaults_come_from_the_generation_config(edited_model):
    model = edited_model(
        generation_config={
            "temperature": 0.6,
            "top_k": 20,
            "top_p": None,
            "repetition_penalty": 1.1,
            "max_new_tokens": 33,
            "do_sample": True,
        }
    )
    job = job_for(model, temperature=None)
    assert (job.sampling.temperature, job.sampling.top_k, job.max_tokens) == (0.6, 20, 33)
    assert job.constraints.repetition_penalty == 1.1

    job = job_for(model, temperature=1, top_k=-1, repetition_penalty=1, max_completion_tokens=5)
    assert (job.sampling.temperature, job.sampling.top_k, job.max_tokens) == (1, 0, 5)
    assert job.constraints is None

    assert job_for(model, prompt="a").max_tokens == 16, "completions keep OpenAI's default"


def test_text_parts_variables_and_earlier_tool_calls_reach_the_prompt(edited_model):
    model = edited_model(TEMPLATE + "{{ mood }}")
    function = {"name": "heat", "arguments": '{"unit":"C"}'}
    call = {"id": "1", "type": "function", "function": function}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "21"},
    ]
    job = job_for(model, messages=messages, tools=[NOW_TOOL], chat_template_kwargs={"mood": "calm"})
    prompt = model.tokenizer.decode(job.prompt_token_ids)
    assert prompt.startswith('system\nBe brief.\n\nYou can call these functions:\n{"name": "now"}')
    assert f"user\na\nb\nassistant\n{HEAT_CALL}" in prompt
    assert prompt.endswith("<tool_response>\n21\n</tool_response>\nassistant\ncalm")


def test_a_template_cannot_leave_its_sandbox(edited_model):
    model = edited_model("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ApiError, match="unsafe"):
        job_for(model)


@pytest.mark.parametrize("added_tokens", [(), MARKERS], ids=["as text", "as tokens"])
def test_forced_calls_and_schemas_leave_room_for_reasoning(edited_model, added_tokens):
    model = edited_model(REASONING_TEMPLATE, added_tokens)
    any_tool = {"tools": TOOLS, "tool_choice": "required"}
    two_calls = f"{HEAT_CALL}\n{NOW_CALL}"
    assert grammar_allows(model, f"<think>\nhm <b>\n</think>\n\n{two_calls}", **any_tool)
    assert not grammar_allows(model, two_calls, **any_tool, parallel_tool_calls=False)
    assert not grammar_allows(model, HEAT_CALL.replace('"C"', '"K"'), **any_tool)

    assert grammar_allows(model, NOW_CALL, tools=TOOLS, tool_choice=NOW_TOOL)
    assert not grammar_allows(model, HEAT_CALL, tools=TOOLS, tool_choice=NOW_TOOL)

    as_json = {"response_format": {"type": "json_object"}}
    opened = as_json | {"chat_template_kwargs": {"opening": "<think>\n"}}
    closed = as_json | {"chat_template_kwargs": {"opening": "<think></think>\n"}}
    assert grammar_allows(model, 'hm</think>\n\n{"a": [1, 2]}', **opened)
    assert not grammar_allows(model, "{}", **opened)
    assert not grammar_allows(model, "<think></think>{}", **closed)


def test_a_forced_call_of_llama_3_is_bare_json(edited_model):
    model = edited_model(TEMPLATE + "{# tools, ipython #}")
    call = '{"name": "now", "parameters": {}}'
    assert grammar_allows(model, call, tools=TOOLS, tool_choice="required")


# A schema may ask for free whitespace, but does not get it.
ARRAY_SCHEMA = {"type": "array", "x-guidance": {"whitespace_flexible": True}}
LIST_GRAMMAR = 'root ::= "[" items "]"  # a list\nitems ::= [0-9] | [0-9] ", " items'
NAMED_ARRAY_SCHEMA = {"name": "a", "schema": ARRAY_SCHEMA}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": NAMED_ARRAY_SCHEMA}},
        {"structured_outputs": {"json": ARRAY_SCHEMA}},
        {"guided_json": json.dumps(ARRAY_SCHEMA)},
        {"json_schema": ARRAY_SCHEMA},
        {"structured_outputs": {"regex": r"\[\d, \d\]|a/b"}},
        {"regex": r"\[\d, \d\]"},
        {"response_format": {"type": "json_object", "schema": ARRAY_SCHEMA}},
        {"structured_outputs": {"grammar": LIST_GRAMMAR}},
        {"grammar": LIST_GRAMMAR},
        {"ebnf": LIST_GRAMMAR},
        {"guided_grammar": LIST_GRAMMAR, "grammar": ""},
        {"guided_choice": ["[1, 2]", '"\n\\', ""]},
    ],
)
def test_structured_output_works_under_each_of_its_names(model, fields):
    assert grammar_allows(model, "[1, 2]", **fields)
    assert not grammar_allows(model, "[1,   2]", **fields)


def test_what_vllm_accepts_means_the_same_here(model):
    job = job_for(model, max_tokens=5.0, top_k=40.0, n=2, best_of=2)
    assert (job.max_tokens, job.sampling.top_k, len(job.choices())) == (5, 40, 2)

    assert job_for(model, seed=-1).sampling.seed != job_for(model, seed=-1).sampling.seed

    tools_without_type = [{"function": tool["function"]} for tool in TOOLS]
    expected_prompt = job_for(model, tools=TOOLS).prompt_token_ids
    assert job_for(model, tools=tools_without_type).prompt_token_ids == expected_prompt


def schema_with_chain_of_refs(length):
    definitions = {
        str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(length)
    }
    definitions[str(length)] = {"type": "null"}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def test_a_schema_may_have_many_definitions_and_use_one_often(model):
    schema = schema_with_chain_of_refs(200)
    assert grammar_allows(model, "[[]]", guided_json=schema)
    properties = {str(index): {"$ref": "#/$defs/200"} for index in range(100)}
    assert grammar_allows(model, '{"7": null}', guided_json=schema | {"properties": properties})


def test_a_grammar_that_would_stall_a_worker_is_refused(model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FIRST_MASK_S", 0.03)
    assert grammar_allows(model, "aa", regex="a?" * 10)
    with pytest.raises(ApiError, match="too slow"):
        job_for(model, regex="a?" * 8000)


def calls_with(arguments):
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return [{"role": "assistant", "tool_calls": calls}]


def nested_object(depth):
    return {"a": nested_object(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 129}, "n:"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"stop": "a" * 257}, "stop"),
        ({"metadata": nested_object(64)}, "nested more than 64"),
        ({"messages": user("a") * 70_000}, "65536 arrays and objects"),
        ({"guided_json": json.dumps(nested_object(65))}, "nested more than 64"),
        ({"chat_template_kwargs": dict.fromkeys(map(str, range(1025)), 0)}, "at most 1024"),
        ({"messages": calls_with([json.dumps([0] * 100_000)] * 3)}, "262144 values"),
        ({"guided_json": {"description": "a" * 140_000}}, "over 128 KiB"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "enforced.*uniqueItems"),
        # llguidance would overflow its stack on this one.
        ({"guided_json": schema_with_chain_of_refs(2500)}, "too many different"),
        ({"max_tokens": 5.5}, "max_tokens"),
        ({"return_tokens_as_token_ids": True}, "not supported"),
        ({"guided_regex": r"[^\s\S]"}, "no text fits"),
        ({"guided_json": {"$ref": "#"}}, "no text fits"),
        ({"guided_regex": "(a"}, "cannot be enforced: invalid regex.*unclosed group"),
        ({"guided_json": {"pattern": "(?=a)"}}, "cannot be enforced.*look-around"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "not both"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "not a grammar in GBNF.*a"),
        ({"logit_bias": {"260": 1}}, "logit_bias"),
        ({"stop_token_ids": [260]}, "stop_token_ids"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"best_of": 3}, "best_of is not supported"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "a"}}])}, "content.0.type"),
        ({"prompt": ["a"] * 2049}, "2048 answers"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_what_cannot_be_honoured_gets_400(model, fields, message):
    with pytest.raises(ApiError, match=message) as refusal:
        job_for(model, **fields)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    "messages", [user("a") * 60_000, calls_with(["{}"] * 700)], ids=["messages", "calls"]
)
def test_a_chat_that_cannot_fit_is_refused_unrendered(model, monkeypatch, messages):
    monkeypatch.setattr(
        model.tokenizer.chat_template, "render", lambda *_, **__: pytest.fail("rendered")
    )
    with pytest.raises(ApiError, match=f"at least {model.max_prompt_tokens + 1} tokens"):
        job_for(model, messages=messages)


def test_a_huge_prompt_is_refused_by_its_length_alone(model):
    with pytest.raises(ApiError, match=f"at least {model.max_prompt_tokens + 1} tokens") as refusal:
        job_for(model, prompt="a" * 100_000)
    assert refusal.value.status == 400
