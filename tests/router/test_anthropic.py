"""/v1/messages gives a worker the job of the same chat, and replies in Anthropic's own types."""

import anthropic
import pytest
from pydantic import BaseModel

from tests.router.test_responses import (
    ANSWER,
    CHAT_TOOL,
    FUNCTION,
    NUM_REASONING_TOKENS,
    SAMPLING,
    SCHEMA,
    call_text,
)
from tests.support.scripted_router import NUM_CACHED_TOKENS
from tests.support.server import user

TOOL = {"name": "heat", "description": "Measures.", "input_schema": SCHEMA}
BODY = {"model": "tiny", "messages": user("Hot?"), "max_tokens": 500}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text_block(text):
    return {"type": "text", "text": text}


def assistant(content):
    return [{"role": "assistant", "content": content}]


def create(api, stream, **fields):
    """Return the message. The SDK joins a stream's events into one."""
    if not stream:
        return api.anthropic.messages.create(**BODY | fields)
    with api.anthropic.messages.stream(**BODY | fields) as events:
        names = [event.type for event in events]
        message = events.get_final_message()
    assert [names[0], *names[-2:]] == ["message_start", "message_delta", "message_stop"]
    bounds = [name for name in names if name in ("content_block_start", "content_block_stop")]
    assert bounds == ["content_block_start", "content_block_stop"] * len(message.content)
    return message


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("stream", [False, True])
def test_thinking_text_and_calls_are_blocks_that_go_back_as_history(api, stream, display):
    api.say(ANSWER)
    message = create(api, stream, tools=[TOOL], thinking={"type": "adaptive", "display": display})
    thinking, text, *calls = message.content
    assert thinking.thinking == ("" if display == "omitted" else "Hm.")
    assert thinking.signature
    assert text.text == "Let me see."
    assert [call.input for call in calls] == [{"city": "Köln"}, {"city": "入口"}]
    assert message.stop_reason == "tool_use"
    usage = message.usage
    assert usage.cache_read_input_tokens == NUM_CACHED_TOKENS
    assert usage.input_tokens == len(api.jobs[-1].prompt_token_ids) - NUM_CACHED_TOKENS
    assert usage.output_tokens == len(ANSWER.encode()) + 1
    assert usage.output_tokens_details.thinking_tokens in NUM_REASONING_TOKENS

    assert calls[0].id != calls[1].id
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "9"} for call in calls]
    history = user("Hot?") + assistant(message.content) + user(results)
    create(api, stream, tools=[TOOL], messages=history)
    assert ANSWER.replace("\n<tool_call>", "<tool_call>") + "<|im_end|>" in api.prompt
    assert all(f"<|im_start|>tool\n{call.id}: 9" in api.prompt for call in calls)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "stop_reason", "stop_sequence"),
    [
        ({}, "One, two", "end_turn", None),
        ({"max_tokens": 3}, "One", "max_tokens", None),
        ({"stop_sequences": [", t"]}, "One", "stop_sequence", ", t"),
        ({"messages": user("a" * 4074)}, "One", "model_context_window_exceeded", None),
    ],
)
def test_the_stop_reason_says_why_it_ended(api, stream, fields, text, stop_reason, stop_sequence):
    api.say("One, two")
    message = create(api, stream, **fields)
    assert [block.text for block in message.content] == [text]
    assert (message.stop_reason, message.stop_sequence) == (stop_reason, stop_sequence)


def test_a_stream_is_not_silent_while_its_thinking_is_omitted(api):
    api.say(ANSWER)
    fields = {"stream": True, "thinking": {"type": "adaptive", "display": "omitted"}}
    events = api.http.post("/v1/messages", json=BODY | fields).text
    assert "event: ping" in events
    assert "thinking_delta" not in events


def test_the_sdks_beta_client_gives_a_typed_answer(api):
    class Place(BaseModel):
        city: str

    api.say('{"city": "Köln"}')
    message = api.anthropic.beta.messages.parse(**BODY, output_format=Place)
    assert message.parsed_output == Place(city="Köln")
    assert "city" in api.jobs[-1].constraints.grammar


def test_a_calls_numbers_are_not_rounded(api):
    api.say(call_text("heat", city=2**70).lstrip())
    assert create(api, stream=False, tools=[TOOL]).content[0].input == {"city": 2**70}


FORMAT = {"type": "json_schema", "schema": SCHEMA}
FAILED = {"type": "tool_result", "tool_use_id": "a", "content": [text_block("No.")]}


@pytest.mark.parametrize(
    ("fields", "chat_fields"),
    [
        (SAMPLING, SAMPLING),
        ({"max_tokens": 100_000}, {"max_tokens": None}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 20}},
            {"reasoning_effort": "high", "thinking_token_budget": 20},
        ),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"output_config": {"format": FORMAT}}, {"guided_json": SCHEMA}),
        ({"output_format": FORMAT}, {"guided_json": SCHEMA}),
        (
            {"tools": [TOOL | CACHED | {"strict": True}]},
            {"tools": [{"function": FUNCTION | {"strict": True}}]},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tools": [CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "heat"}},
            {"tools": [CHAT_TOOL], "tool_choice": CHAT_TOOL},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "none"}},
            {"tools": [CHAT_TOOL], "tool_choice": "none"},
        ),
        (
            {"messages": user("Hot?") + assistant("It is")},
            {"messages": user("Hot?") + assistant("It is"), "continue_final_message": True},
        ),
        ({"messages": user("Hot?") + assistant([])}, {}),
        (
            {
                "system": [
                    text_block("x-anthropic-billing-header: cch=1;"),
                    text_block("S"),
                    text_block("T") | CACHED,
                ],
                "messages": [
                    *user("a"),
                    *user([text_block("b") | CACHED]),
                    *assistant(
                        [
                            {"type": "redacted_thinking", "data": "xyz"},
                            {"type": "tool_use", "id": "a", "name": "heat", "input": {}},
                        ]
                    ),
                    *user([FAILED | {"is_error": True}, text_block("c")]),
                    {"role": "system", "content": "U"},
                ],
                "metadata": {"user_id": "me"},
                "context_management": {
                    "edits": [{"type": "clear_thinking_20251015", "keep": "all"}]
                },
            },
            {
                "messages": [
                    {"role": "system", "content": "S\nT"},
                    *user("a\nb"),
                    {"role": "assistant", "tool_calls": [{"function": {"name": "heat"}}]},
                    {"role": "tool", "tool_call_id": "a", "content": "Error: No."},
                    *user("c"),
                    {"role": "system", "content": "U"},
                ]
            },
        ),
    ],
)
def test_a_worker_gets_the_job_of_the_same_chat(api, fields, chat_fields):
    expected = api.job_for("/v1/chat/completions", BODY | chat_fields)
    assert api.job_for("/v1/messages?beta=true", BODY | fields) == expected
    count = api.anthropic.messages.count_tokens(
        model="tiny", messages=BODY["messages"], extra_body=fields
    )
    assert count.input_tokens == len(api.jobs[-1].prompt_token_ids)


def test_a_tools_examples_are_shown(api):
    create(api, stream=False, tools=[TOOL | {"input_examples": [{"city": "Ulm"}]}])
    assert "Ulm" in api.prompt


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": user([{"type": "image"}])}, "messages.0.content.0: The type 'image'"),
        ({"messages": user([FAILED | {"content": [{"type": "image"}]}])}, "content.0.content.0"),
        ({"messages": assistant([FAILED])}, "cannot have a tool_result block"),
        ({"messages": user("a" * 5000)}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools.0: The type 'web_search_20250305'"),
        ({"tools": [{"name": "a"}]}, "tools.0.input_schema: Field required"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers: This is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
        ({"output_config": {"format": FORMAT | {"schema": {"type": 1}}}}, "output_config.format"),
        ({"tool_choice": "auto"}, "tool_choice: Input should be a JSON object"),
        ({"stop_sequences": ["a"], "stop": ["b"]}, "stop is given under two names"),
        ({"stop_sequences": ["a"] * 33}, "stop_sequences: List should have at most 32"),
    ],
)
def test_a_refusal_names_the_apis_own_field(api, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        api.anthropic.messages.create(**BODY, extra_body=fields)
    error = anthropic.types.ErrorResponse(**refusal.value.body).error
    assert error.type == "invalid_request_error"
    assert words in error.message
    assert refusal.value.request_id


def test_the_sdks_tool_runner_goes_on_without_the_thread_that_it_asks_for(api):
    api.say("Hot.")
    runner = api.anthropic.beta.messages.tool_runner(**BODY, tools=[TOOL])
    assert runner.until_done().content[0].text == "Hot."


def test_a_stream_that_fails_ends_with_an_error_event(api):
    api.say("Hi", ending="error")
    with pytest.raises(anthropic.APIStatusError, match="too slow to follow"):
        create(api, stream=True)
