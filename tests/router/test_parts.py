import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitflash.router.text.parts import PartsParser

ADD = '{"name": "add", "arguments": {"a": 1, "note": "</tool_call> é"}}'
CALLED = ("add", {"a": 1, "note": "</tool_call> é"})
TAGGED = f"<tool_call>\n{ADD}\n</tool_call>"
LLAMA = '{"name": "now", "parameters": {}}'
CASES = [
    ("hermes", "plain <b> text <tool ", ("", "plain <b> text <tool ", [])),
    ("hermes", f"Let me add.\n{TAGGED}\n{TAGGED}\n", ("", "Let me add.", [CALLED, CALLED])),
    ("hermes", f"<think>\nWhy?\n\nSo.\n</think>\n\n{TAGGED}", ("Why?\n\nSo.", "", [CALLED])),
    ("hermes", f"<tool_call>{ADD}", ("", "", [CALLED])),
    (
        "hermes",
        '<tool_call>{"name": 1}</tool_call>',
        ("", '<tool_call>{"name": 1}</tool_call>', []),
    ),
    ("llama3", f" {LLAMA}; {LLAMA}", ("", "", [("now", {}), ("now", {})])),
    ("llama3", '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
    ("llama3", f"Say {LLAMA}", ("", f"Say {LLAMA}", [])),
    (None, TAGGED, ("", TAGGED, [])),
    (None, "\n<think>a</think> b <think>c</think>", ("a", "b <think>c</think>", [])),
    (None, "<think>never ends </thi", ("never ends </thi", "", [])),
    (None, " <thin", ("", " <thin", [])),
]


def parse(pieces, tools, thinking=False, max_calls=None):
    parser = PartsParser(thinking=thinking, tools=tools, max_calls=max_calls)
    parts = [parser.push(piece) for piece in pieces[:-1]] + [parser.push(pieces[-1], final=True)]
    calls = [call for part in parts for call in part.tool_calls]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls],
    )


@pytest.mark.parametrize(("tools", "text", "expected"), CASES)
def test_e3_a_block_may_end_anywhere(tools, text, expected):
    assert parse(list(text), tools) == expected
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], tools) == expected


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", ADD, LLAMA, "<", " ", "\n", "a"]


@given(
    st.lists(st.sampled_from(FRAGMENTS)), st.sampled_from(["hermes", "llama3", None]), st.booleans()
)
def test_e3_any_jumble_parses_alike_whole_and_by_character(fragments, tools, thinking):
    text = "".join(fragments)
    assert parse([*text, ""], tools, thinking) == parse([text], tools, thinking)


def test_a_prompt_may_have_opened_the_thought():
    assert parse(["hm</think>\n\nYes"], None, thinking=True) == ("hm", "Yes", [])


def test_calls_beyond_the_one_allowed_are_dropped():
    assert parse([TAGGED * 2], "hermes", max_calls=1) == ("", "", [CALLED])
