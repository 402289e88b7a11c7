"""Connects this process to Ray: to a running cluster, or to an embedded instance on loopback."""

import logging
import os
import pkgutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import ray

from splitflash.cluster.raylet import RAYLET_DIED, LocalRaylet
from splitflash.errors import SetupError
from splitflash.signals import hang_up_blocked, signals_deferred
from splitflash.transfer.ucx import ucx_defaults

# Ray has no public switch for three things, so this module replaces private names of Ray's. Any
# release may move them, which is why pyproject.toml has this same upper bound.
SUPPORTED_RAY = "ray>=2.61,<2.62"
_SET_SIGTERM_HANDLER = "ray._private.utils.set_sigterm_handler"
_START_DASHBOARD = "ray._private.node.Node.start_api_server"
_ENABLE_RAY_CLUSTER = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
PATCHED_NAMES = (_SET_SIGTERM_HANDLER, _START_DASHBOARD, _ENABLE_RAY_CLUSTER)

# By default Ray calls cloud metadata addresses, and finds its own address through the route to a
# public DNS server. An embedded Ray's processes inherit these variables, and then do neither.
_DEAD_PROXY = "http://127.0.0.1:9"  # nothing listens on port 9
_LOOPBACK_ONLY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "http_proxy": _DEAD_PROXY,
    "https_proxy": _DEAD_PROXY,
    "no_proxy": "127.0.0.1,localhost",
}
# Ray keeps Unix sockets in its folder. Their paths may have 107 bytes, and Ray adds about 70.
_MAX_TMPDIR_BYTES = 18
_OBJECT_STORE_BYTES = 80 << 20  # near Ray's minimum, because no tensor goes through the store
_DEFAULT_RAY_PORT = 6379
_CONNECT_TIMEOUT_S = 10

# This script reads a line of pids, and waits for its input to close, which also happens if this
# process is killed. It then ends Ray's two agents, which would linger for a minute, and removes
# Ray's folder.
_CLEANUP_SCRIPT = 'read -r agents; read -r _; kill -9 $agents 2>/dev/null; rm -rf -- "$0"'


@contextmanager
def ray_instance(address: str | None) -> Iterator[LocalRaylet]:
    """Join the Ray cluster at `address`, or start an embedded Ray if there is no address.

    Call this on the main thread, because Ray's processes die with the thread that started them.
    """
    check_patched_names()
    with ExitStack() as stack:
        # Ray would replace our SIGTERM handler with one that exits at once.
        with signals_deferred(), patch(_SET_SIGTERM_HANDLER):
            if address:
                _join_cluster(address)
            else:
                _start_embedded(stack)
            stack.callback(_shut_down)
        raylet = LocalRaylet()
        try:
            yield raylet
        except (SetupError, ray.exceptions.RayError):
            if raylet.has_died:  # whatever has failed, this is why
                raise SetupError(RAYLET_DIED) from None
            raise


def check_patched_names() -> None:
    """Raise SetupError if the installed Ray lacks a private name that this module replaces."""
    for name in PATCHED_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise SetupError(
                f"Ray {ray.__version__} has no {name}, which splitflash needs. "
                f"Install a supported version with `pip install '{SUPPORTED_RAY}'`."
            ) from None


def _shut_down() -> None:
    with suppress(KeyboardInterrupt), signals_deferred():
        ray.shutdown()


def _join_cluster(address: str) -> None:
    try:
        if address != "auto":
            _check_reachable(address)
        with _temporary_env({"RAY_USAGE_STATS_ENABLED": "0"}):
            ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from None


def _check_reachable(address: str) -> None:
    """Raise OSError if nothing listens at `address`. Ray itself would retry for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    host_and_port = (url.hostname, url.port or _DEFAULT_RAY_PORT)
    socket.create_connection(host_and_port, timeout=_CONNECT_TIMEOUT_S).close()


def _start_embedded(stack: ExitStack) -> None:
    """Start a Ray instance that stays on loopback. Closing `stack` removes what it leaves."""
    folder = _make_ray_folder()
    cleanup = subprocess.Popen(
        ["sh", "-c", _CLEANUP_SCRIPT, folder],
        stdin=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    stack.enter_context(cleanup)

    # This process read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER when it imported Ray, so the variable
    # comes too late for it. The patch stays for the life of the process.
    patch(_ENABLE_RAY_CLUSTER, False).start()
    env = _LOOPBACK_ONLY_ENV | ucx_defaults(UCX_NET_DEVICES="lo")
    # The dashboard's process makes the metadata calls, and starts even with the dashboard off.
    with _temporary_env(env), patch(_START_DASHBOARD), hang_up_blocked():
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _temp_dir=folder,
            _system_config={"prestart_worker_first_driver": False, "worker_niceness": 0},
        )

    # The agents are the raylet's children, and so this process's grandchildren.
    agent_pids = []
    for child in psutil.Process().children():
        agent_pids += [agent.pid for agent in child.children()]
    print(*agent_pids, file=cleanup.stdin, flush=True)


def _make_ray_folder() -> str:
    """Create a temporary folder whose path is short enough for Ray's Unix sockets."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_TMPDIR_BYTES:
        parent = "/tmp"
    try:
        return tempfile.mkdtemp(prefix="sf-", dir=parent)
    except OSError as error:
        raise SetupError(
            f"Ray needs a folder with a short path, and cannot have one ({error}). "
            f"Set TMPDIR to one of at most {_MAX_TMPDIR_BYTES} characters."
        ) from None


@contextmanager
def _temporary_env(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the processes that start inside the block.

    This process gets its own values back afterwards, since downloads need the user's proxy.
    """
    old_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, old_value in old_values.items():
            if old_value is None:
                del os.environ[name]
            else:
                os.environ[name] = old_value
