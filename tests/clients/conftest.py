"""Provides a server for other people's clients, and a way to run their commands offline."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.server import Server

CLIENTS_BIN = Path(__file__).parents[2] / ".venv-clients" / "bin"


@pytest.fixture(scope="package")
def server():
    """Serve the default model as 1P1D, in float32 so that log-likelihoods can be compared."""
    with Server({"dtype": "float32"}) as server:
        yield server


@pytest.fixture
def run_tool(tmp_path):
    """Give a function that runs a client's command in `tmp_path`, and returns its output."""
    # This port is bound but does not listen, so a tool that ignores the offline switches has its
    # connections refused on this machine.
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        proxy_url = f"http://127.0.0.1:{dead_proxy.getsockname()[1]}"
        offline_env = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
            "DO_NOT_TRACK": "1",
            "http_proxy": proxy_url,
            "HTTP_PROXY": proxy_url,
            "https_proxy": proxy_url,
            "HTTPS_PROXY": proxy_url,
            "no_proxy": "127.0.0.1,localhost",
            "NO_PROXY": "127.0.0.1,localhost",
        }

        def run(name, *arguments, env=None):
            result = subprocess.run(
                [CLIENTS_BIN / name, *arguments],
                cwd=tmp_path,
                env=os.environ | offline_env | (env or {}),
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
            return result.stdout

        yield run
