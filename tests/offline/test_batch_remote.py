"""`run-batch --url` is tested against a fake server on loopback, which fails in chosen ways."""

import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from splitflash.errors import SetupError
from splitflash.offline.batch import remote
from splitflash.offline.batch.remote import RemoteBackend
from splitflash.offline.batch.run import run_batch
from tests.offline.batch_files import read_results, replies_by_custom_id, request_line, write_lines
from tests.support.server import COMMAND, eventually, refusal

KEY = "sesame"
CUSTOM_IDS = [f"line-{index}" for index in range(12)]
HANG_UP = object()


class FakeHandler(BaseHTTPRequestHandler):
    """Echoes a prompt, unless the server's `intercept` returns another status and body for it."""

    def do_GET(self):
        self._reply(200 if self.path == "/v1/models" else 404, b"{}")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        prompt = json.loads(body)["prompt"]
        self.server.prompts.append(prompt)
        reply = self.server.intercept(prompt) or (200, body)
        if reply is not HANG_UP:
            self._reply(*reply)

    def _reply(self, status, body):
        self.send_response(status if self.headers["Authorization"] == f"Bearer {KEY}" else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.prompts = []
        server.intercept = lambda prompt: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def input_path(tmp_path):
    lines = [request_line(custom_id, prompt=custom_id) for custom_id in CUSTOM_IDS]
    return write_lines(tmp_path / "in.jsonl", lines)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(server, input_path, output_path, monkeypatch):
    monkeypatch.setattr(remote, "_BUSY_RETRY_INTERVAL_S", 0.01)

    def run(url=server.url, api_key=KEY, concurrency=3):
        run_batch(input_path, output_path, lambda: RemoteBackend(url, api_key, concurrency))

    return run


def assert_complete(output_path):
    replies = replies_by_custom_id(output_path)
    assert replies == {custom_id: {"prompt": custom_id} for custom_id in CUSTOM_IDS}


def test_the_window_is_refilled_while_slow_lines_are_still_open(server, run, output_path):
    """Two of three places stay taken until the last line, so the rest pass one by one."""
    last_line_came = threading.Event()

    def hold_the_first_two(prompt):
        if prompt == CUSTOM_IDS[-1]:
            last_line_came.set()
        if prompt in CUSTOM_IDS[:2]:
            assert last_line_came.wait(30)
        elif prompt != CUSTOM_IDS[2]:
            previous = CUSTOM_IDS[CUSTOM_IDS.index(prompt) - 1]
            assert f'"{previous}"' in output_path.read_text(), "the window is over its bound"

    server.intercept = hold_the_first_two
    run(concurrency=3)
    assert_complete(output_path)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again(server, run, output_path, status):
    server.intercept = lambda prompt: (status, b"{}") if server.prompts.count(prompt) < 3 else None
    run()
    assert_complete(output_path)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (HANG_UP, "no server answers"),
        ((503, b"{}"), "keeps answering 503"),
        ((401, b"{}"), "--api-key"),
        ((200, b"<html>"), "does not answer with JSON"),
    ],
)
def test_lines_that_a_failing_server_left_are_sent_by_the_next_run(
    server, run, output_path, monkeypatch, failure, message
):
    monkeypatch.setattr(remote, "_BUSY_TIMEOUT_S", 0.05)
    server.intercept = lambda prompt: failure if prompt in CUSTOM_IDS[5:] else None
    with pytest.raises(SetupError, match=message):
        run()
    assert sorted(replies_by_custom_id(output_path)) == CUSTOM_IDS[:5]

    server.intercept = lambda prompt: None
    server.prompts.clear()
    run()
    assert sorted(server.prompts) == sorted(CUSTOM_IDS[5:])
    assert_complete(output_path)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (400, b'{"error": {"message": "No.", "type": "invalid_request_error"}}', "line 2: No."),
        (413, b"<html>Too large", "line 2: The server answered 413: <html>Too large"),
    ],
)
def test_a_refusal_becomes_an_error_line(server, run, output_path, status, body, message):
    server.intercept = lambda prompt: (status, body) if prompt == CUSTOM_IDS[1] else None
    run()
    results = read_results(output_path)
    (failed,) = [result for result in results if result["error"]]
    assert (failed["response"]["status_code"], failed["error"]["message"]) == (status, message)
    assert len(results) == len(CUSTOM_IDS)


def test_a_wrong_key_or_path_fails_no_line(server, run, output_path):
    with pytest.raises(SetupError, match="--api-key"):
        run(api_key="wrong")
    with pytest.raises(SetupError, match="has no /v1/models"):
        run(url=f"{server.url}/elsewhere")
    assert read_results(output_path) == []


@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_the_command_resumes_after_a_signal_and_imports_no_torch(
    server, input_path, output_path, signal_number, exit_status
):
    released = threading.Event()

    def hold_all_but_five(prompt):
        if prompt in CUSTOM_IDS[5:]:
            released.wait(60)
            return HANG_UP
        return None

    server.intercept = hold_all_but_five
    arguments = ["run-batch", "-i", input_path, "-o", output_path, "--url", server.url]
    arguments += ["--api-key", KEY]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(
                lambda: output_path.exists() and output_path.read_text().count("\n") == 5, 60
            )
            process.send_signal(signal_number)
            assert process.wait(30) == exit_status
        finally:
            process.kill()
            released.set()
        assert "Traceback" not in process.stderr.read()

    server.intercept = lambda prompt: None
    command = [sys.executable, "-X", "importtime", "-m", "splitflash", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert_complete(output_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "splitflash.offline.batch.remote" in imported
    assert imported.isdisjoint({"torch", "transformers", "ray"})


def test_model_flags_are_refused_beside_a_url(server, input_path, output_path):
    arguments = ["-i", input_path, "-o", output_path, "--url", server.url, "--dtype", "float32"]
    assert "Remove these: dtype" in refusal("run-batch", *arguments)
