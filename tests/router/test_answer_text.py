"""In a chat, stop strings and `include_reasoning` apply to the parsed message."""

import pytest

from splitflash.messages import JobOutput
from splitflash.router.text.call_writer import write_call
from splitflash.router.text.chat_formats import HARMONY, HERMES
from splitflash.router.text.output_processor import OutputProcessor
from tests.support.chats import Chat, format_model, tool
from tests.support.scripted_workers import STATS

CALL = write_call(HERMES, "ask", {"text": "Question: why?"})
CALL_PARTS = [("tool_name", "ask"), ("tool_arguments", '{"text": "Question: why?"}')]


def process(text, chat_format=HERMES, **fields):
    """Give a chat the text's tokens in one step, and return its processor and its output."""
    model = format_model(chat_format)
    request = Chat(model, tools=[tool("ask")], **fields).request
    processor = OutputProcessor(request.jobs, request.body, model.tokenizer, request.new_parser)
    processor.process(JobOutput(request.jobs[0].id, model.tokenizer.encode(text), "stop", STATS))
    return processor, processor.choices[0].output


@pytest.mark.parametrize(
    ("text", "stop", "parts"),
    [
        (
            "<think>The Question: a sum</think>\n\nFour. Question: more",
            "Question:",
            [("reasoning", "The Question: a sum"), ("content", "Four. ")],
        ),
        ("<think>a\nb</think>\n\nFour.\nMore", "\n", [("reasoning", "a\nb"), ("content", "Four.")]),
        (f"Que{CALL}Question:", "Question:", [("content", "Que"), *CALL_PARTS]),
        ("<think>a</think>b", "</think>", [("reasoning", "a")]),
        (CALL + CALL, "</tool_call>", CALL_PARTS),
    ],
)
def test_a_stop_string_ends_the_content_unless_it_names_a_marker(text, stop, parts):
    _, output = process(text, stop=[stop])
    assert output.parts == parts
    assert output.stop_reason == stop


def test_a_stop_string_does_not_apply_in_a_header():
    text = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
    _, output = process(text, HARMONY, stop=["assistant", "bc"])
    assert output.parts == [("reasoning", "a"), ("content", "b")]


def test_reasoning_that_is_left_out_is_still_counted():
    processor, output = process("<think>abc</think>de", include_reasoning=False)
    assert output.parts == [("content", "de")]
    assert (processor.num_reasoning_tokens, processor.num_output_tokens) == (5, 7)
