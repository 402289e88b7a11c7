"""A template's format and demands are found out, and chats are reshaped to meet them."""

import logging

import pytest
from transformers import AutoTokenizer

from splitflash.errors import SetupError
from splitflash.router.text import chat_formats as formats
from splitflash.router.text.chat_template import ChatSettings, ChatTemplate
from tests.support.chats import Chat, chat_model, format_model, tool

TURNS = "{% for message in messages %}{{ message.role }}:{{ message.content }} CALLS{% endfor %}"


def template_with(calls):
    return TURNS.replace("CALLS", calls) + "{# tools #}"


def call_message(*names):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"a": 1'}} for name in names]
    return {"role": "assistant", "tool_calls": calls}


def test_a_format_is_found_despite_other_spacing():
    call = "<tool_call>sample_function <arg_key>sample_key</arg_key><arg_value>sample_value"
    template = template_with(call + "</arg_value> </tool_call>")
    assert chat_model(template).tokenizer.chat_template.format.name == "glm"


def test_an_unknown_format_is_named_unless_the_operator_has_chosen_one(caplog):
    template = template_with(
        "{% for call in message.tool_calls %}RUN{{ call.function }}{% endfor %}"
    )
    with caplog.at_level(logging.WARNING):
        chosen = chat_model(template, tool_format="minimax")
        assert not caplog.text
        chat_model(template)
    assert chosen.tokenizer.chat_template.format == formats.MINIMAX
    assert "unknown format" in caplog.text
    assert "RUN{'name': 'sample_function'" in caplog.text


def test_a_response_template_may_say_how_reasoning_is_marked(tiny):
    hf_tokenizer = AutoTokenizer.from_pretrained(tiny.model)
    hf_tokenizer.response_template = {
        "fields": {"thinking": {"open": "<mull>\n", "close": "</mull>"}}
    }
    template = ChatTemplate(hf_tokenizer, ChatSettings(template="{# <mull> #}"))
    assert template.reasoning == formats.Reasoning("<mull>", "</mull>")
    assert template.can_reason


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (ChatSettings(template="a\n{% for %}"), "chat_template, line 2"),
        (ChatSettings(default_variables={"tokenize": True}), "tokenize is no variable"),
    ],
)
def test_settings_that_can_render_no_chat_are_refused_at_start_up(tiny, settings, problem):
    with pytest.raises(SetupError, match=problem):
        ChatTemplate(AutoTokenizer.from_pretrained(tiny.model), settings)


def test_a_template_of_one_call_a_message_gets_each_call_with_its_own_result():
    model = chat_model(
        template_with("{{ message.tool_calls[0].function if message.tool_calls }}"),
        tool_format="hermes",
    )
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    prompt = Chat(model, messages=[call_message("f", "g"), *results]).prompt
    arguments = {"invalid_json": '{"a": 1'}
    f_call, g_call = ({"name": name, "arguments": arguments} for name in "fg")
    assert prompt == f"assistant: {f_call}tool:F assistant: {g_call}tool:G "


def test_a_later_system_message_stays_in_its_place():
    messages = [
        {"role": role, "content": role[0]} for role in ("system", "system", "user", "system")
    ]
    assert Chat(format_model(formats.HERMES), messages=messages).prompt.count("system: s") == 3

    is_out_of_order = "not loop.first and message.role in ('system', loop.previtem.role)"
    refusal = "{{ raise_exception('no') if " + is_out_of_order + " }}"
    prompt = Chat(chat_model(template_with(refusal)), messages=messages).prompt
    assert prompt == "system:s\n\ns user:u\n\ns "


def test_a_tool_gets_the_fields_that_its_template_cannot_do_without():
    template = "{% for tool in tools or [] %}{{ '// ' + tool.function.description }}{% endfor %}."
    assert Chat(chat_model(template), tools=[tool("now")]).prompt == "// ."
