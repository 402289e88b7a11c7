"""/v1/responses gives a worker the job of the same chat, and replies in OpenAI's own types."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted_router import NUM_CACHED_TOKENS
from tests.support.server import user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "heat", "description": "Measures.", "parameters": SCHEMA}
TOOL = {"type": "function", **FUNCTION}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
NOW = {"type": "function", "name": "now"}
CHAT_NOW = {"type": "function", "function": {"name": "now"}}


def call_text(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"\n<tool_call>\n{call}\n</tool_call>"


CALLS = call_text("heat", city="Köln") + call_text("heat", city="入口")
ANSWER = f"<think>\nHm.\n</think>\n\nLet me see.{CALLS}"
# The markers are several tokens each here, and may count as reasoning or not.
NUM_REASONING_TOKENS = range(len("Hm."), ANSWER.index("Let") + 1)


def respond(api, stream, **fields):
    """Return the response. Check that a stream's events are in order, and add up to it."""
    fields = {"model": "tiny", "input": "Hot?"} | fields
    if not stream:
        return api.openai.responses.create(**fields)
    events = list(api.openai.responses.create(stream=True, **fields))
    created, in_progress, *item_events, last = events
    response = last.response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (created.type, in_progress.type) == ("response.created", "response.in_progress")
    assert last.type == f"response.{response.status}"
    indexes = [event.output_index for event in item_events]
    assert indexes == sorted(indexes)
    for index, item in enumerate(response.output):
        added, *inner, done = (event for event in item_events if event.output_index == index)
        assert (added.type, added.item.id) == ("response.output_item.added", item.id)
        assert (done.type, done.item) == ("response.output_item.done", item)
        assert {event.item_id for event in inner} == {item.id}
        deltas = [event.delta for event in inner if event.type.endswith(".delta")]
        assert "".join(deltas) == text_of(item)
    return response


def text_of(item):
    if item.type == "function_call":
        return item.arguments
    return item.input if item.type == "custom_tool_call" else item.content[0].text


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_are_items_that_go_back_as_history(api, stream):
    api.say(ANSWER)
    response = respond(api, stream, tools=[TOOL], instructions="Be brief.", metadata={"a": "b"})
    assert [(item.type, item.status, text_of(item)) for item in response.output] == [
        ("reasoning", "completed", "Hm."),
        ("message", "completed", "Let me see."),
        ("function_call", "completed", '{"city": "Köln"}'),
        ("function_call", "completed", '{"city": "入口"}'),
    ]
    assert (response.status, response.store) == ("completed", False)
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    assert response.tools[0].parameters == SCHEMA
    usage = response.usage
    assert usage.input_tokens == len(api.jobs[-1].prompt_token_ids)
    assert usage.input_tokens_details.cached_tokens == NUM_CACHED_TOKENS
    assert usage.output_tokens == len(ANSWER.encode()) + 1
    assert usage.output_tokens_details.reasoning_tokens in NUM_REASONING_TOKENS

    call_ids = [item.call_id for item in response.output[2:]]
    assert len(set(call_ids)) == 2
    results = [{"type": "function_call_output", "call_id": id, "output": "9"} for id in call_ids]
    respond(api, stream, tools=[TOOL], input=[*user("Hot?"), *response.output, *results])
    assert ANSWER.replace("\n<tool_call>", "<tool_call>") + "<|im_end|>" in api.prompt
    assert all(f"<|im_start|>tool\n{call_id}: 9" in api.prompt for call_id in call_ids)


def test_a_response_repeats_its_sampling_or_gives_the_models(api):
    response = respond(api, stream=False, temperature=0, top_p=0.5)
    assert (response.temperature, response.top_p) == (0, 0.5)
    assert respond(api, stream=False).temperature == 1


def test_the_sdks_stream_helper_gives_a_typed_answer(api):
    class Place(BaseModel):
        city: str

    api.say('{"city": "Köln"}')
    with api.openai.responses.stream(model="tiny", input="Where?", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Köln")
    assert "city" in api.jobs[-1].constraints.grammar


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_cut_short_is_incomplete_and_can_be_continued(api, stream):
    api.say("One, two")
    response = respond(api, stream, max_output_tokens=4)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    respond(api, stream, input=[*user("Count."), *response.output])
    assert api.prompt.endswith("<|im_start|>assistant\nOne,")


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_keep_their_own_shape(api, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "PATCH" /.+/'}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "Weather.", "tools": [TOOL]},
    ]
    calls = call_text("patch", input='PATCH "a"\n') + call_text("sky__heat", city="A")
    api.say(calls.lstrip())
    response = respond(api, stream, tools=tools)
    assert "PATCH" in api.prompt
    assert "Weather." in api.prompt
    patch, heat = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'PATCH "a"\n')
    assert (heat.type, heat.namespace, heat.name) == ("function_call", "sky", "heat")

    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."}
    respond(api, stream, tools=tools, input=[*user("Fix."), patch, heat, result])
    assert calls.replace("\n<tool_call>", "<tool_call>") in api.prompt


ALLOWED = {"mode": "required", "tools": [CHAT_NOW]}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "presence_penalty": 1, "cache_salt": "s"}


@pytest.mark.parametrize(
    ("fields", "chat_fields"),
    [
        (SAMPLING, SAMPLING),
        ({"max_output_tokens": 7}, {"max_tokens": 7}),
        ({"max_output_tokens": 100_000}, {}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
            {"guided_json": SCHEMA},
        ),
        (
            {"tools": [TOOL | {"strict": True}]},
            {"tools": [{"function": FUNCTION | {"strict": True}}]},
        ),
        (
            {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
            {"tools": [CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": [TOOL, NOW], "tool_choice": NOW},
            {"tools": [CHAT_TOOL, CHAT_NOW], "tool_choice": CHAT_NOW},
        ),
        (
            {
                "tools": [TOOL, NOW],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [NOW]},
            },
            {
                "tools": [CHAT_TOOL, CHAT_NOW],
                "tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED},
            },
        ),
        (
            {
                "instructions": "S",
                "input": [
                    {"role": "user", "content": [{"type": "input_text", "text": t} for t in "ab"]},
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
                    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
                    {"type": "message", "role": "developer", "content": "D"},
                ],
            },
            {
                "messages": [
                    {"role": "system", "content": "S"},
                    {"role": "user", "content": "a\nb"},
                    {"role": "assistant", "content": "No.", "reasoning": "R"},
                    {"role": "developer", "content": "D"},
                ]
            },
        ),
        (
            {
                "store": True,
                "include": ["reasoning.encrypted_content"],
                "prompt_cache_key": "k",
                "client_metadata": {"a": "b"},
                "previous_response_id": None,
                "background": False,
                "truncation": "auto",
                "top_logprobs": 0,
                "tools": [],
                "tool_choice": "auto",
            },
            {},
        ),
    ],
)
def test_a_worker_gets_the_job_of_the_same_chat(api, fields, chat_fields):
    expected = api.job_for("/v1/chat/completions", {"messages": user("Hot?")} | chat_fields)
    body = {"input": "Hot?"} | fields
    assert api.job_for("/v1/responses", body) == expected
    count = api.http.post("/v1/responses/input_tokens", json=body).json()
    assert count["input_tokens"] == len(api.jobs[-1].prompt_token_ids)


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
BAD_FORMAT = {"type": "json_schema", "schema": {"type": "nothing"}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores nothing"),
        ({"background": True}, "background", "not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "input.0: An item_reference"),
        ({"input": [{"id": "a"}]}, "input", "item_reference"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input", "'web_search_call'"),
        ({"input": [IMAGE]}, "input", "input.0.content.0: The type 'input_image'"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input", "input.0.call_id: Field"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "a" * 5000}, "input", "4096"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools", "tools.1: The type 'web_search'"),
        ({"tools": [TOOL, {"type": "custom", "name": "heat"}]}, "tools", "the name 'heat'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tools": [TOOL], "tool_choice": NOW}, "tool_choice", "tool_choice"),
        ({"text": {"format": BAD_FORMAT}}, "text.format", "text.format"),
        ({"text": {"verbosity": "low"}}, "text", "text.verbosity"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs is not supported"),
        ({"min_tokens": 9, "max_output_tokens": 8}, "min_tokens", "than max_output_tokens"),
        ({"n": 2}, "n", "one answer"),
        ({"use_beam_search": True}, None, "use_beam_search"),
    ],
)
def test_a_refusal_names_the_apis_own_field(api, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.openai.responses.create(model="tiny", input="a", extra_body=fields)
    assert words in refusal.value.body["message"]
    assert param is None or refusal.value.param == param


def test_a_stream_that_fails_says_so_in_both_of_the_apis_ways(api):
    api.say("Hi", ending="error")
    with pytest.raises(openai.APIError, match="too slow to follow"):
        respond(api, stream=True)

    text = api.http.post("/v1/responses", json={"input": "a", "stream": True}).text
    *_, error, failed = (json.loads(each.split("data: ")[1]) for each in text.split("\n\n")[:-1])
    assert "too slow" in openai.types.responses.ResponseErrorEvent(**error).message
    assert openai.types.responses.ResponseFailedEvent(**failed).response.status == "failed"
