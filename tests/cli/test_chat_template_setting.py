"""`chat_template` gives the same template however it was saved, and refuses a wrong file."""

import json

import pytest

from splitflash.config.chat_template import read_chat_template
from splitflash.errors import SetupError

TEMPLATE = '{% for m in messages %}\n«{{ m["content"] }}»\n{% endfor %}\n'


@pytest.mark.parametrize(
    "saved",
    [
        TEMPLATE.encode(),
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        TEMPLATE.encode("utf-16"),
        json.dumps({"eos_token": "x", "chat_template": TEMPLATE}).encode(),
        json.dumps(TEMPLATE).encode(),
    ],
    ids=["plain", "windows", "utf-16", "tokenizer-config", "copied-with-its-quotes"],
)
def test_a_file_gives_its_template(tmp_path, monkeypatch, saved):
    (tmp_path / "template").write_bytes(saved)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_chat_template("~/template") == TEMPLATE


def test_a_template_may_be_given_inline():
    assert read_chat_template(TEMPLATE * 100) == TEMPLATE * 100


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jinja", " \n", "a.jinja is empty"),
        ("a.jinja", f"<!DOCTYPE html><pre>{TEMPLATE}</pre>", "is a web page"),
        ("a.txt", "Answer all messages kindly.", "no Jinja template"),
        ("a.txt", "{{ .Prompt }}", "no Jinja template that reads `messages`"),
        ("a.json", '{"eos_token": "x"}', "no single `chat_template`"),
        ("a.json", json.dumps({"chat_template": [{"template": TEMPLATE}]}), "no single"),
        ("a.json", json.dumps({"chat_template": TEMPLATE})[:-1], "is not JSON"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        read_chat_template(str(tmp_path / name))
