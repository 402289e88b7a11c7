"""Asks SmolLM2 itself, through one SDK, for a forced tool call and then for a typed answer.

This runs in the clients' environment, and its argument names one of the functions below. Each
imports its own SDK, which takes seconds. None streams, since the docs' snippets do.
"""

import json
import sys
from typing import Literal

from pydantic import BaseModel

HOST = "http://localhost:8000"
OPENAI = {"base_url": f"{HOST}/v1", "api_key": "none"}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the weather in Paris?"
MESSAGES = [{"role": "user", "content": QUESTION}]

City = Literal["Paris", "Rome"]


class Place(BaseModel):
    """Get the weather in a city."""

    city: City


class Forecast(BaseModel):
    city: City
    sunny: bool


def get_weather(city: City) -> str:
    """Get the weather in a city."""
    return f"The sun shines in {city}."


def openai_responses():
    import openai

    responses = openai.OpenAI(**OPENAI).responses
    request = {"model": MODEL, "input": QUESTION, "temperature": 0}
    tools = [openai.pydantic_function_tool(Place)]
    forced = responses.parse(**request, tools=tools, tool_choice="required")
    typed = responses.parse(**request, text_format=Forecast)
    return forced.output[0].parsed_arguments.model_dump(), typed.output_parsed


def openai_agents():
    from agents import Agent, ModelSettings, OpenAIProvider, Runner, function_tool

    model = OpenAIProvider(**OPENAI).get_model(MODEL)
    caller = Agent(
        name="Caller",
        model=model,
        model_settings=ModelSettings(temperature=0, tool_choice="get_weather"),
        tools=[function_tool(get_weather)],
        tool_use_behavior="stop_on_first_tool",
    )
    forecaster = Agent(
        name="Forecaster",
        model=model,
        model_settings=ModelSettings(temperature=0),
        output_type=Forecast,
    )
    call = Runner.run_sync(caller, QUESTION).new_items[0].raw_item
    return json.loads(call.arguments), Runner.run_sync(forecaster, QUESTION).final_output


def pydantic_ai():
    from pydantic_ai import Agent, NativeOutput, ToolOutput
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(**OPENAI))
    agent = Agent(model, model_settings={"temperature": 0}, retries=0)
    forced = agent.run_sync(QUESTION, output_type=ToolOutput(Place))
    typed = agent.run_sync(QUESTION, output_type=NativeOutput(Forecast))
    return forced.output.model_dump(), typed.output


def langchain():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, temperature=0, **OPENAI)
    forced = model.bind_tools([get_weather], tool_choice="any").invoke(QUESTION)
    return forced.tool_calls[0]["args"], model.with_structured_output(Forecast).invoke(QUESTION)


def litellm():
    from litellm import completion

    request = {"model": f"openai/{MODEL}", "messages": MESSAGES, "temperature": 0, **OPENAI}
    function = {"name": "get_weather", "parameters": Place.model_json_schema()}
    tools = [{"type": "function", "function": function}]
    forced = completion(**request, tools=tools, tool_choice="required").choices[0].message
    typed = completion(**request, response_format=Forecast).choices[0].message
    arguments = json.loads(forced.tool_calls[0].function.arguments)
    return arguments, Forecast.model_validate_json(typed.content)


def anthropic():
    from anthropic import Anthropic

    messages = Anthropic(base_url=HOST, api_key="none").messages
    request = {
        "model": MODEL,
        "messages": MESSAGES,
        "max_tokens": 128,
        "extra_body": {"temperature": 0},
    }
    tools = [{"name": "get_weather", "input_schema": Place.model_json_schema()}]
    tool_choice = {"type": "tool", "name": "get_weather"}
    forced = messages.create(**request, tools=tools, tool_choice=tool_choice)
    typed = messages.parse(**request, output_format=Forecast)
    return forced.content[0].input, typed.parsed_output


if __name__ == "__main__":
    arguments, forecast = globals()[sys.argv[1]]()
    print(json.dumps({"arguments": arguments, "forecast": forecast.model_dump()}))
