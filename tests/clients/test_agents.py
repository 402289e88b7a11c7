"""Agent SDKs work with their default settings, used as docs/clients.md shows."""

import json
from pathlib import Path

import pytest

from tests.clients.snippets import SNIPPETS
from tests.support.server import user

pytestmark = pytest.mark.clients

FORECAST = {"city": "Paris", "sunny": True}


def tool_call(name, arguments):
    """Return a call in the Hermes format, which the server asks of SmolLM2."""
    call_json = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call_json}\n</tool_call>"


# Some SDKs want the typed answer as text, and others as the arguments of one more tool.
FINAL_ANSWERS = {
    "openai": json.dumps(FORECAST),
    "OpenAI Agents SDK": json.dumps(FORECAST),
    "pydantic-ai": tool_call("final_result", FORECAST),
    "LangChain": tool_call("Forecast", FORECAST),
    "LiteLLM": json.dumps(FORECAST),
    "anthropic": json.dumps(FORECAST),
}


def test_every_snippet_in_the_docs_is_run():
    assert SNIPPETS.keys() == {"Shared definitions", *FINAL_ANSWERS, "A web page"}


@pytest.mark.parametrize("sdk", FINAL_ANSWERS)
def test_a_streamed_loop_of_call_result_and_typed_answer_finishes(server, script, run_tool, sdk):
    calls = [tool_call("get_weather", {"city": city}) for city in ("Paris", "Köln")]
    script.set_answers("\n".join(calls), FINAL_ANSWERS[sdk])

    output = run_tool("python", "-c", SNIPPETS["Shared definitions"] + SNIPPETS[sdk])

    assert output.splitlines()[-1] == "Forecast(city='Paris', sunny=True)"
    first_prompt, second_prompt = script.prompts
    assert "get_weather" in first_prompt
    assert "\n".join(calls) in second_prompt
    assert "The sun shines in Paris." in second_prompt
    assert "The sun shines in Köln." in second_prompt
    server.assert_clean()


@pytest.mark.parametrize("answer", ["Sunny.", '{"city": "Paris"'], ids=["wrong", "unfinished"])
def test_a_script_cannot_say_what_the_requests_grammar_forbids(server, script, answer):
    """Without this, the loops would pass even if an output type kept the model from its tools."""
    script.set_answers(answer)
    response = server.post(user("Weather?"), response_format={"type": "json_object"})
    assert response.status_code == 400
    assert "forbids the script" in response.text


@pytest.mark.parametrize(
    "sdk", ["openai_responses", "openai_agents", "pydantic_ai", "langchain", "litellm", "anthropic"]
)
def test_with_no_script_the_model_gives_a_forced_call_and_a_typed_answer(server, run_tool, sdk):
    output = run_tool("python", Path(__file__).with_name("unscripted.py"), sdk)
    result = json.loads(output.splitlines()[-1])
    assert result["arguments"]["city"] == "Paris"
    assert result["forecast"]["city"] == "Paris"
    server.assert_clean()


OVERFLOW_THE_CONTEXT = """
import litellm

for provider in ("hosted_vllm", "openai"):
    # The first prompt leaves no room for its answer. The last is refused before it is tokenized.
    for num_words in (8000, 9000, 1_000_000):
        try:
            litellm.completion(
                model=f"{provider}/{MODEL}",
                api_base="http://localhost:8000/v1",
                api_key="none",
                messages=[{"role": "user", "content": " word" * num_words}],
                max_tokens=500,
            )
        except litellm.BadRequestError as error:
            print("Raised", type(error).__name__)
"""


def test_litellm_recognizes_every_kind_of_context_overflow(server, run_tool):
    output = run_tool("python", "-c", SNIPPETS["Shared definitions"] + OVERFLOW_THE_CONTEXT)
    raised = [line for line in output.splitlines() if line.startswith("Raised")]
    assert raised == ["Raised ContextWindowExceededError"] * 6
