"""`bench serve` measures two fake servers. Times get only lower bounds, which load cannot break."""

import contextlib
import itertools
import json
import statistics
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from splitflash.bench.load_generator import arrival_times_s
from splitflash.cli.bench import app
from splitflash.errors import SetupError

TOKENS_PER_ANSWER = 6
FIRST_TOKEN_MS = 30


class FakeOpenAIHandler(BaseHTTPRequestHandler):
    """Streams three chunks. The prompts "refused", "slow" and "cut" do as their names say."""

    def do_GET(self):
        self.respond(200, json.dumps({"data": [{"id": self.server.model_name}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        if "tools" in body:
            prompt = {"messages": body["messages"], "tools": body["tools"]}
        self.server.requests.append((body["model"], prompt))
        if prompt == "refused":
            self.respond(429, json.dumps({"error": {"message": "too many"}}))
            return
        self.respond(200, "")
        self.send_chunk({"delta": {"role": "assistant", "content": ""}})
        gap_s = 0.3 if prompt == "slow" else 0
        for pause_s in (FIRST_TOKEN_MS / 1e3, gap_s, 0):
            time.sleep(pause_s)
            self.send_chunk({"delta": {"content": "ab"}})
        if prompt in ("mute", "pings", "empty"):
            self.hang(prompt)
        elif prompt != "cut":
            usage = {"completion_tokens": TOKENS_PER_ANSWER}
            self.send_chunk({"delta": {}, "finish_reason": "stop"}, usage=usage)

    def hang(self, manner):
        """Never end the stream, but keep its connection open until the test is over."""
        with contextlib.suppress(OSError):
            while not self.server.is_closing.wait(0.05):
                if manner == "pings":
                    self.wfile.write(b": ping\n\n")
                elif manner == "empty":
                    self.send_chunk({"delta": {}})

    def respond(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def send_chunk(self, choice, **fields):
        self.wfile.write(f"data: {json.dumps({'choices': [choice]} | fields)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def requests():
    """Give the list to which both servers add each request's model and prompt."""
    return []


@pytest.fixture
def bench(tmp_path, requests):
    """Give a function that benchmarks the servers "a" and "b", and returns their two runs."""
    servers = []
    urls = []
    for name in ("a", "b"):
        server = ThreadingHTTPServer(("127.0.0.1", 0), FakeOpenAIHandler)
        server.model_name = name
        server.requests = requests
        server.is_closing = threading.Event()
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        servers.append(server)
        urls.append(f"--url={name}=http://127.0.0.1:{server.server_port}/v1")

    def run(prompts, *flags):
        (tmp_path / "prompts.txt").write_text("\n".join(prompts))
        files = [f"--prompts={tmp_path}/prompts.txt", f"--json={tmp_path}/out.json"]
        CliRunner().invoke(app, ["serve", *urls, *files, *flags], catch_exceptions=False)
        return json.loads((tmp_path / "out.json").read_text())["runs"]

    yield run
    for server in servers:
        server.is_closing.set()
        server.shutdown()
        server.server_close()


def test_servers_take_turns_and_see_each_prompt_once(bench, requests):
    run_a, run_b = bench(["1", "2", "3"])
    after_warm_up = [model + prompt for model, prompt in requests[2:]]
    assert after_warm_up == ["a1", "b1", "b2", "a2", "a3", "b3"]
    assert run_a["requests"] == 3
    assert run_a["tokens"] == 3 * TOKENS_PER_ANSWER
    assert run_a["ratio"] == run_a["tokens_per_s"] / run_b["tokens_per_s"]
    assert run_b["ratio"] == 1
    assert run_a["first_token_p50_ms"] >= FIRST_TOKEN_MS  # the chunk with only a role is no token


def test_failures_and_long_gaps_count_against_goodput(bench):
    run, _ = bench(["slow", "refused", "cut"], "--concurrency=3", "--gap-limit-ms=100")
    assert run["requests"] == 1
    assert run["failed"] == 2
    assert run["gap_p99_ms"] > 100
    assert run["goodput_per_s"] == 0

    run, _ = bench(["slow"], "--gap-limit-ms=1e6", "--first-token-limit-ms=1e6")
    assert run["goodput_per_s"] == 1 / run["seconds"]


def test_a_stream_that_never_ends_fails_and_the_others_count(bench):
    prompts = ["mute", "pings", "empty", "1"]
    run, _ = bench(prompts, "--concurrency=4", "--silence-limit-s=2")
    assert (run["requests"], run["failed"]) == (1, 3)
    assert run["tokens"] == TOKENS_PER_ANSWER


def test_long_prompts_are_sent_beside_poisson_arrivals_and_never_repeat(bench, requests):
    run, _ = bench(["slow"] * 8, "--rate=30", "--long-prompt-tokens=50", "--long-prompt-pause-s=0")
    assert run["requests"] == 8
    assert run["seconds"] > 0.5
    prompts_to_a = [prompt for model, prompt in requests if model == "a"]
    distinct_long_prompts = {tuple(prompt) for prompt in prompts_to_a if len(prompt) == 50}
    assert run["long_prompts"] == len(distinct_long_prompts) > 0


def test_a_short_run_has_its_rate_and_the_gaps_stay_exponential():
    assert arrival_times_s(40, 0.25, seed=0)[-1] == pytest.approx(160)
    times_s = arrival_times_s(4000, 2, seed=0)
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    assert statistics.stdev(gaps_s) == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rate=0"], "--rate"),
        (["--rate=1", "--concurrency=2"], "--concurrency"),
        (["--concurrency=2"], "too few"),
        (["--prompt-tokens=9"], "--prompts"),
        (["--url=a=http://127.0.0.1:1"], "twice"),
        ([], "a answered no request: too many"),
    ],
)
def test_what_cannot_be_measured_is_refused(bench, flags, cause):
    with pytest.raises(SetupError, match=cause):
        bench(["refused"], *flags)


def test_a_servers_name_is_no_formula_in_the_chart(bench, tmp_path):
    first, _ = bench(["1"])
    name = "$2_or_$3"
    bench(["1"], f"--url={name}={first['url']}", f"--plot={tmp_path}/out.svg")
    assert name in (tmp_path / "out.svg").read_text()


def test_a_chat_is_sent_with_its_tools(bench, requests):
    chat = {
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    run, _ = bench([json.dumps({"custom_id": "a", "body": chat | {"model": "other"}})])
    assert run["requests"] == 1
    assert requests == [("a", "Hello."), ("b", "Hello."), ("a", chat), ("b", chat)]
