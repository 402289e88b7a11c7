"""Does the hand-off lose acceptance? The same prompts go through three real deployments."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.bench.report import Report, Run
from splitflash.cluster.fleet import Fleet
from splitflash.cluster.ray_instance import ray_instance
from splitflash.cluster.serve import served_model
from splitflash.config.load import override
from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.messages import Job
from splitflash.router.api.errors import ApiError
from splitflash.router.api.jobs import ServedModel, make_jobs
from splitflash.router.api.schema import Generation
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.text.answer import Answer
from splitflash.wire import Keys

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULTS = {"speculative.adaptive": False, "speculative.verification": "rejection"}
_CASES: dict[str, dict[str, Any]] = {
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
    prompts: list[str]
    max_tokens: int
    temperature: float
    concurrency: int


def bench_acceptance(config: Config, workload: Workload, report: Report) -> None:
    room = {"router.max_queue": workload.concurrency}
    cases = {name: override(config, case | room, _DEFAULTS) for name, case in _CASES.items()}
    models = find_models(cases["disaggregated"])
    if "decode" not in models.drafters:
        raise SetupError(
            "there is no acceptance to measure without a drafter. Name one with --draft."
        )
    jobs = {
        name: _jobs(served_model(case, models, resolve(case, models)), workload)
        for name, case in cases.items()
    }
    models.download()

    runs, keys = [], Keys.generate()
    with ray_instance(config.cluster.ray_address), Progress(console=Console(stderr=True)) as bar:
        for name, case in cases.items():
            advance = partial(bar.advance, bar.add_task(name, total=len(workload.prompts)))
            with Fleet(case, models, keys) as fleet:
                answers = [Answer(job, models.tokenizer, Generation()) for job in jobs[name]]
                figures = asyncio.run(
                    _measure(case, keys, fleet, answers, workload.concurrency, advance)
                )
                runs.append({"name": name} | figures)
    method = vars(workload) | {"model": config.model, "prompts": len(workload.prompts)}
    report.show(runs, _COLUMNS, method, partial(_draw, runs))


def _jobs(model: ServedModel, workload: Workload) -> list[Job]:
    jobs = []
    for index, text in enumerate(workload.prompts):
        try:
            if chats := model.tokenizer.can_chat:
                chat = [{"role": "user", "content": text}]
                text = model.tokenizer.render_chat(chat, {}, add_generation_prompt=True)
            prompt = model.encode(text, add_special_tokens=not chats)
            room = max(1, model.max_length - len(prompt))
            options = Generation(
                max_tokens=min(workload.max_tokens, room),
                temperature=workload.temperature,
                seed=index,
            )
            jobs += make_jobs(model, "bench", [prompt], options)
        except ApiError as error:
            raise SetupError(f"prompt {index + 1}: {error}") from None
    return jobs


async def _measure(
    config: Config,
    keys: Keys,
    fleet: Fleet,
    answers: list[Answer],
    concurrency: int,
    advance: Callable[[], None],
) -> Run:
    lost: list[str] = []
    dispatcher, queue = Dispatcher(config, keys, on_gone=lost.append), iter(answers)

    async def client() -> None:
        for answer in queue:
            ticket = dispatcher.submit([answer.job])
            while not answer.whole.finish_reason:
                for output in await ticket.outputs():
                    answer.take(output)
            advance()

    try:
        for worker in fleet.first_workers:
            await dispatcher.connect(worker)
        started = time.perf_counter()
        clients = asyncio.gather(*(client() for _ in range(concurrency)))
        while not (await asyncio.wait([clients], timeout=1))[0]:
            if lost:
                raise SetupError(f"{lost[0]} was lost during the benchmark")
        clients.result()
        seconds = time.perf_counter() - started
    finally:
        await dispatcher.disconnect()
    steps = [count for answer in answers for count in answer.accepted_per_step]
    tokens = sum(len(answer.whole.token_ids) for answer in answers)
    return {
        "acceptance_length": sum(steps) / max(1, len(steps)),
        "tokens_per_s": tokens / seconds,
        "tokens": tokens,
        "steps": len(steps),
        "target_bytes": sum(answer.prefill_stats.target_bytes for answer in answers),
        "draft_bytes": sum(answer.prefill_stats.draft_bytes for answer in answers),
        "transfer_s": sum(answer.prefill_stats.transfer_s for answer in answers),
        "fallbacks": sum(link.status.fallbacks for link in dispatcher.links),
    }


def _draw(runs: list[Run], figure: "Figure") -> None:
    panels = (
        ("acceptance_length", "Acceptance length", "%.3f"),
        ("tokens_per_s", "Tokens/s", "%.1f"),
    )
    for axes, (key, title, label) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        bars = axes.barh([run["name"] for run in runs][::-1], [run[key] for run in runs][::-1])
        axes.bar_label(bars, fmt=label, padding=3)
        axes.set_title(title)
        axes.margins(x=0.2)
