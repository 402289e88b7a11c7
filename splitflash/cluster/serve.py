"""The life of a server: check, start, supervise, drain. The router has a thread of its own."""

import logging
import os
import threading

from splitflash.assembly.deployment import Deployment, resolve
from splitflash.assembly.models import Models, find_models
from splitflash.cluster.fleet import Fleet
from splitflash.cluster.ray_instance import ray_instance
from splitflash.cluster.supervisor import Events, Supervisor
from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.router.api.jobs import ServedModel, read_defaults
from splitflash.router.server import HttpServer
from splitflash.signals import first_signal_calls
from splitflash.wire import Keys

log = logging.getLogger(__name__)

_EXIT_TIMEOUT_S = 10


def serve(config: Config) -> int:
    """Returns the exit status. A signal before it serves, or a second, is a KeyboardInterrupt."""
    keys, events = Keys.generate(), Events()
    with HttpServer(config, keys, on_gone=events.put) as http:
        models = find_models(config)
        planned = resolve(config, models)  # most refusals need neither weights nor Ray
        served_model(config, models, planned)
        models.download()
        _ = models.vocabulary.compiled
        log.info("Starting Ray")
        with ray_instance(config.cluster.ray_address), Fleet(config, models, keys) as fleet:
            for worker in fleet.first_workers:
                if not http.add_worker(worker):
                    raise SetupError(
                        f"{worker.name} does not answer at {worker.endpoint}. Open the workers' "
                        "ports to this host: cluster.port_range fixes them."
                    )
            model = served_model(config, models, fleet.deployment)
            supervisor = Supervisor(config, fleet, http, events)

            def drain() -> None:
                events.put(lambda: log.info("Draining"))
                http.close(config.cluster.drain_timeout_s)

            with first_signal_calls(drain):
                http.open(model, supervisor)
                log.info("Serving %s at %s/v1", model.name, http.url)
                status = 0
                try:
                    status = 0 if supervisor.run() else 1
                finally:
                    http.close(grace_s=0)
                    _exit_soon(status)
                return status


def _exit_soon(status: int) -> None:
    """Leaving Ray can block if Ray has died. Its processes, and our workers, end with us anyway."""
    timer = threading.Timer(_EXIT_TIMEOUT_S, os._exit, [status])
    timer.daemon = True
    timer.start()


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
