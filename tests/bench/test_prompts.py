"""Prompt files are read in every form that people save them in."""

import json

import pytest

from splitflash.bench.prompts import read_prompts, read_prompts_or_chats
from splitflash.errors import SetupError

PROMPTS = ["Où est le café, s'il vous plaît?", 'Say "你好"; twice']
CSV_QUOTED = ['"' + prompt.replace('"', '""') + '"' for prompt in PROMPTS]
FILES = {
    "plain.txt": f"\n{PROMPTS[0]}\n\n{PROMPTS[1]}\n",
    "turns.jsonl": "\n\n".join(json.dumps({"turns": [p, "again"]}) for p in PROMPTS),
    "questions.txt": "\n".join(json.dumps({"id": 1, "question": p}) for p in PROMPTS),
    "instructions.jsonl": "\n".join(json.dumps({"instruction": p, "input": ""}) for p in PROMPTS),
    "array.json": json.dumps([{"prompt": p} for p in PROMPTS], indent=2, ensure_ascii=False),
    "strings.json": json.dumps(PROMPTS),
    "commas.csv": f"id,prompt\n1,{CSV_QUOTED[0]}\n,\n2,{CSV_QUOTED[1]}\n",
    "semicolons.csv": f"My prompts\n\nID;Prompt\n1;{CSV_QUOTED[0]}\n2;{CSV_QUOTED[1]}",
    "column.csv": f"prompt\n{CSV_QUOTED[0]}\n{CSV_QUOTED[1]}\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_prompts(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", "\r\n").encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": oops}', "line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"title": "b"}', "line 2: none of the keys"),
        ("a.json", b'["a", 7]', "item 2: the prompt must be text"),
        ("a.csv", b"title\nb\n", "no header names"),
        ("a.csv", b"prompt\nhello, world\n", "line 2: more fields"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: not Unicode"),
        ("a.jsonl", b'{"messages": "hello"}', "line 1: messages must be a list"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', "line 1: messages must be a list"),
        ("a.jsonl", b'{"messages": [{"role": "assistant"}]}', "line 1: .*nothing for the model"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "surrogate"),
        ("a.jsonl", b'{"url": "/v1/embeddings", "body": {"input": "a"}}', "none of the keys"),
        ("a.txt", b"\n\n", "no prompts"),
    ],
)
def test_a_bad_file_gets_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)


def write_jsonl(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def test_chats_and_batch_files_keep_all_that_makes_the_prompt(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": PROMPTS[0]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": PROMPTS[1]},
    ]
    chat = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    recorded_answer = {"role": "assistant", "content": "Here."}
    records = [
        chat | {"model": "other", "max_tokens": 9},
        chat | {"messages": [*messages, recorded_answer]},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}},
        {"prompt": "Hi", "messages": messages},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    assert read_prompts_or_chats(path) == [chat, chat, chat, "Hi", "Hi"]


def test_a_caller_that_needs_text_refuses_chats(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": "a"}]}])
    with pytest.raises(SetupError, match="has chats"):
        read_prompts(path)
