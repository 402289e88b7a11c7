"""Starts Ray nodes with `ray start`, as an operator does, but keeps them from calling out."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.server import eventually

# Nothing listens on port 9, so Ray's calls to cloud metadata addresses end on this machine.
LOOPBACK_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
    "http_proxy": "http://127.0.0.1:9",
    "https_proxy": "http://127.0.0.1:9",
    "no_proxy": "127.0.0.1,localhost",
    "UCX_NET_DEVICES": "lo",
}


@contextlib.contextmanager
def ray_node(*arguments, prefix=(), env=LOOPBACK_ENV):
    """Run `ray start` with these arguments. `prefix` is a command to run it under."""
    ray_command = Path(sys.executable).parent / "ray"
    with tempfile.NamedTemporaryFile("w") as log_file:
        process = psutil.Popen(
            [
                *prefix,
                ray_command,
                "start",
                "--block",
                *arguments,
                "--object-store-memory=80000000",
            ],
            env=os.environ | env | {"PYTHONUNBUFFERED": "1"},
            stdout=log_file,
            stderr=subprocess.STDOUT,
        )

        def started():
            log = Path(log_file.name).read_text()
            assert process.poll() is None, log
            return "Ray runtime started" in log

        try:
            eventually(started, 120)
            yield
        finally:
            _kill_process_tree(process)


@contextlib.contextmanager
def ray_head():
    """Run a Ray head on a free port of loopback, and give its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        ray_folder() as folder,
        ray_node("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"),
    ):
        yield f"127.0.0.1:{port}"


def ray_folder():
    """Return a temporary folder whose path is short enough for Ray's Unix sockets."""
    # A process that was just killed may still write a last log line while the folder is removed.
    return tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)


def _kill_process_tree(root):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    root.wait()
