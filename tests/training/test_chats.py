"""`train-draft` trains on chats and batch files, and refuses a bad chat by its line."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from splitflash.cli.train import train_draft
from splitflash.errors import SetupError
from splitflash.training.corpus import Corpus

QUESTION = {"role": "user", "content": "Is it raining?"}
CALL = {"id": "1", "type": "function", "function": {"name": "rain", "arguments": '{"day": 3}'}}
TOOL_USE = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "No."},
]
TOOLS = [{"type": "function", "function": {"name": "rain"}}]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}"
    "{% if m.content == 'Hush' %}{{ raise_exception('no hushing') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def model(tiny, tmp_path):
    """Return a copy of the tiny model, whose chat template renders tools."""
    folder = shutil.copytree(tiny.model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def train_on(config, model, tmp_path):
    """Give a function that runs the command on a JSONL file. A blank line follows each record."""

    def run(records):
        path = tmp_path / "chats.jsonl"
        path.write_text("\n\n".join(map(json.dumps, records)))
        train_draft(out=config.out, model=str(model), prompts=path, minutes=config.minutes)

    return run


def batch_line(body):
    return {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}


CALL_AS_OBJECT = CALL | {"function": {"name": "rain", "arguments": {"day": 3}}}
TOOL_USE_FOR_TEMPLATE = [QUESTION, TOOL_USE[1] | {"tool_calls": [CALL_AS_OBJECT]}, TOOL_USE[2]]


@pytest.mark.parametrize(
    ("record", "messages", "tools"),
    [
        ({"messages": TOOL_USE, "tools": TOOLS}, TOOL_USE_FOR_TEMPLATE, TOOLS),
        (batch_line({"model": "other", "messages": [QUESTION], "tools": TOOLS}), [QUESTION], TOOLS),
        ({"messages": [QUESTION, {"role": "assistant", "content": "Yes."}]}, [QUESTION], None),
    ],
    ids=["tool-use", "batch-file", "recorded-answer"],
)
def test_the_corpus_has_a_chat_as_transformers_renders_it(
    config, model, train_on, record, messages, tools
):
    train_on([record])

    corpus = Corpus(config.out / "training")
    sample = corpus.samples[corpus.sample_ids.index(0)]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )
    assert sample.token_ids[: sample.num_prompt_tokens].tolist() == expected


def test_the_corpus_follows_a_template_that_is_given(config, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": [QUESTION]}))
    flags = {
        "out": config.out,
        "model": str(model),
        "prompts": tmp_path / "prompts.jsonl",
        "minutes": config.minutes,
    }
    train_draft(
        **flags, chat_template="own.jinja", default_chat_template_kwargs='{"greeting": "Hi."}'
    )

    corpus = Corpus(config.out / "training")
    sample = corpus.samples[corpus.sample_ids.index(0)]
    prompt = sample.token_ids[: sample.num_prompt_tokens]
    assert AutoTokenizer.from_pretrained(model).decode(prompt) == "Hi. Is it raining?"
    with pytest.raises(SetupError, match="another chat template"):
        train_draft(**flags)


NAMELESS_CALL = CALL | {"function": {"arguments": "{}"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages.0.content"),
        ({"messages": [QUESTION], "tools": [{"name": "rain"}]}, "tools.0.function"),
        ({"messages": [{"role": "assistant", "tool_calls": [NAMELESS_CALL]}, QUESTION]}, "name"),
        ({"messages": [{"role": "user", "content": "Hush"}]}, "no hushing"),
    ],
)
@pytest.mark.parametrize("wrap", [dict, batch_line])
def test_a_bad_chat_is_refused_by_its_line_before_the_run_starts(
    config, train_on, chat, cause, wrap
):
    with pytest.raises(SetupError, match=f"chats.jsonl, line 5: .*{cause}"):
        train_on([{"prompt": "Why?"}, {"messages": [QUESTION]}, wrap(chat)])
    assert not config.out.exists()


def test_a_model_without_a_chat_template_refuses_chats(model, train_on):
    (model / "chat_template.jinja").unlink()
    with pytest.raises(SetupError, match=r"line 3: .*has no chat template\. Give it plain prompts"):
        train_on([{"prompt": "Why?"}, {"messages": [QUESTION]}])
