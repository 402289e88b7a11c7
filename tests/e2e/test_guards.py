"""A server protects itself with an API key, a bounded queue and a drain. `doctor` finds faults."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from splitflash.config.load import load_config
from splitflash.router import server as router_server
from splitflash.wire import Keys
from tests.support.server import COMMAND, Server, flags, refusal


def assert_the_key_is_needed(server):
    for route in ("/v1/models", "/status", "/metrics", "/openapi.json", "/nowhere"):
        for header in ("", "Bearer sesam", "Bearer sesame1", "Basic sesame"):
            assert server.http.get(route, headers={"Authorization": header}).status_code == 401
    for route in ("/health", "/live"):
        assert server.http.get(route).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.models.list()
    assert "--api-key" in refusal("status", f"--url={server.url}")


def assert_a_burst_overflows_the_queue(server):
    with ThreadPoolExecutor(12) as pool:
        burst = [pool.submit(server.post, "a", max_tokens=300, ignore_eos=True) for _ in range(12)]
    responses = [future.result() for future in burst]
    assert {response.status_code for response in responses} == {200, 429}
    for response in responses:
        if response.status_code == 429:
            assert response.headers["retry-after"] == "1"
    assert server.post("a").status_code == 200
    server.assert_clean()


def assert_a_drain_that_times_out_ends_streams_with_an_error(server):
    stream = server.stream("a", 600, n=64, ignore_eos=True)
    next(stream)
    os.killpg(server.process.pid, signal.SIGHUP)  # a terminal that closes signals the whole group
    assert list(stream)[-1]["error"]["message"] == "The server is shutting down."
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log
    assert "is lost" not in server.log


def test_a_server_enforces_its_key_its_queue_limit_and_its_drain_timeout(tiny):
    settings = {
        "prefill.replicas": 0,
        "router.max_queue": 2,
        "scheduler.max_running": 1,
        "cluster.drain_timeout_s": 0.1,
    }
    command = ["env", "--default-signal=HUP", *COMMAND]  # the suite itself may run under nohup
    env = {"SPLITFLASH_API_KEY": "sesame"}
    with Server(tiny.settings | settings, command=command, env=env) as server:
        assert_the_key_is_needed(server)
        server.http.headers["Authorization"] = "Bearer sesame"
        assert_a_burst_overflows_the_queue(server)
        assert_a_drain_that_times_out_ends_streams_with_an_error(server)
        assert "sesame" not in server.log


@pytest.mark.parametrize(
    ("host", "api_key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)],
)
def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, caplog, host, api_key, warns):
    # No real socket is opened, since a test must not listen beyond loopback.
    fake_socket = SimpleNamespace(getsockname=lambda: (host, 8000))
    monkeypatch.setattr(router_server, "_listen", lambda host, port: fake_socket)
    config = load_config(flags={"host": host, "api_key": api_key})
    router_server.HttpServer(config, Keys.generate(), on_gone=print)
    assert ("Set --api-key" in caplog.text) == warns


def test_doctor_fails_only_the_check_of_a_missing_model(tiny):
    result = subprocess.run(
        [*COMMAND, "doctor", *flags(tiny.settings | {"model": "nobody/nothing"})],
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    assert result.returncode == 1
    findings = re.findall(r"^(ok|warn|fail) +(\w+) +(.*)", result.stdout, re.MULTILINE)
    details = {subject: detail for _, subject, detail in findings}
    assert list(details) == ["CPU", "GPU", "Model", "NIXL", "Ray", "Rate"]
    assert [subject for grade, subject, _ in findings if grade == "fail"] == ["Model"]
    assert "GiB/s" in details["Rate"]
