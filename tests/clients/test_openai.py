"""The `openai` client, as its own manual uses it."""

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
    yield {"model": server.model, "temperature": 0, "max_tokens": 64}
    server.assert_clean()


def test_whole_streamed_and_async_answers_agree(server, greedy):
    asked = greedy | {"messages": CAPITAL}
    whole = server.client.chat.completions.create(**asked)
    text = whole.choices[0].message.content
    assert "Paris" in text
    *chunks, last = server.client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert last.usage.total_tokens == whole.usage.total_tokens

    async def together():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

            async def streamed():
                async with client.chat.completions.stream(**asked) as stream:
                    return await stream.get_final_completion()

            return await asyncio.gather(client.chat.completions.create(**asked), streamed())

    assert [reply.choices[0].message.content for reply in asyncio.run(together())] == [text] * 2


def test_models_completions_and_errors(server, greedy):
    client = server.client
    assert [model.id for model in client.models.list()] == [server.model]
    assert client.models.retrieve(server.model).id == server.model
    reply = client.completions.create(**greedy, prompt=["1, 2, 3,", "a, b, c,"], stop=",")
    assert [choice.text for choice in reply.choices] == [" 4", " d"]
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="another", messages=CAPITAL)
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**greedy, messages=CAPITAL, top_p=2)
    assert refused.value.param == "top_p"


def test_parse(server, greedy):
    reply = server.client.chat.completions.parse(
        **greedy, messages=user("Describe France as JSON."), response_format=Country
    )
    assert isinstance(reply.choices[0].message.parsed, Country)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", [None, "Clock"])
def test_a_forced_call_and_its_result(server, greedy, name, streamed):
    completions = server.client.chat.completions
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    asked = greedy | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    if streamed:
        with completions.stream(**asked, messages=WEATHER) as stream:
            (called,) = stream.get_final_completion().choices
    else:
        (called,) = completions.parse(**asked, messages=WEATHER).choices
    (call,) = called.message.tool_calls
    assert called.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Clock if name else Weather | Clock)

    def after(result):
        sent_back = {"role": "tool", "tool_call_id": call.id, "content": result}
        messages = [*WEATHER, called.message, sent_back]
        return completions.create(**greedy | {"max_tokens": 4}, messages=messages, tools=TOOLS)

    assert after("Sun, then rain.").usage.prompt_tokens > after("Sun.").usage.prompt_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_that_the_model_chooses(server, greedy, streamed):
    """So small a model only calls by imitation, so the history shows it how."""
    arguments, history = {"city": "Paris", "unit": "celsius"}, []
    for id in "abc":
        function = {"name": "Weather", "arguments": json.dumps(arguments)}
        call = {"id": id, "type": "function", "function": function}
        history += [
            *WEATHER,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": "Sun."},
            {"role": "assistant", "content": "It is sunny."},
        ]
    asked = greedy | {"messages": history + WEATHER, "tools": TOOLS, "tool_choice": "auto"}
    if streamed:
        with server.client.chat.completions.stream(**asked) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = server.client.chat.completions.create(**asked).choices
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert json.loads(choice.message.tool_calls[0].function.arguments) == arguments
