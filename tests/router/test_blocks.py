"""Parts in any order, and calls that are cut short or wrong, make replies that the SDKs accept."""

import pytest

from splitflash.router.text.message_parts import MessagePart
from splitflash.router.text.output_processor import ChoiceOutput
from tests.router import test_anthropic, test_responses
from tests.router.test_anthropic import assistant, create
from tests.router.test_responses import respond, text_of
from tests.support.server import user

MIXED = [
    ("reasoning", "A"),
    ("reasoning", "B"),
    ("tool_name", "heat"),
    ("tool_arguments", '{"city"'),
    ("tool_arguments", ': "Ulm"}'),
    ("content", "C"),
    ("reasoning", "D"),
    ("tool_name", "heat"),
    ("tool_arguments", '{"days": 2, "city": "U'),
]


@pytest.fixture
def say_parts(api, monkeypatch):
    """Give a function that makes each token of the answer one part, whatever the parser does."""
    add = ChoiceOutput.add

    def say(parts):
        def add_scripted_part(output, delta):
            delta.parts = [MessagePart(*each) for each in parts[len(output.token_ids) :][:1]]
            add(output, delta)

        monkeypatch.setattr(ChoiceOutput, "add", add_scripted_part)
        api.say("a" * len(parts))

    return say


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_keeps_the_order_and_marks_the_call_that_was_cut(api, say_parts, stream):
    say_parts(MIXED)
    tools = [test_responses.TOOL]
    response = respond(api, stream, tools=tools, max_output_tokens=len(MIXED))
    assert [(item.type, item.status, text_of(item)) for item in response.output] == [
        ("reasoning", "completed", "AB"),
        ("function_call", "completed", '{"city": "Ulm"}'),
        ("message", "completed", "C"),
        ("reasoning", "completed", "D"),
        ("function_call", "incomplete", '{"days": 2, "city": "U'),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_keeps_the_order_and_the_whole_values_of_a_cut_call(api, say_parts, stream):
    say_parts(MIXED)
    tools = [test_anthropic.TOOL]
    message = create(api, stream, tools=tools, max_tokens=len(MIXED))
    first_thought, call, text, second_thought, cut_call = message.content
    assert (first_thought.thinking, text.text, second_thought.thinking) == ("AB", "C", "D")
    assert (call.input, cut_call.input) == ({"city": "Ulm"}, {"days": 2})
    assert message.stop_reason == "max_tokens"
    create(api, stream, tools=tools, messages=user("a") + assistant(message.content) + user("b"))
    assert '{"days": 2}' in api.prompt


@pytest.mark.parametrize("arguments", ["[1]", "nonsense", '{"a": NaN}', '{"a": "\\ud800"}'])
def test_arguments_that_are_no_object_give_an_empty_input(api, say_parts, arguments):
    say_parts([("tool_name", "heat"), ("tool_arguments", arguments)])
    assert create(api, stream=False).content[0].input == {}
    (call,) = respond(api, stream=True, tools=[{"type": "custom", "name": "heat"}]).output
    assert call.input == ""


@pytest.mark.parametrize(
    ("pieces", "tool_input"),
    [
        (["nonsense"], {}),
        (["[1", "]"], {}),
        ([" ", '{"a": 1}'], {"a": 1}),
        (['{"a": 1, ', '"b": "x', "\n", 'y", "c": 2}'], {"a": 1}),
        (['{"a": 1, ', "b: 2}"], {"a": 1}),
        (['{"a": "' + "x" * 9000, "y", '"}'], {"a": "x" * 9000 + "y"}),
    ],
)
def test_a_messages_stream_has_arguments_as_far_as_they_are_json(
    api, say_parts, pieces, tool_input
):
    say_parts([("tool_name", "heat"), *(("tool_arguments", piece) for piece in pieces)])
    assert create(api, stream=True).content[0].input == tool_input


def test_a_messages_stream_has_arguments_as_they_come(api, say_parts):
    pieces = ['{"', "a", '": ', "tr", "ue", ', "b": "\\u0', '0e9"', "}"]
    say_parts([("tool_name", "heat"), *(("tool_arguments", piece) for piece in pieces)])
    events = api.anthropic.messages.create(**test_anthropic.BODY, stream=True)
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    assert [delta.partial_json for delta in deltas] == pieces


def test_a_number_keeps_all_its_digits(api, say_parts):
    arguments = '{"a": 0.12345678901234567890123}'
    say_parts([("tool_name", "heat"), ("tool_arguments", arguments)])
    assert arguments in api.http.post("/v1/messages", json=test_anthropic.BODY).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_anywhere_is_accepted_back(api, stream):
    call = test_responses.call_text("heat", city="Ulm").lstrip()
    api.say(call)
    for max_tokens in range(call.index("heat"), len(call), 4):
        tools = [test_responses.TOOL]
        output = respond(api, stream, tools=tools, max_output_tokens=max_tokens).output
        respond(api, stream, tools=tools, input=user("a") + output + user("b"))

        tools = [test_anthropic.TOOL]
        content = create(api, stream, tools=tools, max_tokens=max_tokens).content
        create(api, stream, tools=tools, messages=user("a") + assistant(content) + user("b"))
