"""Runs a real `splitflash serve`, with Ray, NIXL and sockets, and talks to it over HTTP."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "splitflash"]
EXTENSIONS = {"return_token_ids": True, "return_meta_info": True}
START_TIMEOUT_S = 240


def flags(settings):
    """Return the `--set` flags that give these settings."""
    return [f"--set={path}={json.dumps(value)}" for path, value in settings.items()]


def refusal(*arguments, env=None):
    """Run a command that must exit with status 2, and return its one error message."""
    result = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=os.environ | (env or {})
    )
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    (message,) = re.findall(r"^error: (.*)", result.stderr, re.MULTILINE)
    return message


def eventually(condition, timeout_s=10):
    """Poll `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.03)
    return value


def alive(pid):
    """Return whether the process exists, and is neither a zombie nor stopped."""
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    except psutil.NoSuchProcess:
        return False


def gone(process):
    """Return whether a `psutil.Process` has ended. A stopped process has not."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """Starts `splitflash serve` on a free port.

    Entering waits until it serves. Leaving ends all its processes, and prints its log.
    """

    def __init__(
        self, settings=None, *arguments, command=COMMAND, env=None, cwd=None, prints_log=True
    ):
        self._prints_log = prints_log
        with tempfile.NamedTemporaryFile("w", suffix=".log", delete=False) as log_file:
            self._log_path = Path(log_file.name)
            self.process = subprocess.Popen(
                [*command, "serve", "--port=0", *flags(settings or {}), *arguments],
                stdout=log_file,
                stderr=log_file,
                env=os.environ | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        def find_serving_line():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving (.*) at (http://\S+)/v1", self.log)

        try:
            self.model, self.url = eventually(find_serving_line, START_TIMEOUT_S).groups()
        except BaseException:
            self.__exit__()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        return self

    def __exit__(self, *_):
        processes = self.family()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.stop()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self._prints_log:
            print(self.log)
        self._log_path.unlink()

    @property
    def log(self):
        return self._log_path.read_text()

    def family(self):
        """Return the server's process and all its descendants: Ray's, and the workers."""
        if self.process.poll() is not None:
            return []
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def stop(self, signal_number=signal.SIGTERM):
        """Send the signal, and return the exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(60)

    def workers(self, role=None):
        """Return the entries of `/status`, for one role or for both."""
        workers = self.http.get("/status").json()["workers"]
        return [worker for worker in workers if role in (None, worker["role"])]

    def ready(self, role=None):
        """Return the workers that take new requests."""
        return [worker for worker in self.workers(role) if worker["ready"]]

    def metrics(self):
        """Return the value of each Prometheus sample by name, summed over its labels."""
        totals = defaultdict(float)
        for metric in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in metric.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def settle(self, prefill, decode):
        """Scale to these numbers of workers, and wait until every lost one has been replaced."""
        self.http.post("/scale", json={"prefill": prefill, "decode": decode}).raise_for_status()

        def reached():
            pids = [worker["pid"] for worker in self.ready()]
            all_alive = len(pids) == prefill + decode and all(map(alive, pids))
            return all_alive and self.http.get("/scale").json()["reached"]

        eventually(reached, 180)

    def post(self, prompt, **options):
        """Send a request, which is greedy by default, and return the HTTP response.

        A list of messages goes to the chat route, and any other prompt to completions.
        """
        route, body = self._request(prompt, options)
        return self.http.post(route, json=body)

    def generate(self, prompt, max_tokens, **options):
        """Return the JSON reply to a request that must succeed."""
        response = self.post(prompt, max_tokens=max_tokens, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, prompt, max_tokens, **options):
        """Yield the chunks of a streamed reply. The first `next` sends the request."""
        route, body = self._request(prompt, {"max_tokens": max_tokens, "stream": True} | options)
        with self.http.stream("POST", route, json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                data = line.removeprefix("data: ")
                if data == "[DONE]":
                    return
                if data:
                    yield json.loads(data)
        raise AssertionError("the stream ended without [DONE]")

    def connect(self):
        """Return a plain socket that is connected to the HTTP port."""
        return socket.create_connection(("127.0.0.1", self.http.base_url.port))

    def assert_clean(self, fallbacks=0, timeout_s=5):
        """Assert that no worker holds anything, and that this many hand-offs were recomputed.

        With `fallbacks=None`, any number of them passes.
        """

        def idle():
            gauges = ("running", "waiting", "pages_in_use", "open_transfers")
            return not any(worker[gauge] for worker in self.workers() for gauge in gauges)

        eventually(idle, timeout_s)
        if fallbacks is not None:
            assert sum(worker["fallbacks"] for worker in self.workers()) == fallbacks

    def _request(self, prompt, options):
        fields = {"temperature": 0} | EXTENSIONS | options
        is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
        if is_chat:
            return "/v1/chat/completions", {"messages": prompt} | fields
        return "/v1/completions", {"prompt": prompt} | fields


def raw_completion_request(body):
    """Return the bytes of an HTTP request, for a client that misbehaves on a plain socket."""
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n"
    return (head + text).encode()


def user(text):
    """Return a conversation of one user message."""
    return [{"role": "user", "content": text}]


def ids(reply):
    """Return the token ids of a reply's first choice."""
    return reply["choices"][0]["token_ids"]


def streamed_ids(chunks):
    """Return the token ids of a stream's chunks, joined."""
    token_ids = []
    for chunk in chunks:
        for choice in chunk["choices"]:
            token_ids += choice["token_ids"]
    return token_ids


def trace(reply):
    """Return how many tokens each decode step of a reply yielded."""
    return reply["meta_info"]["spec_accepted_per_step"]
