"""Reasoning and tool calls are parsed alike in every format, wherever a step cuts the text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitflash.router.text import chat_formats as formats
from splitflash.router.text.call_writer import write_call
from splitflash.router.text.chat_formats import GEMMA4, HARMONY, HERMES, LLAMA3, MUSE, QWEN3_CODER
from tests.support.chats import Chat, each_format, format_model, message, reasoning_of, tool

ADD_PROPERTIES = {
    "a": {"type": "integer"},
    "note": {"type": "string"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
    "list": {"type": "array"},
    "id": {"type": ["string", "integer"]},
}
TOOLS = [
    tool("add", {"properties": ADD_PROPERTIES, "$defs": {"text": {"type": "string"}}}),
    tool("now"),
    tool("analysis"),
]
# The arguments of this call hold the end marker, which must not end the call.
ADD_JSON = '{"name": "add", "arguments": {"a": 1, "note": "\\\\\\" </tool_call> é"}}'
ADD_CALL = ("add", {"a": 1, "note": '\\" </tool_call> é'})
HERMES_ADD = f"<tool_call>\n{ADD_JSON}\n</tool_call>"
HERMES_INVALID = '<tool_call>{"name": 1}</tool_call>'
LLAMA3_NOW = '{"name": "now", "parameters": {}}'
NOW_CALL = ("now", {})
NEXT = "<|end|><|start|>assistant"
QWEN_NOW = write_call(QWEN3_CODER, "now", {})
UNMARKED_NOW = QWEN_NOW.removeprefix("<tool_call>")


def chat_in(chat_format, **fields):
    return Chat(format_model(chat_format), **{"tools": TOOLS} | fields)


def qwen_call(key, value):
    return write_call(QWEN3_CODER, "add", {key: value})


@pytest.mark.parametrize(
    ("chat_format", "text", "expected"),
    [
        (HERMES, "plain <b> text <tool ", message(content="plain <b> text <tool ")),
        (HERMES, f"So.\n{HERMES_ADD}\n{HERMES_ADD}\n", message("", "So.", [ADD_CALL] * 2)),
        (HERMES, f"<think>\nA\n\nB\n</think>\n\n{HERMES_ADD}", message("A\n\nB", "", [ADD_CALL])),
        (HERMES, f"<tool_call>{ADD_JSON}", message(calls=[ADD_CALL])),
        (HERMES, f"<tool_call>{ADD_JSON}}}</tool_call> ok", message("", "ok", [ADD_CALL])),
        (HERMES, '<tool_call>{"arguments":{},"name":"now"}</tool_call>', message(calls=[NOW_CALL])),
        (HERMES, HERMES_INVALID, message(content=HERMES_INVALID)),
        (HERMES, f"Use <tool_call>. {HERMES_ADD}", message("", "Use <tool_call>.", [ADD_CALL])),
        (HERMES, "\n<think>a</think> b <think>c</think>", message("a", "b <think>c</think>")),
        (HERMES, "<think>never ends </thi", message(reasoning="never ends </thi")),
        (HERMES, " <thin", message(content=" <thin")),
        (LLAMA3, f" {LLAMA3_NOW}; {LLAMA3_NOW}", message(calls=[NOW_CALL, NOW_CALL])),
        (LLAMA3, '{"type": "function", ' + LLAMA3_NOW[1:], message(calls=[NOW_CALL])),
        (LLAMA3, '{"name": "Ada"}', message(content='{"name": "Ada"}')),
        (LLAMA3, f"Say {LLAMA3_NOW}", message(content=f"Say {LLAMA3_NOW}")),
        (
            formats.MISTRAL_NEMO,
            '[TOOL_CALLS] [{"name": "now", "arguments": {}},{"name": "now", "arguments": {}}]',
            message(calls=[NOW_CALL] * 2),
        ),
        (
            formats.GLM_4_5,
            "<tool_call>add<arg_key>a</arg_key> <arg_value>1</arg_value></tool_call>",
            message(calls=[("add", {"a": 1})]),
        ),
        (
            QWEN3_CODER,
            "<tool_call><function=add><parameter=note>1</parameter>\n",
            message(calls=[("add", {"note": "1"})]),
        ),
        (
            GEMMA4,
            '<|tool_call>call:add{ a: None, list:[{k:<|"|>}<|"|>}], note:"b" }<tool_call|>',
            message(calls=[("add", {"a": None, "list": [{"k": "}"}], "note": "b"})]),
        ),
        (
            HARMONY,
            f"<|channel|>analysis<|message|>a{NEXT}<|channel|>analysis<|message|>b{NEXT}"
            f"<|channel|>commentary<|message|>c{NEXT}"
            "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>"
            "<|start|>assistant to=functions.now<|channel|>analysis code<|message|>{}",
            message("a\n\nb", "c", [NOW_CALL] * 2),
        ),
        (HARMONY, "today, no header", message(content="today, no header")),
        (MUSE, " to=now<|message|>no call", message(content="no call")),
    ],
)
def test_the_text_may_be_cut_anywhere(chat_format, text, expected):
    assert chat_in(chat_format).parse_however_cut(text) == expected


@pytest.mark.parametrize(
    ("chat_format", "text", "expected"),
    [
        (QWEN3_CODER, f"<think>So:\n\n{QWEN_NOW}\n{QWEN_NOW}", message("So:", "", [NOW_CALL] * 2)),
        (QWEN3_CODER, f"<think>Say {QWEN_NOW}?</think>No", message(f"Say {QWEN_NOW}?", "No")),
        (QWEN3_CODER, "<think>A <tool_call> tag", message("A <tool_call> tag")),
        (QWEN3_CODER, f"So.\n{UNMARKED_NOW}{UNMARKED_NOW}", message("", "So.", [NOW_CALL] * 2)),
        (QWEN3_CODER, "A\n<function=other>\n", message(content="A\n<function=other>\n")),
        (QWEN3_CODER, "As in <function=now>\n", message(content="As in <function=now>\n")),
        (
            QWEN3_CODER,
            write_call(QWEN3_CODER, "add", {"note": "b", "a": 1}).replace("</parameter>\n", ""),
            message(calls=[("add", {"note": "b", "a": 1})]),
        ),
        (GEMMA4, "<|channel>thought\na<channel|>call:now{}", message("a", "", [NOW_CALL])),
        (
            GEMMA4,
            '<|tool_call>call:add{"note":"a, b: <c>"}<tool_call|><|channel>thought\nd<channel|>e',
            message("d", "e", [("add", {"note": "a, b: <c>"})]),
        ),
        (HERMES, '<tool_call>{"name": "now"}</tool_call>', message(calls=[NOW_CALL])),
        (HERMES, '<tool_call>{"name": "now", "arguments": "{}"}', message(calls=[NOW_CALL])),
        (HERMES, f"<tool_call>{{}}{HERMES_ADD}", message("", "<tool_call>{}", [ADD_CALL])),
        (LLAMA3, '{"name": "now"}', message(content='{"name": "now"}')),
        (formats.GLM_4_7, "A <tool_call> is it.\n", message(content="A <tool_call> is it.\n")),
        (HARMONY, write_call(HARMONY, "analysis", {}), message(calls=[("analysis", {})])),
        (HARMONY, "<|channel|>comment<|message|>{}", message(content="{}")),
    ],
)
def test_a_models_usual_slips_are_read_as_they_were_meant(chat_format, text, expected):
    assert chat_in(chat_format).parse_however_cut(text) == expected


def test_a_call_in_reasoning_that_is_cut_short_may_have_been_a_draft():
    parsed = chat_in(QWEN3_CODER).parse([f"<think>{QWEN_NOW}"], was_cut=True)
    assert parsed == message(reasoning=QWEN_NOW)


def test_calls_in_reasoning_do_not_nest():
    assert chat_in(QWEN3_CODER).parse([f"<think>{QWEN_NOW}"] * 1000)["calls"] == [NOW_CALL]


def test_what_a_grammar_takes_for_text_is_not_repaired():
    chat = chat_in(QWEN3_CODER, thinking_token_budget=9)
    note = "a\n<parameter=a>\n1\n</function>\n</tool_call>"
    assert chat.parse([UNMARKED_NOW]) == message(content=UNMARKED_NOW)
    for arguments in ({"note": note}, {"list": ["</parameter></function>"]}):
        call = write_call(QWEN3_CODER, "add", arguments)
        assert chat.parse_however_cut(call) == message(calls=[("add", arguments)])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("note", "007", "007"),
        ("note", "null", "null"),
        ("note", '\n  "a" \\ \n', '\n  "a" \\ \n'),
        ("note", "<parameter=a>1</parameter> is a tag", "<parameter=a>1</parameter> is a tag"),
        ("note", "", ""),
        ("maybe", "None", None),
        ("maybe", "None of it", "None of it"),
        ("maybe", "12", "12"),
        ("a", "12345678901234567890123", 12345678901234567890123),
        ("id", "1.10", "1.10"),
        ("a", "twelve", "twelve"),
        ("list", '[1, "a"]', [1, "a"]),
        ("unlisted", "True", True),
        ("unlisted", "1 apple", "1 apple"),
    ],
)
def test_the_schema_says_what_a_value_in_tags_means(key, text, value):
    parsed = chat_in(QWEN3_CODER).parse_however_cut(qwen_call(key, text))
    assert parsed == message(calls=[("add", {key: value})])


@each_format
def test_a_number_keeps_every_digit(chat_format):
    digits = "0.12345678901234567890123e400"
    text = write_call(chat_format, "add", {"a": 77}).replace("77", digits)
    parts = chat_in(chat_format).request.new_parser().push(text)
    assert "".join(part.text for part in parts) == f'add{{"a": {digits}}}'


@each_format
def test_arguments_stream_as_they_come(chat_format):
    for arguments in ({"note": "long text"}, {"maybe": "long text"}, {"list": ["long text"]}):
        begun, _, _ = write_call(chat_format, "add", arguments).partition(" text")
        name, *rest = chat_in(chat_format).request.new_parser().push(begun)
        assert name == ("tool_name", "add")
        assert "".join(part.text for part in rest) == json.dumps(arguments).partition(" text")[0]


@each_format
def test_a_forced_call_that_is_cut_leaves_no_markup_behind(chat_format):
    chat = chat_in(chat_format, tool_choice="required")
    arguments = {"a": 12, "list": [1], "note": "b"}
    text = write_call(chat_format, "add", arguments)
    for cut in range(len(text)):
        parsed = chat.parse(text[:cut], was_cut=True)
        assert parsed["content"] == "", text[:cut]
        for name, begun in parsed["calls"]:
            assert name == "add"
            assert begun == arguments or json.dumps(arguments).startswith(begun), text[:cut]


@each_format
@settings(max_examples=60)
@given(data=st.data())
def test_any_mix_of_markup_parses_alike_whole_and_by_character(chat_format, data):
    reasoning = reasoning_of(chat_format)
    call = write_call(chat_format, "add", {"a": 1, "note": "b"})
    cuts = st.integers(0, len(call))
    fragments = st.one_of(
        st.sampled_from([call, reasoning.start, reasoning.end, chat_format.calls.separator]),
        st.just(call.removeprefix(chat_format.calls.block_start)),
        st.sampled_from([*sorted(formats.all_markers(chat_format)), *'<[{}" \na\\']),
        cuts.map(lambda cut: call[:cut]),
        cuts.map(lambda cut: call[cut:]),
    )
    text = "".join(data.draw(st.lists(fragments, max_size=8)))
    was_cut = data.draw(st.booleans())
    chat = chat_in(chat_format)
    assert chat.parse(text, was_cut=was_cut) == chat.parse([text], was_cut=was_cut)


@each_format
def test_text_that_is_held_back_is_not_read_again(chat_format):
    chat = chat_in(chat_format)
    text = reasoning_of(chat_format).start + "a" + reasoning_of(chat_format).end
    text += write_call(chat_format, "add", {"a": 1, "note": "b"})
    for cut in range(0, len(text), 3):
        for repeated in (" " * 100, "a" * 100):
            parser = chat.request.new_parser()
            for piece in [text[:cut], *[repeated] * 12]:
                parser.push(piece)
            assert len(parser._scanner.unread) < 600  # This is all that a step searches.


@each_format
def test_the_prompt_may_have_opened_the_reasoning(chat_format):
    reasoning = reasoning_of(chat_format)
    chat = chat_in(chat_format, chat_template_kwargs={"opening": reasoning.start})
    header = chat_format.channels.answer_headers[0] if chat_format.channels else "\n\n"
    assert chat.parse_however_cut(f"hm{reasoning.end}{header}Yes") == message("hm", "Yes")
    if not chat_format.channels:
        assert chat.parse([f"{reasoning.start}hm"]) == message("hm")


def test_a_continued_message_may_have_opened_the_reasoning():
    messages = [{"role": "assistant", "content": "<think>Let me"}]
    chat = chat_in(HERMES, messages=messages, continue_final_message=True)
    assert chat.parse(["see.</think>Yes"]) == message("see.", "Yes")


def test_the_client_decides_which_calls_count():
    assert chat_in(HERMES, tool_choice="none").parse([HERMES_ADD]) == message(content=HERMES_ADD)
    only_one = chat_in(HERMES, parallel_tool_calls=False)
    assert only_one.parse([HERMES_ADD * 2]) == message(calls=[ADD_CALL])


def test_a_call_in_a_string_of_a_structured_answer_is_text():
    answer = json.dumps({"a": qwen_call("a", "1").replace("\n", "")})
    chat = chat_in(QWEN3_CODER, response_format={"type": "json_object"})
    assert chat.parse_however_cut(answer) == message(content=answer)
