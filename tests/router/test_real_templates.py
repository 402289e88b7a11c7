"""What each family's published chat template writes is parsed back, and allowed by our grammars.

`make test-templates` takes the templates from the source release of llama-cpp-python.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from splitflash.router.text import chat_formats as formats
from tests.support.chats import MARKER_KINDS, Chat, chat_model, message, tool

pytestmark = pytest.mark.slow

TEMPLATES = Path(__file__).parents[2] / ".templates_cache"


class Family(NamedTuple):
    format: formats.ChatFormat
    end_of_turn: str
    # A template has no place for some parts of a message with calls, and leaves them out.
    has_reasoning: bool = False
    has_text: bool = True
    num_calls: int = 2


FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": Family(formats.HERMES, "<|im_end|>"),
    "Qwen-Qwen3-0.6B": Family(formats.HERMES, "<|im_end|>", has_reasoning=True),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": Family(
        formats.HERMES, "<|im_end|>", has_text=False
    ),
    "HuggingFaceTB-SmolLM3-3B": Family(formats.HERMES, "<|im_end|>"),
    "meta-llama-Llama-3.1-8B-Instruct": Family(
        formats.LLAMA3, "<|eot_id|>", has_text=False, num_calls=1
    ),
    "meta-llama-Llama-3.2-3B-Instruct": Family(
        formats.LLAMA3, "<|eot_id|>", has_text=False, num_calls=1
    ),
    "Qwen3-Coder": Family(formats.QWEN3_CODER, "<|im_end|>"),
    "Qwen3.5-4B": Family(formats.QWEN3_CODER, "<|im_end|>", has_reasoning=True),
    "GLM-4.6": Family(formats.GLM_4_5, "<|observation|>", has_reasoning=True),
    "GLM-4.7-Flash": Family(formats.GLM_4_7, "<|observation|>", has_reasoning=True),
    "MiniMax-M2": Family(formats.MINIMAX, "[e~[", has_reasoning=True),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family(
        formats.MISTRAL, "<|im_end|>", has_reasoning=True
    ),
    "unsloth-mistral-Devstral-Small-2507": Family(formats.MISTRAL, "<|im_end|>"),
    "Mistral-Small-3.2-24B-Instruct-2506": Family(
        formats.MISTRAL_SMALL_3_2, "<|im_end|>", has_text=False
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": Family(
        formats.MISTRAL_NEMO, "<|im_end|>", has_text=False
    ),
    "google-gemma-4-31B-it": Family(formats.GEMMA4, "<|tool_response>", has_reasoning=True),
    "muse-glimmer": Family(formats.MUSE, "<|eot|>", has_reasoning=True, has_text=False),
    "muse-spark": Family(formats.MUSE, "<|eot|>", has_reasoning=True),
    "openai-gpt-oss-120b": Family(formats.HARMONY, "<|call|>", has_reasoning=True, has_text=False),
}


def described(json_type, **keywords):
    return {"type": json_type, "description": "Any.", **keywords}


BOOK_PROPERTIES = {
    "berth": described("string", enum=["north", "12"]),
    "cargo": described(
        "object",
        properties={
            "kinds": described("array", items=described("string")),
            "tons": described("number"),
        },
    ),
    "id": described("integer", minimum=0, maximum=2**64 - 1),
    "note": described("string"),
    "urgent": described("boolean"),
}
BOOK_ARGUMENTS = {
    "berth": "12",
    "cargo": {"kinds": ["tea", "rum, dark"], "tons": 1.5},
    "id": 12345678901234567890,
    "note": '  a "quote", a \\ and <b>é</b>\nnext: {line} ',
    "urgent": True,
}
TOOLS = [
    tool(
        "book", {"type": "object", "properties": BOOK_PROPERTIES, "required": ["id"]}, strict=True
    ),
    tool("get-time", strict=True),
]
CALLS = [("book", BOOK_ARGUMENTS), ("get-time", {})]
REASONING = "First the berth.\n\nThen <i>the time</i>."
TEXT = "I will book it."
QUESTION = {"role": "user", "content": "Book a berth."}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def load_model(name, markers_as="tokens"):
    return chat_model((TEMPLATES / f"{name}.jinja").read_text(), markers_as)


def assistant(reasoning="", content="", calls=()):
    """Return a message as our API would have returned it."""
    tool_calls = [
        {"id": f"call_{index:024}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {
        "role": "assistant",
        "content": content,
        "reasoning": reasoning,
        "tool_calls": tool_calls,
    }


def rendered_answer(model, family, reply):
    """Return what the template writes for a message, between the prompt and the last EOS."""
    fields = {"tools": TOOLS, **THINKING}
    prompt = Chat(model, messages=[QUESTION], **fields).prompt
    whole = Chat(model, messages=[QUESTION, reply], add_generation_prompt=False, **fields).prompt
    assert whole.startswith(prompt)
    answer = whole.removeprefix(prompt)
    return answer.rpartition(family.end_of_turn)[0] or answer


@pytest.mark.parametrize("markers_as", MARKER_KINDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_message_parses_back_to_itself_and_the_grammar_allows_it(name, markers_as):
    family = FAMILIES[name]
    model = load_model(name, markers_as)
    assert model.tokenizer.chat_template.format == family.format
    reasoning = REASONING if family.has_reasoning else ""
    calls = CALLS[: family.num_calls]
    fields = {"messages": [QUESTION], "tools": TOOLS, **THINKING}

    expected = message(reasoning, TEXT if family.has_text else "", calls)
    answer = rendered_answer(model, family, assistant(**expected))
    free = Chat(model, **fields)
    assert free.parse_however_cut(answer) == expected
    assert free.allows(answer)
    assert not free.allows(answer.replace("12345678901234567890", "92345678901234567890"))
    assert not free.allows(answer.replace("berth", "birth"))

    answer = rendered_answer(model, family, assistant(reasoning, "", calls))
    for demand in ({"tool_choice": "required"}, {"response_format": {"type": "json_object"}}):
        chat = Chat(model, **fields, **demand)
        assert chat.parse([answer]) == message(reasoning, "", calls)
        assert chat.allows(answer)


@pytest.mark.parametrize("markers_as", MARKER_KINDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_with_tools_may_think_and_then_answer_in_a_schema(name, markers_as):
    family = FAMILIES[name]
    if family.format == formats.HARMONY:
        family = family._replace(end_of_turn="<|return|>")
    elif family.format == formats.GEMMA4:  # This template shows reasoning only before calls.
        family = family._replace(end_of_turn="<turn|>", has_reasoning=False)
    model = load_model(name, markers_as)
    expected = message(REASONING if family.has_reasoning else "", '{"name": "Cork"}')
    answer = rendered_answer(model, family, assistant(**expected))
    chat = Chat(model, messages=[QUESTION], tools=TOOLS, guided_json={"type": "object"}, **THINKING)
    assert chat.parse_however_cut(answer) == expected
    assert chat.allows(answer)
    assert not chat.allows(answer.replace('"Cork"', "Cork"))


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_we_return_is_accepted_back_as_history(name):
    calls = [("book", '{"note": "cut sho'), ("get-time", "{}")]
    results = [
        {"role": "tool", "tool_call_id": f"call_{index:024}", "content": f"result {index}"}
        for index in (1, 0)
    ]
    messages = [
        {"role": "system", "content": "first rule"},
        {"role": "developer", "content": "second rule"},
        QUESTION,
        assistant(REASONING, TEXT, calls),
        *results,
        assistant(reasoning="cut while thinking"),
        {"role": "system", "content": "late rule"},
        {"role": "user", "content": "Go on."},
        {"role": "user", "content": "Please."},
    ]
    prompt = Chat(load_model(name), messages=messages, tools=TOOLS).prompt
    history = prompt[prompt.index(QUESTION["content"]) :]
    for text in ["cut sho", "get-time", "result 0", "result 1", "Go on.", "Please."]:
        assert text in history
    for text in ["first rule", "second rule", "late rule"]:
        assert text in prompt


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("Qwen-Qwen3-0.6B", "qwen3"), ("Qwen3.5-4B", "qwen3_5"), ("google-gemma-4-31B-it", "gemma4")],
)
def test_transformers_reads_the_same_message(name, model_type):
    (response_template,) = (
        template for types, template in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types
    )
    model = load_model(name)
    calls = [("book", BOOK_ARGUMENTS | {"note": "a\nb"}), ("book", {"id": 2})]
    answer = rendered_answer(model, FAMILIES[name], assistant(REASONING, TEXT, calls))
    chat = Chat(model, messages=[QUESTION], tools=TOOLS, **THINKING)

    theirs = parse_response(answer, response_template, prefix=chat.prompt, tools=TOOLS)
    their_calls = [tuple(call["function"].values()) for call in theirs["tool_calls"]]
    assert chat.parse([answer]) == message(
        theirs["reasoning_content"], theirs["content"], their_calls
    )


def test_a_template_of_an_unknown_format_is_named_at_start_up(caplog):
    with caplog.at_level(logging.WARNING):
        load_model("deepseek-ai-DeepSeek-V3.1")
    assert "unknown format" in caplog.text
    assert "<｜tool▁call▁begin｜>sample_function" in caplog.text
