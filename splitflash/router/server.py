"""This module runs the router on its own thread, from before workers start until they drain."""

import asyncio
import gc
import logging
import math
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import Any, Self

import uvicorn
import uvloop

from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.router.api.app import AppState, create_app
from splitflash.router.api.connections import KEEP_ALIVE_S, Connections, HttpConnection
from splitflash.router.api.intake import Intake
from splitflash.router.api.scale import Scaler
from splitflash.router.api.update import Updater
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.dispatch.profile import WorkerProfile
from splitflash.router.metrics import Metrics
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.served_model import ServedModel
from splitflash.wire import Keys

log = logging.getLogger(__name__)

_LISTEN_BACKLOG = 4096
_LAST_BYTES_TIMEOUT_S = 2  # At shutdown, clients get this long to read the end of their replies.
# At Python's default thresholds, the outputs of a single step would start a garbage collection.
# The middle generation is collected often, so that it never holds all of a large request.
_GC_THRESHOLDS = (50_000, 1, 60)
# While a thread parses, the loop waits this long for the GIL after each system call. Python's
# default is 5 ms.
_GIL_SWITCH_INTERVAL_S = 0.001


class HttpServer:
    """Runs uvicorn and the dispatcher on one event loop. Its methods are for other threads.

    It answers probes as soon as it is entered, and requests once `open` has been called.
    `on_gone` is called, on the router's thread, with each worker that is lost or has drained.
    """

    def __init__(self, config: Config, keys: Keys, on_gone: Callable[[str], object]) -> None:
        self._socket = _listen(config.host, config.port)
        bound_host, bound_port = self._socket.getsockname()[:2]
        url_host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{url_host}:{bound_port}"
        if not config.api_key and not ip_address(bound_host).is_loopback:
            log.warning("Anyone who can reach %s can use this server. Set --api-key.", self.url)

        self._dispatcher = Dispatcher(config, keys, on_gone)
        metrics = Metrics(config.served_model_name or config.model, self._dispatcher)
        connections = Connections(config.router.client_timeout_s, metrics)
        self._state = AppState(self._dispatcher, metrics, connections, Intake(config.router))
        make_connection: Any = partial(HttpConnection, connections)
        shutdown_timeout_s = math.ceil(config.cluster.drain_timeout_s + _LAST_BYTES_TIMEOUT_S)
        uvicorn_config = uvicorn.Config(
            create_app(config, self._state),
            http=make_connection,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=_LISTEN_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=shutdown_timeout_s,
        )
        self._uvicorn = uvicorn.Server(uvicorn_config)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="router", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close(grace_s=0)
        self._thread.join(_LAST_BYTES_TIMEOUT_S)
        # A client that does not read its last bytes must not keep the process alive.
        self._uvicorn.force_exit = True
        self._thread.join()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def add_worker(self, address: WorkerAddress) -> bool:
        """Connect to a worker, and return whether it answers. If not, `on_gone` is called too."""
        connecting = self._dispatcher.connect(address)
        return asyncio.run_coroutine_threadsafe(connecting, self._loop).result()

    def drain_worker(self, name: str) -> None:
        """Send a worker no new job. `on_gone` is called when it has none left."""
        self._call_on_loop(self._dispatcher.drain, name)

    def expect_workers(self, profiles: list[WorkerProfile]) -> None:
        """Say which kinds of decode worker are kept running, so that a job may wait for one."""
        self._call_on_loop(self._dispatcher.expect_workers, profiles)

    def open(
        self, model: ServedModel, scaler: Scaler | None, updater: Updater | None = None
    ) -> None:
        """Start to take requests."""
        # A full collection over all that has been imported would stall every stream.
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
        self._state.model = model
        self._state.scaler = scaler
        self._state.updater = updater

    def replace_model(self, model: ServedModel) -> None:
        """Prepare the requests that arrive from now on for this model."""
        self._state.model = model

    def close(self, grace_s: float) -> None:
        """Take no new request. Those that are still open after `grace_s` end with an error."""
        error = ApiError("The server is shutting down.", status=503)
        self._call_on_loop(self._loop.call_later, grace_s, self._dispatcher.fail_all, error)
        self._uvicorn.should_exit = True

    def _call_on_loop(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop raises this if the router has already stopped.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        deadlines = asyncio.create_task(self._state.connections.enforce_deadlines())
        try:
            await self._uvicorn.serve([self._socket])
        finally:
            deadlines.cancel()
            await self._dispatcher.disconnect()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_LISTEN_BACKLOG)
    except OSError as error:
        # Python appends "(while attempting to bind ...)", which would repeat the address.
        reason = str(error.strerror).partition(" (while")[0].lower()
        raise SetupError(
            f"cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None
