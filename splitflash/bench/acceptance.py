"""This benchmark measures whether the hand-off loses acceptance.

The same prompts go through three real deployments: aggregated, disaggregated, and disaggregated
without the transfer of draft KV.
"""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.served_model import served_model
from splitflash.bench.prompts import Chat
from splitflash.bench.report import Report, Run
from splitflash.cluster.ray_instance import ray_instance
from splitflash.cluster.worker_pool import WorkerPool
from splitflash.config.load import override
from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.protocol.requests import GenerationRequest
from splitflash.router.text.chat_prompt import render_chat_prompt
from splitflash.router.text.jobs import make_jobs
from splitflash.router.text.output_processor import ChoiceState
from splitflash.router.text.served_model import ServedModel
from splitflash.wire import Keys

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_SETTINGS = {"speculative.adaptive": False, "speculative.verification": "rejection"}
_SETTINGS_BY_RUN: dict[str, dict[str, Any]] = {
    "aggregated": {"prefill.replicas": 0},
    "disaggregated": {"prefill.replicas": 1},
    "disaggregated-no-draft-kv": {"prefill.replicas": 1, "transfer.draft_kv": "off"},
}
_COLUMNS = {
    "Run": "{name}",
    "Acceptance": "{acceptance_length:.3f}",
    "Tokens": "{tokens}",
    "Steps": "{steps}",
    "Tokens/s": "{tokens_per_s:.1f}",
    "Fallbacks": "{fallbacks}",
}


@dataclass(frozen=True)
class Workload:
    """Says what every run generates, and how many of its prompts are open at a time."""

    prompts: list[str | Chat]
    max_tokens: int
    temperature: float
    concurrency: int


def bench_acceptance(config: Config, workload: Workload, report: Report) -> None:
    """Start each deployment in turn, run the workload on it, and report all three."""
    configs = {}
    for name, settings in _SETTINGS_BY_RUN.items():
        settings = settings | {"router.max_queue": workload.concurrency}
        configs[name] = override(config, settings, _DEFAULT_SETTINGS)
    models = find_models(configs["disaggregated"])
    if "decode" not in models.drafters:
        raise SetupError(
            "there is no acceptance to measure without a drafter. Name one with --draft."
        )
    # The jobs are made first, so that a prompt that cannot be served is refused before a download.
    choices_by_run = {}
    for name, run_config in configs.items():
        model = served_model(run_config, models, resolve(run_config, models))
        choices_by_run[name] = _make_choices(model, workload)
    models.download()

    runs = []
    keys = Keys.generate()
    with ray_instance(config.cluster.ray_address), Progress(console=Console(stderr=True)) as bar:
        for name, run_config in configs.items():
            task = bar.add_task(name, total=len(workload.prompts))
            with WorkerPool(run_config, models, keys) as worker_pool:
                measuring = _measure(
                    run_config,
                    keys,
                    workers=worker_pool.first_workers,
                    choices=choices_by_run[name],
                    concurrency=workload.concurrency,
                    on_finished=partial(bar.advance, task),
                )
                runs.append({"name": name} | asyncio.run(measuring))
    method = vars(workload) | {"model": config.model, "prompts": len(workload.prompts)}
    report.show(runs, _COLUMNS, method, partial(_plot, runs))


def _make_choices(model: ServedModel, workload: Workload) -> list[ChoiceState]:
    """Make a job for each prompt, with the state that will gather its output."""
    choices = []
    for index, prompt in enumerate(workload.prompts):
        try:
            prompt_token_ids = _encode(model, prompt)
            num_tokens_left = max(1, model.max_model_len - len(prompt_token_ids))
            body = GenerationRequest(
                max_tokens=min(workload.max_tokens, num_tokens_left),
                temperature=workload.temperature,
                seed=index,
            )
            (job,) = make_jobs(model, "bench", [prompt_token_ids], body)
        except ApiError as error:
            raise SetupError(f"prompt {index + 1}: {error}") from None
        choices.append(ChoiceState(index, job, body, model.tokenizer))
    return choices


def _encode(model: ServedModel, prompt: str | Chat) -> list[int]:
    """Return the tokens of a chat as the server would render it, or of text as a user's turn."""
    if isinstance(prompt, str):
        if not model.tokenizer.can_chat:
            return model.encode_prompt(prompt, add_special_tokens=True)
        prompt = {"messages": [{"role": "user", "content": prompt}]}
    body = parse_body(json.dumps(prompt).encode(), ChatRequest)
    text = render_chat_prompt(model.tokenizer, body)
    return model.encode_prompt(text, add_special_tokens=False)


async def _measure(
    config: Config,
    keys: Keys,
    *,
    workers: list[WorkerAddress],
    choices: list[ChoiceState],
    concurrency: int,
    on_finished: Callable[[], None],
) -> Run:
    """Run every choice's job on the workers, and return the run's figures."""
    lost_workers: list[str] = []
    dispatcher = Dispatcher(config, keys, on_gone=lost_workers.append)
    unstarted = iter(choices)

    async def run_client() -> None:
        for choice in unstarted:
            collector = dispatcher.submit([choice.job])
            while not choice.output.finish_reason:
                for job_output in await collector.get():
                    choice.update(job_output)
            on_finished()

    try:
        for worker in workers:
            await dispatcher.connect(worker)
        started_at = time.perf_counter()
        clients = asyncio.gather(*(run_client() for _ in range(concurrency)))
        while not clients.done():
            # Nothing replaces a lost worker here, so its jobs would wait for minutes.
            if lost_workers:
                raise SetupError(f"{lost_workers[0]} was lost during the benchmark")
            await asyncio.wait([clients], timeout=1)
        clients.result()
        elapsed_s = time.perf_counter() - started_at
    finally:
        await dispatcher.disconnect()

    num_steps = sum(len(choice.num_tokens_per_step) for choice in choices)
    num_decoded_tokens = sum(sum(choice.num_tokens_per_step) for choice in choices)
    num_tokens = sum(len(choice.output.token_ids) for choice in choices)
    return {
        "acceptance_length": num_decoded_tokens / max(1, num_steps),
        "tokens_per_s": num_tokens / elapsed_s,
        "tokens": num_tokens,
        "steps": num_steps,
        "target_bytes": sum(choice.prefill_stats.target_bytes for choice in choices),
        "draft_bytes": sum(choice.prefill_stats.draft_bytes for choice in choices),
        "transfer_s": sum(choice.prefill_stats.transfer_s for choice in choices),
        "fallbacks": sum(worker.status.fallbacks for worker in dispatcher.workers),
    }


def _plot(runs: list[Run], figure: "Figure") -> None:
    panels = (
        ("acceptance_length", "Acceptance length", "%.3f"),
        ("tokens_per_s", "Tokens/s", "%.1f"),
    )
    bottom_up = runs[::-1]  # Horizontal bars are drawn from the bottom.
    names = [run["name"] for run in bottom_up]
    all_axes = figure.subplots(1, 2, sharey=True)
    for axes, (key, title, label_format) in zip(all_axes, panels, strict=True):
        bars = axes.barh(names, [run[key] for run in bottom_up])
        axes.bar_label(bars, fmt=label_format, padding=3)
        axes.set_title(title)
        axes.margins(x=0.2)
