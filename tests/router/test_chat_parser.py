"""Reasoning and tool calls are parsed alike, wherever a step cuts the text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitflash.router.text.chat_parser import ChatParser

# The arguments of this call hold the end marker, which must not end the call.
ADD_JSON = '{"name": "add", "arguments": {"a": 1, "note": "</tool_call> é"}}'
ADD_CALL = ("add", {"a": 1, "note": "</tool_call> é"})
HERMES_ADD = f"<tool_call>\n{ADD_JSON}\n</tool_call>"
HERMES_INVALID = '<tool_call>{"name": 1}</tool_call>'
LLAMA3_NOW = '{"name": "now", "parameters": {}}'
NOW_CALL = ("now", {})


def message(reasoning="", content="", calls=()):
    return {"reasoning": reasoning, "content": content, "calls": list(calls)}


def parse(texts, tool_format, starts_in_reasoning=False, max_tool_calls=None):
    """Push the texts one by one, and join the deltas into a message."""
    parser = ChatParser(
        starts_in_reasoning=starts_in_reasoning,
        tool_format=tool_format,
        max_tool_calls=max_tool_calls,
    )
    deltas = [parser.push(text) for text in texts[:-1]]
    deltas.append(parser.push(texts[-1], final=True))

    joined = message()
    for delta in deltas:
        joined["reasoning"] += delta.reasoning
        joined["content"] += delta.content
        for call in delta.tool_calls:
            assert call["index"] == len(joined["calls"])
            function = call["function"]
            joined["calls"].append((function["name"], json.loads(function["arguments"])))
    return joined


@pytest.mark.parametrize(
    ("tool_format", "text", "expected"),
    [
        ("hermes", "plain <b> text <tool ", message(content="plain <b> text <tool ")),
        (
            "hermes",
            f"Let me add.\n{HERMES_ADD}\n{HERMES_ADD}\n",
            message(content="Let me add.", calls=[ADD_CALL, ADD_CALL]),
        ),
        (
            "hermes",
            f"<think>\nWhy?\n\nSo.\n</think>\n\n{HERMES_ADD}",
            message(reasoning="Why?\n\nSo.", calls=[ADD_CALL]),
        ),
        ("hermes", f"<tool_call>{ADD_JSON}", message(calls=[ADD_CALL])),
        ("hermes", HERMES_INVALID, message(content=HERMES_INVALID)),
        ("llama3", f" {LLAMA3_NOW}; {LLAMA3_NOW}", message(calls=[NOW_CALL, NOW_CALL])),
        ("llama3", '{"name": "Ada"}', message(content='{"name": "Ada"}')),
        ("llama3", f"Say {LLAMA3_NOW}", message(content=f"Say {LLAMA3_NOW}")),
        (None, HERMES_ADD, message(content=HERMES_ADD)),
        (
            None,
            "\n<think>a</think> b <think>c</think>",
            message(reasoning="a", content="b <think>c</think>"),
        ),
        (None, "<think>never ends </thi", message(reasoning="never ends </thi")),
        (None, " <thin", message(content=" <thin")),
    ],
)
def test_the_text_may_be_cut_anywhere(tool_format, text, expected):
    assert parse(list(text), tool_format) == expected
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], tool_format) == expected


MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@given(
    fragments=st.lists(st.sampled_from([*MARKERS, ADD_JSON, LLAMA3_NOW, "<", " ", "\n", "a"])),
    tool_format=st.sampled_from(["hermes", "llama3", None]),
    starts_in_reasoning=st.booleans(),
)
def test_any_mix_of_markers_parses_alike_whole_and_by_character(
    fragments, tool_format, starts_in_reasoning
):
    text = "".join(fragments)
    whole = parse([text], tool_format, starts_in_reasoning)
    assert parse([*text, ""], tool_format, starts_in_reasoning) == whole


def test_the_prompt_may_have_opened_the_reasoning():
    parsed = parse(["hm</think>\n\nYes"], tool_format=None, starts_in_reasoning=True)
    assert parsed == message(reasoning="hm", content="Yes")


def test_calls_beyond_the_limit_are_dropped():
    assert parse([HERMES_ADD * 2], "hermes", max_tool_calls=1) == message(calls=[ADD_CALL])


@pytest.mark.parametrize(
    ("tool_format", "start", "repeated"),
    [
        ("hermes", "", " "),
        ("hermes", "<think>a", "\n"),
        ("hermes", "a", " "),
        ("hermes", '<tool_call>{"name": "', "a"),
        ("hermes", '<tool_call>{"name": "', "</tool_call>"),
        ("hermes", "<tool_call>", "</tool_call>"),
        ("llama3", "<think></think>", " "),
        ("llama3", "{", "a"),
    ],
)
def test_text_that_is_held_back_is_not_read_again(tool_format, start, repeated):
    parser = ChatParser(starts_in_reasoning=False, tool_format=tool_format, max_tool_calls=None)
    parser.push(start)
    for _ in range(1000):
        parser.push(repeated)
        assert len(parser._buffer) <= len(repeated)  # The buffer is all that a step searches.


def test_an_escaped_quote_does_not_end_a_string_in_a_call():
    arguments = {"a": '\\" </tool_call> \\', "b": '"</tool_call>'}
    text = f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call> ok"
    assert parse(list(text), "hermes") == message(content="ok", calls=[("f", arguments)])
