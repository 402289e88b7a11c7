import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.server import Server

BIN = Path(__file__).parents[2] / ".venv-clients" / "bin"


@pytest.fixture(scope="package")
def server():
    """1P1D over the default model. float32, so that log-likelihoods can be compared."""
    with Server({"dtype": "float32"}) as server:
        yield server


@pytest.fixture
def tool(tmp_path):
    """Runs a third party's command in `tmp_path`, offline, and gives what it printed."""
    # Bound but not listening: whatever ignores the offline switches is refused at this proxy.
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        offline = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
            "DO_NOT_TRACK": "1",
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
        }

        def run(name, *arguments, **env):
            done = subprocess.run(
                [BIN / name, *arguments],
                cwd=tmp_path,
                env=os.environ | offline | env,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
            return done.stdout

        yield run
