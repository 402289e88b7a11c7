"""The `openai` client works against the default model, used as its own manual shows."""

import asyncio
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.server import user

pytestmark = pytest.mark.clients

CAPITAL = user("What is the capital of France?")
WEATHER = user("What is the weather in Paris?")


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Rome"]
    unit: Literal["celsius", "fahrenheit"]


class Clock(BaseModel):
    """Get the time."""

    zone: Literal["UTC", "CET"]


class Country(BaseModel):
    name: str = Field(max_length=12)
    coastal: bool
    weather: Weather | None


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]


@pytest.fixture
def greedy(server):
    """Give the fields of a greedy request, and check afterwards that the server holds nothing."""
    yield {"model": server.model, "temperature": 0, "max_tokens": 64}
    server.assert_clean()


def test_whole_streamed_and_async_answers_agree(server, greedy):
    request = greedy | {"messages": CAPITAL}
    whole = server.client.chat.completions.create(**request)
    text = whole.choices[0].message.content
    assert "Paris" in text

    *chunks, usage_chunk = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert usage_chunk.usage.total_tokens == whole.usage.total_tokens

    async def stream_to_the_end(client):
        async with client.chat.completions.stream(**request) as stream:
            return await stream.get_final_completion()

    async def ask_both_ways():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            return await asyncio.gather(
                client.chat.completions.create(**request), stream_to_the_end(client)
            )

    for reply in asyncio.run(ask_both_ways()):
        assert reply.choices[0].message.content == text


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.client.models.retrieve(server.model).id == server.model


def test_a_list_of_prompts_gets_a_choice_each(server, greedy):
    reply = server.client.completions.create(**greedy, prompt=["1, 2, 3,", "a, b, c,"], stop=",")
    assert [choice.text for choice in reply.choices] == [" 4", " d"]


def test_errors_become_the_clients_own_exceptions(server, greedy):
    completions = server.client.chat.completions
    with pytest.raises(openai.NotFoundError):
        completions.create(model="another", messages=CAPITAL)
    with pytest.raises(openai.BadRequestError) as refused:
        completions.create(**greedy, messages=CAPITAL, top_p=2)
    assert refused.value.param == "top_p"


def test_parse_returns_a_nested_pydantic_model(server, greedy):
    reply = server.client.chat.completions.parse(
        **greedy, messages=user("Describe France as JSON."), response_format=Country
    )
    assert isinstance(reply.choices[0].message.parsed, Country)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("tool_choice", "allowed_tools"),
    [("required", Weather | Clock), ({"type": "function", "function": {"name": "Clock"}}, Clock)],
    ids=["required", "named"],
)
def test_a_forced_tool_call_parses_and_its_result_reaches_the_prompt(
    server, greedy, tool_choice, allowed_tools, streamed
):
    completions = server.client.chat.completions
    request = greedy | {
        "messages": WEATHER,
        "tools": TOOLS,
        "tool_choice": tool_choice,
        "parallel_tool_calls": False,
    }
    if streamed:
        with completions.stream(**request) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = completions.parse(**request).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, allowed_tools)

    def num_prompt_tokens_with(result):
        tool_message = {"role": "tool", "tool_call_id": call.id, "content": result}
        messages = [*WEATHER, choice.message, tool_message]
        reply = completions.create(**greedy | {"max_tokens": 4}, messages=messages, tools=TOOLS)
        return reply.usage.prompt_tokens

    assert num_prompt_tokens_with("Sun, then rain.") > num_prompt_tokens_with("Sun.")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_call_that_the_model_chooses_is_parsed(server, greedy, streamed):
    """So small a model calls a tool only by imitation, so the history shows it three calls."""
    arguments = {"city": "Paris", "unit": "celsius"}
    history = []
    for call_id in "abc":
        function = {"name": "Weather", "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        history += [
            *WEATHER,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "Sun."},
            {"role": "assistant", "content": "It is sunny."},
        ]
    request = greedy | {"messages": history + WEATHER, "tools": TOOLS, "tool_choice": "auto"}
    if streamed:
        with server.client.chat.completions.stream(**request) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = server.client.chat.completions.create(**request).choices
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    assert json.loads(choice.message.tool_calls[0].function.arguments) == arguments
