"""The life of a server: check, start, watch, drain. The router has a thread of its own."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from splitflash.cluster.deployment import Deployment, resolve
from splitflash.cluster.fleet import Fleet
from splitflash.cluster.models import Models, find_models
from splitflash.cluster.ray_instance import ray_instance
from splitflash.config.schema import Config
from splitflash.router.dispatcher import WorkerAddress
from splitflash.router.jobs import ServedModel, read_defaults
from splitflash.router.server import HttpServer

log = logging.getLogger(__name__)

_WATCH_S = 1.0  # how long a signal may wait, while Ray has the thread


def serve(config: Config) -> int:
    """Returns the exit status."""
    try:
        with _stop_on_signals(), HttpServer(config) as http:
            models = find_models(config)
            resolve(config, models)  # most refusals need neither weights nor Ray
            models.download()
            _ = models.vocabulary.compiled  # a bad tokenizer is refused before Ray starts, too
            log.info("Starting Ray")
            with ray_instance(config.cluster.ray_address):
                return _serve_on_ray(config, models, http)
    except KeyboardInterrupt:
        return 0


def served_model(config: Config, models: Models, deployment: Deployment) -> ServedModel:
    tokenizer, tools = models.tokenizer, config.router.tool_format
    return ServedModel(
        name=config.served_model_name or config.model,
        tokenizer=tokenizer,
        vocabulary=models.vocabulary,
        defaults=read_defaults(models.target.generation),
        max_prompt=deployment.max_prompt,
        max_length=deployment.max_length,
        verification=config.role("decode").speculative.verification,
        tool_format=tokenizer.tool_format if tools == "auto" else tools,
    )


def addresses(fleet: Fleet) -> list[WorkerAddress]:
    return [WorkerAddress(w.name, w.role, w.pid, w.endpoint) for w in fleet.workers]


def _serve_on_ray(config: Config, models: Models, http: HttpServer) -> int:
    with _stop_on_signals(), Fleet(config, models) as fleet:  # Ray has replaced our handlers
        model = served_model(config, models, fleet.deployment)
        http.open(model, addresses(fleet))
        _announce(fleet, model, http.url)
        try:
            while True:
                if name := fleet.ended(_WATCH_S):
                    http.lose(name)
                    if name.startswith("decode"):
                        return 1
        finally:
            log.info("Draining")
            http.drain()


def _announce(fleet: Fleet, model: ServedModel, url: str) -> None:
    for worker in fleet.workers:
        spec = fleet.deployment.engines[worker.role]
        drafter = (
            f"{spec.drafter.checkpoint.name} ({spec.limits.layout})" if spec.drafter else "none"
        )
        log.info(
            "%s: %s on %s, kernels %s, drafter: %s",
            *(worker.name, spec.dtype, spec.device, worker.kernels, drafter),
        )
    log.info("Serving %s at %s/v1", model.name, url)


@contextmanager
def _stop_on_signals() -> Iterator[None]:
    """Both raise KeyboardInterrupt. The first starts the drain, and a second cuts it short."""
    before = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
