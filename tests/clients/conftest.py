"""Provides a server for other people's clients, and a way to run their commands offline."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.scripted_server import Script
from tests.support.server import Server

ROOT = Path(__file__).parents[2]
CLIENTS_BIN = ROOT / ".venv-clients" / "bin"


@pytest.fixture(scope="package", autouse=True)
def _only_loopback():
    """Refuse to run where the clients' telemetry could leave the machine."""
    # A namespace may have unused tunnel devices too, so only those that are up count.
    links = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
    interfaces = [line.split()[0] for line in links.splitlines()]
    assert interfaces == ["lo"], "Use `make test-clients`, which makes a network namespace."


@pytest.fixture(scope="package")
def script_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "script.json"
    Script(path).set_answers()
    return path


@pytest.fixture(scope="package")
def server(script_file):
    """Serve the default model as 1P1D, where the docs' snippets expect it.

    It runs in float32 so that log-likelihoods can be compared.
    """
    with Server(
        {"dtype": "float32"},
        "--port=8000",  # The namespace is ours, so the port is free.
        "--allowed-origins=http://localhost:3000",
        command=[sys.executable, "-m", "tests.clients.scripted_server"],
        env={"SCRIPT_FILE": str(script_file)},
        cwd=ROOT,
    ) as server:
        yield server


@pytest.fixture
def script(script_file):
    """Give the script of the server's answers, and leave it empty for the next test."""
    script = Script(script_file)
    yield script
    script.set_answers()


@pytest.fixture
def run_tool(tmp_path):
    """Give a function that runs a client's command in `tmp_path`, and returns its output."""
    own_env = {"HF_DATASETS_CACHE": str(tmp_path / "datasets")}

    def run(name, *arguments, env=None):
        result = subprocess.run(
            [CLIENTS_BIN / name, *arguments],
            cwd=tmp_path,
            env=os.environ | own_env | (env or {}),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
        return result.stdout

    return run
