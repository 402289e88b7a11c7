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
from splitflash.router.jobs import ServedModel
from splitflash.router.server import HttpServer
from splitflash.router.text import Tokenizer

log = logging.getLogger(__name__)

_WATCH_S = 1.0  # how long a signal may wait, while Ray has the thread


def serve(config: Config) -> int:
    """Returns the exit status."""
    try:
        with _stop_on_signals(), HttpServer(config) as http:
            models = find_models(config)
            resolve(config, models)  # most refusals need neither weights nor Ray
            tokenizer = Tokenizer(models.target.checkpoint.tokenizer_folder())
            models.download_weights()
            log.info("Starting Ray and the workers")
            with ray_instance(config.cluster.ray_address):
                return _serve_on_ray(config, models, tokenizer, http)
    except KeyboardInterrupt:
        return 0


def served_model(
    config: Config, models: Models, tokenizer: Tokenizer, deployment: Deployment
) -> ServedModel:
    return ServedModel(
        name=config.served_model_name or config.model,
        tokenizer=tokenizer,
        vocab_size=models.target.architecture.vocab_size,
        eos_token_ids=models.target.eos_token_ids or tokenizer.eos_token_ids,
        max_prompt=deployment.max_prompt,
        max_length=deployment.max_length,
        verification=config.role("decode").speculative.verification,
    )


def addresses(fleet: Fleet) -> list[WorkerAddress]:
    return [WorkerAddress(w.name, w.role, w.pid, w.endpoint) for w in fleet.workers]


def _serve_on_ray(config: Config, models: Models, tokenizer: Tokenizer, http: HttpServer) -> int:
    with _stop_on_signals(), Fleet(config, models) as fleet:  # Ray has replaced our handlers
        model = served_model(config, models, tokenizer, fleet.deployment)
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
