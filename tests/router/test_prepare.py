"""From a body to jobs: templates, grammars, defaults and limits."""

import json

import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.cluster.serve import served_model
from splitflash.config.load import load_config
from splitflash.router.api.errors import ApiError
from splitflash.router.api.guards import parse_body
from splitflash.router.api.prepare import prepare
from splitflash.router.api.schema import ChatRequest, CompletionRequest
from tests.support.checkpoints import EOS, TEMPLATE, edited_copy
from tests.support.server import user

PARAMETERS = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "heat", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
THINKER = (
    TEMPLATE + "{{ opening }}{# <think> <tool_call> #}{% if tools %}{{ tools|length }}{% endif %}"
)


def serve(tiny, folder=None, template=None, markers=(), generation=None, **settings):
    model = tiny.model
    if folder:
        model = edited_copy(tiny.model, folder, vocab_size=300)
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.chat_template = template or TEMPLATE
        tokenizer.add_tokens(list(markers))
        tokenizer.save_pretrained(model)
        (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    config = load_config(flags={"model": model, "speculative.model": "none"} | settings)
    models = find_models(config)
    return served_model(config, models, resolve(config, models))


def job_for(model, **body):
    kind = CompletionRequest if "prompt" in body else ChatRequest
    body = body if "prompt" in body else {"messages": user("hi")} | body
    return prepare(model, parse_body(json.dumps(body).encode(), kind), "id").jobs[0]


def allows(model, text, **body):
    matcher = LLMatcher(
        model.vocabulary.compiled, job_for(model, **body).rules.grammar, log_level=0
    )
    return matcher.consume_tokens([*model.tokenizer.encode(text), EOS])


def test_defaults_come_from_the_generation_config(tiny, tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "max_new_tokens": 33}
    model = serve(tiny, tmp_path, generation=generation | {"top_p": None, "do_sample": True})
    job = job_for(model, temperature=None)
    assert (job.sampling.temperature, job.sampling.top_k, job.max_tokens) == (0.6, 20, 33)
    assert job.constraints.repetition_penalty == 1.1
    job = job_for(model, temperature=1, top_k=-1, repetition_penalty=1, max_completion_tokens=5)
    assert (job.sampling.temperature, job.sampling.top_k, job.max_tokens, job.constraints) == (
        1,
        0,
        5,
        None,
    )
    assert job_for(model, prompt="a").max_tokens == 16


def test_parts_variables_and_a_history_of_calls_reach_the_prompt(tiny, tmp_path):
    model = serve(tiny, tmp_path, TEMPLATE + "{{ mood }}")
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "heat", "arguments": '{"unit":"C"}'},
    }
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "21"},
    ]
    job = job_for(model, messages=messages, tools=TOOLS[1:], chat_template_kwargs={"mood": "calm"})
    text = model.tokenizer.decode(job.prompt_token_ids)
    assert text.startswith('system\nBe brief.\n\nYou can call these functions:\n{"name": "now"}')
    assert (
        'user\na\nb\nassistant\n<tool_call>\n{"name": "heat", "arguments": {"unit": "C"}}' in text
    )
    assert text.endswith("<tool_response>\n21\n</tool_response>\nassistant\ncalm")


def test_a_template_cannot_leave_its_sandbox(tiny, tmp_path):
    model = serve(tiny, tmp_path, "{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ApiError, match="unsafe"):
        job_for(model)


@pytest.mark.parametrize("markers", [(), ("<think>", "</think>", "<tool_call>", "</tool_call>")])
def test_forced_calls_and_schemas_leave_room_for_reasoning(tiny, tmp_path, markers):
    model = serve(tiny, tmp_path, THINKER, markers)
    heat = '<tool_call>\n{"name": "heat", "arguments": {"unit": "C"}}\n</tool_call>'
    now = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    required, named = ({"tools": TOOLS, "tool_choice": choice} for choice in ("required", TOOLS[1]))
    assert allows(model, f"<think>\nhm <b>\n</think>\n\n{heat}\n{now}", **required)
    assert not allows(model, f"{heat}\n{now}", **required, parallel_tool_calls=False)
    assert not allows(model, heat.replace('"C"', '"K"'), **required)
    assert allows(model, now, **named)
    assert not allows(model, heat, **named)

    def as_json(opening):
        return {
            "response_format": {"type": "json_object"},
            "chat_template_kwargs": {"opening": opening},
        }

    assert allows(model, 'hm</think>\n\n{"a": [1, 2]}', **as_json("<think>\n"))
    assert not allows(model, "{}", **as_json("<think>\n"))
    assert not allows(model, "<think></think>{}", **as_json("<think></think>\n"))


def test_llama_3_calls_with_bare_json(tiny, tmp_path):
    model = serve(tiny, tmp_path, TEMPLATE + "{# tools, ipython #}")
    assert allows(model, '{"name": "now", "parameters": {}}', tools=TOOLS, tool_choice="required")


def test_every_way_to_ask_for_a_form(tiny):
    model, schema = serve(tiny), {"type": "array", "x-guidance": {"whitespace_flexible": True}}
    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    for body in (
        {"response_format": wrapped},
        {"structured_outputs": {"json": schema}},
        {"guided_json": json.dumps(schema)},
        {"json_schema": schema},
        {"structured_outputs": {"regex": r"\[\d, \d\]|a/b"}},
        {"regex": r"\[\d, \d\]"},
        {"guided_choice": ["[1, 2]", '"\n\\', ""]},
    ):
        assert allows(model, "[1, 2]", **body)
        assert not allows(model, "[1,   2]", **body)


def test_what_vllm_takes_means_the_same_here(tiny):
    model = serve(tiny)
    job = job_for(model, max_tokens=5.0, top_k=40.0, n=2, best_of=2)
    assert (job.max_tokens, job.sampling.top_k, len(job.siblings)) == (5, 40, 1)
    assert job_for(model, seed=-1).sampling.seed != job_for(model, seed=-1).sampling.seed
    untyped = [{"function": tool["function"]} for tool in TOOLS]
    assert job_for(model, tools=untyped).prompt == job_for(model, tools=TOOLS).prompt


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_a_schema_may_have_many_definitions_and_use_one_often(tiny):
    model, uses = serve(tiny), {str(n): {"$ref": "#/$defs/200"} for n in range(100)}
    assert allows(model, "[[]]", guided_json=chain(200))
    assert allows(model, '{"7": null}', guided_json=chain(200) | {"properties": uses})


def test_a_grammar_that_would_stall_a_worker_gets_400(tiny, monkeypatch):
    monkeypatch.setattr("splitflash.router.api.limits.FIRST_MASK_S", 0.03)
    model = serve(tiny)
    assert allows(model, "aa", regex="a?" * 10)
    with pytest.raises(ApiError, match="too slow"):
        job_for(model, regex="a?" * 8000)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 129}, "n:"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"stop": "a" * 257}, "stop"),
        ({"metadata": nested(64)}, "nested more than 64"),
        ({"messages": user("a") * 70_000}, "65536 arrays and objects"),
        ({"guided_json": json.dumps(nested(65))}, "nested more than 64"),
        ({"guided_json": {"description": "a" * 140_000}}, "over 128 KiB"),
        (
            {"guided_json": {"type": "array", "uniqueItems": True}},
            "cannot be enforced.*uniqueItems",
        ),
        ({"guided_json": chain(2500)}, "too many different"),  # it would overflow the stack
        ({"max_tokens": 5.5}, "max_tokens"),
        ({"return_tokens_as_token_ids": True}, "not supported"),
        ({"guided_regex": r"[^\s\S]"}, "no text fits"),
        ({"guided_json": {"$ref": "#"}}, "no text fits"),
        ({"guided_regex": "(a"}, "cannot be enforced"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "not both"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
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
        ({"prompt": "a" * 100_000}, "over 639 tokens"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_what_cannot_be_honoured_gets_400(tiny, body, named):
    with pytest.raises(ApiError, match=named) as refused:
        job_for(serve(tiny), **body)
    assert refused.value.status == 400
