"""Sends the real SmolLM2 each request in tests/data/requests. Each names its result."""

import json
from pathlib import Path

import pytest

from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real_server")]

REQUESTS = Path(__file__).parents[1] / "data" / "requests"


@pytest.fixture(scope="module")
def real_server():
    with Server() as server:
        yield server
        server.assert_clean()


@pytest.fixture
def post(real_server):
    """Returns a function that sends a file's request, with any changes to its body."""

    def send(name, **changes):
        request = json.loads((REQUESTS / f"{name}.json").read_text(encoding="utf-8"))
        return real_server.http.post(request["route"], json=request["body"] | changes)

    return send


def only_choice(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice


def calls(response):
    """Return each call's name and parsed arguments."""
    functions = [
        call["function"] for call in only_choice(response)["message"].get("tool_calls", [])
    ]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_allowed_tools_is_a_tool_choice(post):
    assert only_choice(post("allowed-tools"))["finish_reason"] == "length"


def test_a_big_integer_in_an_enum_is_not_rounded(post):
    assert calls(post("big-integer-enum")) == [("open", {"id": 1234567890123456789})]


def test_cut_arguments_are_accepted_as_history(post):
    assert only_choice(post("cut-arguments-in-history"))["message"]["role"] == "assistant"


def test_a_cut_call_leaves_no_markup_in_the_content(post):
    choice = only_choice(post("cut-call"))
    assert choice["finish_reason"] == "length"
    assert not choice["message"]["content"]


def test_a_grammar_is_followed(post):
    assert only_choice(post("grammar-ignored"))["message"]["content"] == "zzz"


def test_an_integer_may_have_the_bounds_of_int64(post):
    answer = json.loads(only_choice(post("int64-bounds"))["message"]["content"])
    assert isinstance(answer["n"], int)
    assert -(2**63) <= answer["n"] < 2**63


def test_property_names_that_constrain_nothing_are_tolerated(post):
    first_call, *_ = only_choice(post("property-names"))["message"]["tool_calls"]
    assert first_call["function"]["name"] == "f"


def test_a_response_format_leaves_the_model_free_to_call(post):
    expected = calls(post("response-format-blocks-tools", response_format=None))
    assert expected
    assert calls(post("response-format-blocks-tools")) == expected


def test_a_schema_beside_json_object_is_followed(post):
    assert only_choice(post("schema-ignored"))["message"]["content"] == '"pier"'


def test_a_stop_string_does_not_end_the_reasoning(post):
    message = only_choice(post("stop-in-reasoning"))["message"]
    assert (message["reasoning"], message["content"]) == ("The Question: asks a sum.", "Four.")


def test_reasoning_tokens_are_counted(post):
    reply = post("stop-in-reasoning", logprobs=True).json()
    tokens = [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert tokens[-3:] == ["Four", ".", "<|im_end|>"]
    count = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert "The Question: asks a sum." in "".join(tokens[-3 - count : -3])
    assert count <= len(tokens) - 3


def test_a_stream_names_its_charset(post):
    response = post("stream-charset")
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    *events, _done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
    assert "".join(delta["content"] for delta in deltas) == "Grüße, café"


def test_a_strict_tool_is_enforced_under_auto(post):
    ports = {arguments["port"] for _, arguments in calls(post("strict-under-auto"))}
    assert ports
    assert ports <= {"Brest", "Cork"}


def test_each_text_offset_points_at_its_token(post):
    response = post("text-offset")
    choice = only_choice(response)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    ends = [*offsets[1:], len(choice["text"])]
    spans = [choice["text"][start:end] for start, end in zip(offsets, ends, strict=True)]
    # The answer begins with a special token, which its text leaves out.
    num_prompt_tokens = response.json()["usage"]["prompt_tokens"]
    assert tokens[num_prompt_tokens] == "<|im_start|>"
    tokens[num_prompt_tokens] = ""
    assert spans == tokens


def test_a_top_p_of_0_gives_the_greedy_text(post):
    greedy_text = only_choice(post("top-p-zero", top_p=None))["text"]
    assert only_choice(post("top-p-zero"))["text"] == greedy_text
    assert only_choice(post("top-p-zero", temperature=2))["text"] == greedy_text
