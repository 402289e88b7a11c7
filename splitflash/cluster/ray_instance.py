"""Connects to Ray: to a cluster that runs already, or to an instance of our own on loopback."""

import logging
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import ray_constants
from ray._private import utils as ray_utils
from ray._private.node import Node

from splitflash.errors import SetupError
from splitflash.signals import signals_deferred

# Ray's processes inherit these. Left to its defaults, Ray asks cloud metadata addresses where it
# runs, and finds its own address by way of a public DNS server's. Nothing listens on port 9.
_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    **dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:9"),
    "no_proxy": "127.0.0.1,localhost",
}
# Unix sockets live under Ray's folder, and their paths may have 107 bytes. Ray adds about 70.
_LONGEST_FOLDER = 18
_SMALLEST_OBJECT_STORE = 80 << 20  # no tensor ever goes through it
# Runs when its input closes, and so also if we are killed. Ray's two agents would linger a minute.
_JANITOR = 'read -r agents; read -r _; kill -9 $agents 2>/dev/null; rm -rf -- "$0"'


@contextmanager
def ray_instance(address: str | None) -> Iterator[None]:
    """Call it on the main thread: Ray's processes die with the thread that started them."""
    with ExitStack() as stack:
        # Ray would replace our SIGTERM handler with one that exits at once.
        with signals_deferred(), patch.object(ray_utils, "set_sigterm_handler"):
            _join(address) if address else _embed(stack)
            stack.callback(_shut_down)
        yield


def _shut_down() -> None:
    with suppress(KeyboardInterrupt), signals_deferred():
        ray.shutdown()


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would retry for many minutes
            target = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((target.hostname, target.port or 6379), timeout=10).close()
        with _environment({"RAY_USAGE_STATS_ENABLED": "0"}):
            ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from None


def _embed(stack: ExitStack) -> None:
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
    try:
        folder = tempfile.mkdtemp(prefix="sf-", dir=None if short else "/tmp")
    except OSError as error:
        raise SetupError(
            f"Ray needs a folder with a short path, and cannot have one ({error}). "
            f"Set TMPDIR to one of at most {_LONGEST_FOLDER} characters."
        ) from None
    janitor = subprocess.Popen(
        ["sh", "-c", _JANITOR, folder], stdin=subprocess.PIPE, text=True, start_new_session=True
    )
    stack.enter_context(janitor)
    ray_constants.ENABLE_RAY_CLUSTER = False  # this process read the variable as it imported Ray
    ucx = {"UCX_NET_DEVICES": os.environ.get("UCX_NET_DEVICES", "lo")}
    # The dashboard's process makes the metadata calls, and starts even with the dashboard off.
    with _environment(_LOOPBACK_ONLY | ucx), patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_SMALLEST_OBJECT_STORE,
            logging_level=logging.ERROR,
            _temp_dir=folder,
            _system_config={"prestart_worker_first_driver": False, "worker_niceness": 0},
        )
    agents = [agent.pid for child in psutil.Process().children() for agent in child.children()]
    print(*agents, file=janitor.stdin, flush=True)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """For the processes started meanwhile. Ours keeps the user's proxy, for downloads."""
    before = {key: os.environ.get(key) for key in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value
