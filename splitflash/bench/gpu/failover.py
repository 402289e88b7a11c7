"""The `failover` part: a real 1P1D server must replace a prefill worker that is killed.

On a GPU the pools take their default size. So if the decode worker keeps the dead worker's pool
mapped, the replacement finds no memory.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup, require_packages
from splitflash.bench.gpu.results import Figure, Finding
from splitflash.bench.gpu.saved_model import SERVER_PACKAGES, save_models
from splitflash.client import Client
from splitflash.errors import SetupError

T = TypeVar("T")

_START_TIMEOUT_S = 300
_STOP_TIMEOUT_S = 20
_POLL_S = 0.2
_PROMPT_TOKEN_IDS = list(range(200))


def killed_prefill_worker(setup: CheckSetup) -> Iterator[Finding]:
    require_packages(*SERVER_PACKAGES)
    with tempfile.TemporaryDirectory() as folder, _serving(setup, Path(folder)) as server:
        expected = server.answer_after_a_hand_off("first")
        yield "the server has answered after a hand-off"
        killed_pid = server.ready_prefill_pid()
        assert killed_pid
        os.kill(killed_pid, signal.SIGKILL)
        killed_at = time.monotonic()

        server.wait_for(
            lambda: server.ready_prefill_pid() not in (None, killed_pid),
            "the prefill worker was not replaced",
            setup.speed_sizes.replacement_timeout_s,
        )
        replacement_s = time.monotonic() - killed_at
        if server.answer_after_a_hand_off("second") != expected:
            raise CheckError("the same request gets another answer from the replacement")
    yield Figure(name="replacing a prefill worker", value=replacement_s, unit="s")


class _Server:
    """Talks to a `splitflash serve` that this check has started."""

    def __init__(self, process: subprocess.Popen[bytes], log_path: Path) -> None:
        """Wait until it serves."""
        self._process = process
        self._log_path = log_path
        serving_line = self.wait_for(
            lambda: re.search(r"Serving .* at (http://\S+)/v1", log_path.read_text()),
            "the server has not started",
            _START_TIMEOUT_S,
        )
        self._client = Client(serving_line[1], api_key=None)

    def wait_for(self, find: Callable[[], T | None], problem: str, timeout_s: float) -> T:
        deadline = time.monotonic() + timeout_s
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(SetupError):  # a server that gives up stops answering before it exits
                if found := find():
                    return found
            time.sleep(_POLL_S)
        raise CheckError(f"{problem}. Its log ends:\n{self._log_path.read_text()[-3000:]}")

    def ready_prefill_pid(self) -> int | None:
        ready = (each for each in self._workers() if each["role"] == "prefill" and each["ready"])
        return next((worker["pid"] for worker in ready), None)

    def answer_after_a_hand_off(self, cache_salt: str) -> list[int]:
        """Return a greedy answer. A new salt keeps the prompt out of the prefix caches."""
        body = {
            "prompt": _PROMPT_TOKEN_IDS,
            "max_tokens": 16,
            "temperature": 0,
            "cache_salt": cache_salt,
            "return_token_ids": True,
            "return_meta_info": True,
        }
        reply = self._client.json("/v1/completions", body)
        route = reply["meta_info"]["route"]
        if route != "disaggregated" or any(worker["fallbacks"] for worker in self._workers()):
            raise CheckError(
                f"the {cache_salt} request's pages did not travel: its route is {route}"
            )
        return list(reply["choices"][0]["token_ids"])

    def _workers(self) -> list[dict[str, Any]]:
        return list(self._client.json("/status")["workers"])


@contextmanager
def _serving(setup: CheckSetup, folder: Path) -> Iterator[_Server]:
    flags = [
        *save_models(setup, folder),
        "--topology=1P1D",
        "--host=127.0.0.1",
        "--port=0",
        "--set=router.local_prefill_below=0",
    ]
    if setup.is_rehearsal:
        flags.append("--set=kv_cache.max_tokens=4096")
    log_path = folder / "server.log"
    with log_path.open("w") as log_file:
        command = [sys.executable, "-m", "splitflash", "serve", *flags]
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
    try:
        yield _Server(process, log_path)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
        process.kill()
        process.wait()
