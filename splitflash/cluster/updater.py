"""Carries out `splitflash update`: a new generation of workers takes over from the running one.

An update runs on a thread of its own, so it goes on if its client hangs up. It only says how many
workers each generation should have. The supervisor starts, replaces and drains them as ever.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from splitflash.assembly.deployment import resolve
from splitflash.assembly.next_models import check_weight_files, find_next_models
from splitflash.assembly.served_model import served_model
from splitflash.cluster.generation import Generation
from splitflash.cluster.rollout import Replicas, Step, plan_rollout
from splitflash.cluster.room import Room
from splitflash.cluster.supervisor import Supervisor
from splitflash.cluster.worker_pool import WorkerPool
from splitflash.config.changes import apply_changes, overruling_paths
from splitflash.config.load import given_settings, load_config
from splitflash.config.schema import Config, Settings
from splitflash.errors import SetupError
from splitflash.router.server import HttpServer
from splitflash.router.text.served_model import ServedModel

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1


@dataclass(frozen=True)
class _Progress:
    """Holds the body of `GET /update`."""

    generation: int = 0  # that the latest update has started, or has tried to
    state: Literal["none", "running", "succeeded", "failed"] = "none"
    step: str | None = None  # what a running update is doing
    error: str | None = None
    summary: str | None = None  # what serves after an update that has succeeded


class _ShuttingDownError(Exception):
    """The server drains, so an update must neither go on nor roll back."""


class Updater:
    """Runs one update at a time. The router's threads call `begin` and `progress`."""

    def __init__(self, supervisor: Supervisor, http: HttpServer, model: ServedModel) -> None:
        self._supervisor = supervisor
        self._http = http
        self._first_model = model
        self._progress = _Progress()
        self._lock = threading.Lock()  # so that no update's result overwrites the next one's start
        self._is_shutting_down = False
        self._expect(supervisor.current)

    def begin(self, settings: Settings, *, allow_pause: bool) -> dict[str, Any]:
        """Start an update and return its progress. Raise SetupError if its settings are refused."""
        with self._lock:
            self._supervisor.begin_update()
        try:
            changes = given_settings(load_config(flags=settings))
            config = apply_changes(self._supervisor.current.pool.config, changes, self._in_effect())
        except BaseException:
            self._supervisor.end_update()
            raise
        progress = _Progress(self._progress.generation + 1, "running", "Checking the models")
        self._progress = progress
        log.info("Update %d begins, with %s", progress.generation, ", ".join(changes) or "no flags")
        arguments = (config, changes, allow_pause)
        threading.Thread(target=self._run, args=arguments, name="update", daemon=True).start()
        return asdict(progress)

    def progress(self) -> dict[str, Any]:
        return asdict(self._progress)

    def stop(self) -> None:
        """Change no more workers. A signal handler may call this."""
        self._is_shutting_down = True

    def _in_effect(self) -> Settings:
        return {
            "served_model_name": self._first_model.name,
            "device": self._supervisor.current.pool.placement.device,
            "prefill.replicas": self._supervisor.topology["prefill"],
            "decode.replicas": self._supervisor.topology["decode"],
        }

    def _run(self, config: Config, changes: Settings, allow_pause: bool) -> None:
        number = self._progress.generation
        try:
            summary = self._update(config, changes, allow_pause)
            log.info("Update %d has succeeded. %s", number, summary)
            result = _Progress(number, "succeeded", summary=summary)
        # A panic in a Rust library is no Exception, and must end the update too.
        except BaseException as error:
            if self._is_shutting_down:
                log.info("Update %d is abandoned, since the server shuts down", number)
                result = _Progress(number, "failed", error="the server is shutting down")
            else:
                is_unforeseen = not isinstance(error, SetupError)
                log.error("Update %d has failed: %s", number, error, exc_info=is_unforeseen)
                result = _Progress(number, "failed", error=str(error))
        # Whoever sees the result may ask for the next change at once, so the update ends first.
        with self._lock:
            self._supervisor.end_update()
            self._progress = result

    def _update(self, config: Config, changes: Settings, allow_pause: bool) -> str:
        """Replace the workers, and return a summary. If that fails, bring the old ones back."""
        supervisor = self._supervisor
        old = supervisor.current
        try:
            pool = self._prepare_pool(config, changes)
            room = Room(old.pool, pool, supervisor.topology)
            start = Step(old=supervisor.topology, new=Replicas())
            steps = plan_rollout(start, supervisor.topology, room.fits, allow_pause=allow_pause)
            self._report("Fetching the weights")
            pool.models.download()
            check_weight_files(pool.models)
        except SetupError as error:
            raise SetupError(f"{_sentence(error)} No worker was changed.") from None

        new = supervisor.call(lambda: supervisor.add_generation(pool))
        try:
            # The plan does not count the workers that an earlier `scale` has left draining.
            self._wait_until(lambda: not old.has_surplus)
            self._roll(old, new, steps)
        except Exception as error:
            self._check_not_shutting_down()
            is_unforeseen = not isinstance(error, SetupError)
            log.warning("The update is rolled back: %s", error, exc_info=is_unforeseen)
            raise SetupError(f"{_sentence(error)} {self._roll_back(old, new, room)}") from None
        return self._summarize(old.pool, pool, changes)

    def _prepare_pool(self, config: Config, changes: Settings) -> WorkerPool:
        """Make every refusal that needs no weights, and return a pool that has no worker yet."""
        running = self._supervisor.current.pool
        models = find_next_models(config, running.models, changes)
        served_model(config, models, resolve(config, models, running.placement.device))
        return running.successor(config, models, self._progress.generation)

    def _roll_back(self, old: Generation, new: Generation, room: Room) -> str:
        """Return to the old generation in the way that the update came. Say what serves then."""
        supervisor = self._supervisor
        start = Step(old=new.serving, new=old.wanted)
        try:
            steps = plan_rollout(start, supervisor.topology, room.fits_in_reverse, allow_pause=True)
            # The first step stops the supervisor from retrying the worker that has failed.
            self._roll(new, old, [start, *steps])
        except SetupError as error:
            survivor, other = old, new
            if new.serving["decode"] and not old.serving["decode"]:
                survivor, other = new, old
            self._make_current(survivor)
            self._set_wanted(other, survivor, Step(old=Replicas(), new=supervisor.topology))
            which = "old" if survivor is old else "new"
            return (
                f"The old workers could not all be brought back: {_sentence(error)} The server "
                f"goes on with the {which} settings, and keeps trying to start the missing workers."
            )
        return "The old deployment is serving."

    def _roll(self, source: Generation, target: Generation, steps: list[Step]) -> None:
        """Take each step, in which `old` counts the workers of `source`, and `new` of `target`."""
        for step in steps:
            self._check_not_shutting_down()
            if added := step.new - target.wanted:
                self._report(f"Starting {_describe(added, target)}")
            elif retired := source.serving - step.old:
                self._report(f"Draining {_describe(retired, source)}")
            if step.new and not target.pool.first_workers:
                self._start_first_workers(source, target, step.new)
            self._take_step(source, target, step)
        target.pool.end_succession()

    def _start_first_workers(
        self, source: Generation, target: Generation, replicas: Replicas
    ) -> None:
        """Start a generation's first workers together, and test them before they get a request."""
        pool = target.pool
        try:
            pool.start([role for role in pool.config.roles for _ in range(replicas[role])])
            pool.check_first_answer()
            self._check_not_shutting_down()
        except Exception:
            pool.close()
            raise
        self._expect(source, target)
        silent = [each.name for each in pool.first_workers if not self._http.add_worker(each)]
        self._supervisor.call(target.adopt_first_workers)
        if silent:
            raise SetupError(f"{silent[0]} did not answer the router")

    def _take_step(self, source: Generation, target: Generation, step: Step) -> None:
        def is_done() -> bool:
            if not step.old["decode"] and target.serving["decode"]:
                self._make_current(target)
            if error := target.error:
                raise SetupError(error)
            # `source` may lack workers. If its files have been replaced, none can start again.
            return target.is_as_wanted and not source.has_surplus

        self._set_wanted(source, target, step)
        self._wait_until(is_done)
        if self._supervisor.current is target:
            # On a GPU, the longest prompt is known only once a worker of each role has loaded.
            self._publish_model(target.pool)

    def _set_wanted(self, source: Generation, target: Generation, step: Step) -> None:
        def set_wanted() -> None:
            source.set_wanted(step.old)
            target.set_wanted(step.new)

        # The router has to know of this before a worker drains, to keep those that answers need.
        if step.old["decode"]:
            self._expect(source, target)
        else:
            self._expect(target)
        self._supervisor.call(set_wanted)

    def _expect(self, *generations: Generation) -> None:
        self._http.expect_workers([each.pool.profile("decode") for each in generations])

    def _make_current(self, generation: Generation) -> None:
        if self._supervisor.current is not generation:
            self._publish_model(generation.pool)
            self._supervisor.current = generation

    def _publish_model(self, pool: WorkerPool) -> None:
        """Give the router a generation's limits and sampling defaults, under the name it has."""
        model = served_model(pool.config, pool.models, pool.deployment)
        # The new tokenizer is equal, and the first has been compiled for grammars already.
        first = self._first_model
        self._http.replace_model(
            replace(model, name=first.name, tokenizer=first.tokenizer, vocabulary=first.vocabulary)
        )

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Every start has its deadline and every answer its length, so this needs no timeout."""
        while not condition():
            self._check_not_shutting_down()
            time.sleep(_POLL_INTERVAL_S)

    def _check_not_shutting_down(self) -> None:
        if self._is_shutting_down:
            raise _ShuttingDownError

    def _report(self, step: str) -> None:
        log.info("Update %d: %s", self._progress.generation, step)
        self._progress = replace(self._progress, step=step)

    def _summarize(self, old: WorkerPool, new: WorkerPool, changes: Settings) -> str:
        is_same = old.profile("decode").weights == new.profile("decode").weights
        weights = "the same weights as before" if is_same else "new weights"
        drafter = served_model(new.config, new.models, new.deployment).drafter
        drafting = f"the drafter {drafter.model or drafter.method}" if drafter else "no drafter"
        summary = f"The server runs {new.config.model}, with {weights} and {drafting}."
        if new.config.model != self._first_model.name:
            summary += f" Its name in the API is still {self._first_model.name}."
        if paths := overruling_paths(new.config, changes):
            summary += f" A role's own setting wins, and these have stayed: {', '.join(paths)}."
        return " ".join([summary, *new.deployment.notes])


def _describe(replicas: Replicas, generation: Generation) -> str:
    counts = " and ".join(f"{count} {role}" for role, count in replicas.items())
    workers = "worker" if replicas.total() == 1 else "workers"
    return f"{counts} {workers} of generation {generation.pool.generation}"


def _sentence(error: Exception) -> str:
    return str(error).rstrip().removesuffix(".") + "."
