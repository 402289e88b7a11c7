"""A Ray cluster made as an operator makes one, but kept from calling out."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.server import eventually

CONTAINED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
    "http_proxy": "http://127.0.0.1:9",
    "no_proxy": "127.0.0.1,localhost",
    "UCX_NET_DEVICES": "lo",
}


@contextlib.contextmanager
def ray_node(*arguments, prefix=(), env=CONTAINED):
    command = [*prefix, Path(sys.executable).parent / "ray", "start", "--block", *arguments]
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "--object-store-memory=80000000"],
            env=os.environ | env | {"PYTHONUNBUFFERED": "1"},
            stdout=log,
            stderr=log,
        )

        def started():
            assert process.poll() is None, Path(log.name).read_text()
            return "Ray runtime started" in Path(log.name).read_text()

        try:
            eventually(started, 90)
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


@contextlib.contextmanager
def ray_head():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        ray_node("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"),
    ):
        yield f"127.0.0.1:{port}"
