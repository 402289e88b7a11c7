"""A real `splitflash serve`, with Ray, NIXL and sockets."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

COMMAND = [sys.executable, "-m", "splitflash"]
EXTENSIONS = {"return_token_ids": True, "return_meta_info": True}


def flags(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def refusal(*arguments, env=None):
    """The one message of a command that must exit with status 2."""
    done = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=os.environ | (env or {})
    )
    assert done.returncode == 2, done.stderr
    assert "Traceback" not in done.stderr
    (message,) = re.findall(r"^error: (.*)", done.stderr, re.MULTILINE)
    return message


def eventually(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not come to pass"
        time.sleep(0.03)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    except psutil.NoSuchProcess:
        return False


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, settings=None, *arguments, command=COMMAND, env=None, cwd=None):
        self._log = Path(tempfile.mkstemp(suffix=".log")[1])
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port=0", *flags(settings or {}), *arguments],
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving (.*) at (http://\S+)/v1", self.log)

        try:
            self.model, self.url = eventually(announced, 240).groups()
        except BaseException:
            self.__exit__()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        return self

    def __exit__(self, *_):
        family = self.family()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.stop()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        print(self.log)
        self._log.unlink()

    @property
    def log(self):
        return self._log.read_text()

    def family(self):
        if self.process.poll() is not None:
            return []
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def workers(self, role=None):
        workers = self.http.get("/status").json()["workers"]
        return [worker for worker in workers if role in (None, worker["role"])]

    def ready(self, role=None):
        return [worker for worker in self.workers(role) if worker["ready"]]

    def settle(self, prefill, decode):
        """Scale to this shape, and wait until every lost worker has been replaced."""
        self.http.post("/scale", json={"prefill": prefill, "decode": decode}).raise_for_status()

        def reached():
            pids = [worker["pid"] for worker in self.ready()]
            whole = len(pids) == prefill + decode and all(map(alive, pids))
            return whole and self.http.get("/scale").json()["reached"]

        eventually(reached, 180)

    def post(self, prompt, **options):
        """A list of messages goes to chat, and anything else to completions. Greedy by default."""
        route, body = self._request(prompt, options)
        return self.http.post(route, json=body)

    def generate(self, prompt, max_tokens, **options):
        response = self.post(prompt, max_tokens=max_tokens, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, prompt, max_tokens, **options):
        route, body = self._request(prompt, {"max_tokens": max_tokens, "stream": True} | options)
        with self.http.stream("POST", route, json=body) as response:
            assert response.status_code == 200, response.read()
            events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
            for event in events:
                if event == "[DONE]":
                    return
                yield json.loads(event)
        raise AssertionError("the stream ended without [DONE]")

    def assert_clean(self, fallbacks=0, timeout_s=5):
        keys = ("running", "waiting", "pages_in_use", "open_transfers")
        eventually(lambda: not any(w[key] for w in self.workers() for key in keys), timeout_s)
        assert fallbacks in (None, sum(worker["fallbacks"] for worker in self.workers()))

    def _request(self, prompt, options):
        chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
        body = {"messages" if chat else "prompt": prompt, "temperature": 0} | EXTENSIONS | options
        return "/v1/chat/completions" if chat else "/v1/completions", body


def user(text):
    return [{"role": "user", "content": text}]


def ids(reply):
    return reply["choices"][0]["token_ids"]


def streamed_ids(chunks):
    return [token for chunk in chunks for c in chunk["choices"] for token in c["token_ids"]]


def trace(reply):
    return reply["meta_info"]["spec_accepted_per_step"]
