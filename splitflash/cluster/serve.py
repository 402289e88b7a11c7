"""This module runs a server from start to end: it checks, starts, supervises and drains.

All of that happens on the main thread. The router has a thread of its own, and so has an update.
"""

import logging
import os
import threading

import torch

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import Models, find_models
from splitflash.assembly.served_model import served_model
from splitflash.cluster.generation import Events
from splitflash.cluster.ray_instance import ray_instance
from splitflash.cluster.supervisor import Supervisor
from splitflash.cluster.updater import Updater
from splitflash.cluster.worker_pool import WorkerPool
from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.kernels.driver import outdated_driver
from splitflash.router.server import HttpServer
from splitflash.router.text.served_model import ServedModel
from splitflash.signals import first_signal_calls
from splitflash.wire import Keys

log = logging.getLogger(__name__)

_EXIT_TIMEOUT_S = 10


def serve(config: Config) -> int:
    """Serve until a signal has drained the server, and return the exit status.

    A signal that comes before it serves raises `KeyboardInterrupt`, and so does a second signal.
    """
    keys = Keys.generate()
    events = Events()
    with HttpServer(config, keys, on_gone=events.put) as http:
        models = _check_and_download_models(config)
        log.info("Starting Ray")
        with (
            ray_instance(config.cluster.ray_address) as raylet,
            WorkerPool(config, models, keys) as worker_pool,
        ):
            for worker in worker_pool.first_workers:
                if not http.add_worker(worker):
                    raise SetupError(
                        f"{worker.name} does not answer at {worker.endpoint}. Open the workers' "
                        "ports to this host: cluster.port_range fixes them."
                    )
            model = served_model(config, models, worker_pool.deployment)
            supervisor = Supervisor(worker_pool, http, events, raylet)
            updater = Updater(supervisor, http, model)

            def drain() -> None:
                # This runs in a signal handler, which must not log, so the supervisor does that.
                events.put(lambda: log.info("Draining"))
                updater.stop()
                http.close(config.cluster.drain_timeout_s)

            with supervisor, first_signal_calls(drain):
                return _serve_until_stopped(http, model, supervisor, updater)


def _check_and_download_models(config: Config) -> Models:
    """Make every refusal that needs neither weights nor Ray, and only then download the weights."""
    _check_driver(config)
    models = find_models(config)
    served_model(config, models, resolve(config, models))
    models.download()
    _ = models.vocabulary.compiled  # This takes most of a second, which no request should pay.
    return models


def _check_driver(config: Config) -> None:
    """Refuse an old driver if the workers will use this host's GPUs. Other hosts check later."""
    if config.cluster.ray_address or config.device == "cpu":
        return
    # Like Ray, torch counts the cards through NVML, which works with a driver of any age.
    if (problem := outdated_driver()) and torch.cuda.device_count():
        raise SetupError(problem)


def _serve_until_stopped(
    http: HttpServer, model: ServedModel, supervisor: Supervisor, updater: Updater
) -> int:
    http.open(model, supervisor, updater)
    log.info("Serving %s at %s/v1", model.name, http.url)
    exit_status = 0
    try:
        if not supervisor.run():
            exit_status = 1
    finally:
        updater.stop()
        http.close(grace_s=0)
        _force_exit_soon(exit_status)
    return exit_status


def _force_exit_soon(exit_status: int) -> None:
    """End the process after a timeout, because leaving Ray can block if Ray has died.

    Ray's processes and the workers end with this one anyway.
    """
    timer = threading.Timer(_EXIT_TIMEOUT_S, os._exit, [exit_status])
    timer.daemon = True
    timer.start()
