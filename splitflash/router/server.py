"""Runs the app on a thread of its own, from before the workers start until after they drain."""

import asyncio
import gc
import logging
import math
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import Self

import uvicorn
import uvloop

from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.router.api.app import Service, create_app
from splitflash.router.api.errors import ApiError
from splitflash.router.api.jobs import ServedModel
from splitflash.router.api.scale import Scaler
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.dispatch.link import WorkerAddress
from splitflash.router.metrics import Metrics
from splitflash.wire import Keys

log = logging.getLogger(__name__)

_BACKLOG = 4096
_FAREWELL_S = 2
_ALLOCATIONS_PER_COLLECTION = 50_000  # at the default, one step's outputs would start one
_KEEP_ALIVE_S = 75  # longer than clients keep an idle connection, so that they close it first


class HttpServer:
    """Its methods are for the launcher's thread. Probes are answered as soon as it is entered."""

    def __init__(self, config: Config, keys: Keys, on_gone: Callable[[str], object]) -> None:
        self._socket = _listen(config.host, config.port)
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        if not config.api_key and not ip_address(self._socket.getsockname()[0]).is_loopback:
            log.warning("Anyone who can reach %s can use this server. Set --api-key.", self.url)
        dispatcher = Dispatcher(config, keys, on_gone)
        metrics = Metrics(config.served_model_name or config.model, dispatcher)
        self._service = Service(dispatcher, metrics)
        settings = uvicorn.Config(
            create_app(config, self._service),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(config.cluster.drain_timeout_s + _FAREWELL_S),
        )
        self._uvicorn, self._loop = uvicorn.Server(settings), uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="router", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close(grace_s=0)
        self._thread.join(_FAREWELL_S)
        self._uvicorn.force_exit = True  # on clients that will not read their last bytes
        self._thread.join()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def add_worker(self, address: WorkerAddress) -> bool:
        """Waits for its answer. Without one, `on_gone` is called for it too."""
        connecting = self._service.dispatcher.connect(address)
        return asyncio.run_coroutine_threadsafe(connecting, self._loop).result()

    def drain_worker(self, name: str) -> None:
        self._call_soon(self._service.dispatcher.drain, name)

    def open(self, model: ServedModel, scaler: Scaler | None) -> None:
        gc.freeze()  # a full collection over all that is imported would stall every stream
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        self._service.model, self._service.scaler = model, scaler

    def close(self, grace_s: float) -> None:
        """Take no new request. Those still open after `grace_s` end with an error."""
        error = ApiError("The server is shutting down.", status=503)
        self._call_soon(self._loop.call_later, grace_s, self._service.dispatcher.fail_all, error)
        self._uvicorn.should_exit = True

    def _call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the router has stopped
            self._loop.call_soon_threadsafe(function, *arguments)

    def _run(self) -> None:
        async def serve() -> None:
            try:
                await self._uvicorn.serve([self._socket])
            finally:
                await self._service.dispatcher.disconnect()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0].lower()
        raise SetupError(
            f"cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None
