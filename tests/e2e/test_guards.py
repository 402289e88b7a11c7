import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from splitflash.config.load import load_config
from splitflash.router import server as router_server
from splitflash.wire import Keys
from tests.support.server import COMMAND, Server, flags, refusal


def test_a_key_and_a_full_queue(tiny):
    settings = {"prefill.replicas": 0, "router.max_queue": 2, "scheduler.max_running": 1}
    settings["cluster.drain_timeout_s"] = 0.1
    with Server(tiny.settings | settings, env={"SPLITFLASH_API_KEY": "sesame"}) as server:
        for route in ("/v1/models", "/status", "/metrics", "/openapi.json", "/nowhere"):
            for header in ("", "Bearer sesam", "Bearer sesame1", "Basic sesame"):
                assert server.http.get(route, headers={"Authorization": header}).status_code == 401
        assert server.http.get("/health").status_code == server.http.get("/live").status_code == 200
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert "--api-key" in refusal("status", f"--url={server.url}")

        server.http.headers["Authorization"] = "Bearer sesame"
        with ThreadPoolExecutor(12) as pool:
            burst = list(
                pool.map(lambda _: server.post("a", max_tokens=300, ignore_eos=True), range(12))
            )
        assert {response.status_code for response in burst} == {200, 429}
        assert all(r.headers["retry-after"] == "1" for r in burst if r.status_code == 429)
        assert server.post("a").status_code == 200
        server.assert_clean()
        assert "sesame" not in server.log

        # A drain that runs out of time ends its streams with an error, in good order.
        stream = server.stream("a", 600, n=64, ignore_eos=True)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1]["error"]["message"] == "The server is shutting down."
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("bound", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)],
)
def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, caplog, bound, key, warns):
    class Unbound:
        getsockname = staticmethod(lambda: (bound, 8000))

    monkeypatch.setattr(router_server, "_listen", lambda host, port: Unbound())
    router_server.HttpServer(
        load_config(flags={"host": bound, "api_key": key}), Keys.generate(), print
    )
    assert ("Set --api-key" in caplog.text) == warns


def test_doctor_finds_what_works_and_says_how_to_mend_the_rest(tiny):
    arguments = [*COMMAND, "doctor", *flags(tiny.settings | {"model": "nobody/nothing"})]
    done = subprocess.run(
        arguments, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    findings = {line.split()[1]: line for line in done.stdout.splitlines() if line[:2] in "okwafa"}
    assert done.returncode == 1
    assert list(findings) == ["CPU", "GPU", "Model", "NIXL", "Ray", "Rate"]
    assert [subject for subject, line in findings.items() if line.startswith("fail")] == ["Model"]
    assert "GiB/s" in findings["Rate"]
