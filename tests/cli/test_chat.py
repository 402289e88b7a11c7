"""`splitflash chat` runs on a real pseudo-terminal, against a server that records each request."""

import json
import os
import queue
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import pytest

TIMEOUT_S = 60
PASTES_ARE_MARKED = "\x1b[?2004h"  # A program sends this to ask the terminal for bracketed paste.


class RecordingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "a-model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.chats.put([message["content"] for message in body["messages"]])
        chunk = {"choices": [{"delta": {"content": "Noted."}, "token_ids": [1]}]}
        self.reply(f"data: {json.dumps(chunk)}\n\n")

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.chats = queue.Queue()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(server):
    url = f"--url=127.0.0.1:{server.server_port}"
    return [sys.executable, "-m", "splitflash", "chat", url, "--system-prompt=Be brief."]


@pytest.fixture
def terminal(command):
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(
        command[0], command[1:], env=env, encoding="utf-8", timeout=TIMEOUT_S
    ) as terminal:
        terminal.expect_exact(PASTES_ARE_MARKED)
        yield terminal


def enter(terminal, keys):
    """Press the keys and Enter, wait for the next prompt, and return what was shown until then."""
    terminal.send(keys + "\r")
    terminal.expect_exact(PASTES_ARE_MARKED)
    return terminal.before


def test_a_paste_is_one_message(terminal, server):
    code = "\tif café:\n\n\t\tpass\n/exit\n" + "a long line of text\n" * 400
    pasted = code.replace("\n", "\r")  # A terminal sends a line end as it sends Enter.
    enter(terminal, f"\x1b[200~{pasted}\x1b[201~Why?")
    assert server.chats.get_nowait() == ["Be brief.", f"{code}Why?"]

    enter(terminal, "an unmarked\r\rpaste")
    assert server.chats.get_nowait()[2:] == ["Noted.", "an unmarked\n\npaste"]

    terminal.send("typed\x1b\r")  # This is Alt-Enter.
    terminal.expect_exact("typed")
    enter(terminal, "lines")
    assert server.chats.get_nowait()[-1] == "typed\nlines"

    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_commands_are_not_sent_to_the_model(terminal, server):
    assert "/clear" in enter(terminal, "/help")
    assert "is no command" in enter(terminal, "/hlep")
    enter(terminal, "/etc/hosts is what?")
    enter(terminal, "/clear")
    enter(terminal, "Hello")
    terminal.send("/exit\r")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
    assert list(server.chats.queue) == [
        ["Be brief.", "/etc/hosts is what?"],
        ["Be brief.", "Hello"],
    ]


def test_each_line_of_a_pipe_is_a_message(command, server):
    subprocess.run(command, input=b"one\n\ntwo\n", check=True, timeout=TIMEOUT_S)
    assert [chat[-1] for chat in server.chats.queue] == ["one", "two"]
