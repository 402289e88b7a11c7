"""`bench serve` against stand-in servers. Only lower bounds are asserted of times."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from splitflash.cli.bench import app
from splitflash.errors import SetupError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": self.server.name}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        self.server.seen.append((body["model"], prompt))
        if prompt == "refused":
            return self.send(429, json.dumps({"error": {"message": "too many"}}))
        self.send(200, "")
        self.event({"delta": {"role": "assistant", "content": ""}})
        for pause_s in (0.03, 0.3 if prompt == "slow" else 0, 0):
            time.sleep(pause_s)
            self.event({"delta": {"content": "ab"}})
        if prompt != "cut":
            self.event({"delta": {}, "finish_reason": "stop"}, usage={"completion_tokens": 6})
        return None

    def send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def event(self, choice, **fields):
        self.wfile.write(f"data: {json.dumps({'choices': [choice]} | fields)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def bench(tmp_path):
    seen, servers = [], [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in "ab"]
    for name, server in zip("ab", servers, strict=True):
        server.name, server.seen = name, seen
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def run(prompts, *flags):
        (tmp_path / "prompts.txt").write_text("\n".join(prompts))
        urls = [f"--url={s.name}=http://127.0.0.1:{s.server_port}/v1" for s in servers]
        files = [f"--prompts={tmp_path}/prompts.txt", f"--json={tmp_path}/out.json"]
        CliRunner().invoke(app, ["serve", *urls, *files, *flags], catch_exceptions=False)
        return json.loads((tmp_path / "out.json").read_text())["runs"], seen[2:]

    yield run
    for server in servers:
        server.shutdown()
        server.server_close()


def test_servers_take_turns_and_see_each_prompt_once(bench):
    (a, b), seen = bench(["1", "2", "3"])
    assert [name + prompt for name, prompt in seen] == ["a1", "b1", "b2", "a2", "a3", "b3"]
    assert (a["tokens"], a["requests"], b["ratio"]) == (18, 3, 1)
    assert a["ratio"] == a["tokens_per_s"] / b["tokens_per_s"]
    assert a["first_token_p50_ms"] >= 30  # the chunk with only a role is no token


def test_failures_and_long_gaps_count_against_goodput(bench):
    (run, _), _ = bench(["slow", "refused", "cut"], "--concurrency=3", "--gap-limit-ms=100")
    assert (run["requests"], run["failed"], run["goodput_per_s"]) == (1, 2, 0)
    assert run["gap_p99_ms"] > 100
    (run, _), _ = bench(["slow"], "--gap-limit-ms=1e6", "--first-token-limit-ms=1e6")
    assert run["goodput_per_s"] == 1 / run["seconds"]


def test_poisson_arrivals_with_long_prompts_beside_them(bench):
    flags = "--rate=30", "--long-prompt-tokens=50", "--long-prompt-pause-s=0"
    (run, _), seen = bench(["slow"] * 8, *flags)
    assert run["requests"] == 8
    assert run["seconds"] > 0.5
    long = [tuple(prompt) for name, prompt in seen if name == "a" and len(prompt) == 50]
    assert run["long_prompts"] == len(set(long)) > 0


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--rate=0"], "--rate"),
        (["--rate=1", "--concurrency=2"], "--concurrency"),
        (["--concurrency=2"], "too few"),
        (["--prompt-tokens=9"], "--prompts"),
        (["--url=a=http://127.0.0.1:1"], "twice"),
        ([], "a answered no request: too many"),
    ],
)
def test_what_cannot_be_measured_is_refused(bench, flags, named):
    with pytest.raises(SetupError, match=named):
        bench(["refused"], *flags)
