"""Measures latency and throughput of OpenAI-compatible servers, for `splitflash bench serve`.

The prompts are split into rounds, and in each round every server takes a turn. A slow minute of the
machine then costs all servers alike.
"""

import logging
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.progress import track

from splitflash.bench.load_generator import LoadGenerator, Prompt, RequestResult
from splitflash.bench.report import Report, Run
from splitflash.client import Client
from splitflash.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_COLUMNS = {
    "Server": "{name}",
    "Tokens/s": "{tokens_per_s:.1f}",
    "Ratio": "{ratio:.2f}",
    "First, ms": "{first_token_p50_ms:.0f}",
    "p99": "{first_token_p99_ms:.0f}",
    "Gap, ms": "{gap_p50_ms:.1f}",
    "p99 ": "{gap_p99_ms:.1f}",  # the space makes it another key than the first p99
    "Token, ms": "{token_p50_ms:.1f}",
    "Good/s": "{goodput_per_s:.2f}",
    "Failed": "{failed}",
}


@dataclass(frozen=True)
class LoadSettings:
    """Holds the flags of `bench serve`. The field names are also keys of its JSON file."""

    model: str | None
    max_tokens: int
    ignore_eos: bool
    temperature: float
    concurrency: int
    rate: float | None  # requests a second, in place of a fixed concurrency
    rounds: int
    long_prompt_tokens: int | None
    long_prompt_pause_s: float
    first_token_limit_ms: float
    gap_limit_ms: float
    silence_limit_s: float

    def meets_latency_limits(self, result: RequestResult) -> bool:
        """Return whether a request counts towards goodput."""
        first_token_ms = result.time_to_first_token_s * 1e3
        longest_gap_ms = max(result.gaps_s, default=0) * 1e3
        return first_token_ms <= self.first_token_limit_ms and longest_gap_ms <= self.gap_limit_ms


@dataclass
class _ServerResults:
    """Accumulates one server's results over all its turns."""

    succeeded: list[RequestResult] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    num_long_prompts: int = 0
    elapsed_s: float = 0.0

    @property
    def first_token_times_ms(self) -> list[float]:
        return [result.time_to_first_token_s * 1e3 for result in self.succeeded]

    @property
    def gaps_ms(self) -> list[float]:
        """Return all gaps between chunks, or one gap of 0 if every answer was a single chunk."""
        gaps_ms = []
        for result in self.succeeded:
            gaps_ms += [gap_s * 1e3 for gap_s in result.gaps_s]
        return gaps_ms or [0.0]


def bench_serve(
    clients: dict[str, Client], prompts: list[Prompt], settings: LoadSettings, report: Report
) -> None:
    """Measure the named servers. Each sees each prompt once, so that none gains from its cache."""
    fields: dict[str, Any] = {
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
    }
    if settings.ignore_eos:  # this is no field of OpenAI's, so it is sent only if asked for
        fields["ignore_eos"] = True
    generators = {
        name: LoadGenerator(client, settings.model, fields, settings.silence_limit_s)
        for name, client in clients.items()
    }

    warm_up_prompt: Prompt = [100] if isinstance(prompts[0], list) else "Hello."
    for name, generator in generators.items():
        if error := generator.send(warm_up_prompt).error:
            raise SetupError(f"{name} refuses a first request: {error}")

    results = {name: _ServerResults() for name in clients}
    turns = _order_turns(list(clients), settings.rounds)
    for round_index, name in track(
        turns, "Turns", console=Console(stderr=True), auto_refresh=False
    ):
        its_prompts = prompts[round_index :: settings.rounds]
        _take_turn(generators[name], its_prompts, settings, round_index, results[name])

    runs: list[Run] = []
    for name, client in clients.items():
        _check_results(name, results[name], settings)
        server = {"name": name, "url": client.url, "model": generators[name].model}
        runs.append(server | _summarize(results[name], settings))
    for run in runs:
        run["ratio"] = run["tokens_per_s"] / runs[-1]["tokens_per_s"]
    method = asdict(settings) | {"prompts": len(prompts)}
    report.show(runs, _COLUMNS, method, partial(_draw, runs, results))


def _order_turns(names: list[str], num_rounds: int) -> list[tuple[int, str]]:
    """Return each turn's round and server. Odd rounds run backwards, so none is always first."""
    turns = []
    for round_index in range(num_rounds):
        order = names[::-1] if round_index % 2 else names
        turns += [(round_index, name) for name in order]
    return turns


def _take_turn(
    generator: LoadGenerator,
    prompts: list[Prompt],
    settings: LoadSettings,
    seed: int,
    totals: _ServerResults,
) -> None:
    """Send the prompts to one server, and add what happened to its `totals`."""
    with generator.long_prompts_in_background(
        settings.long_prompt_tokens, settings.long_prompt_pause_s
    ) as long_prompt_results:
        started_at = time.perf_counter()
        if settings.rate:
            results = generator.send_at_rate(prompts, settings.rate, seed)
        else:
            results = generator.send_concurrently(prompts, settings.concurrency)
        totals.elapsed_s += time.perf_counter() - started_at
    totals.succeeded += [result for result in results if not result.error]
    totals.errors += [result.error for result in results + long_prompt_results if result.error]
    totals.num_long_prompts += len(long_prompt_results)


def _check_results(name: str, results: _ServerResults, settings: LoadSettings) -> None:
    """Raise SetupError if there is nothing to report, and warn of what weakens the figures."""
    if not results.succeeded:
        raise SetupError(f"{name} answered no request: {results.errors[0]}")
    if results.errors:
        log.warning("%s failed %d requests: %s", name, len(results.errors), results.errors[0])
    if not all(result.has_usage for result in results.succeeded):
        log.warning("%s reports no usage, so each of its chunks counts as one token", name)
    if settings.long_prompt_tokens and not results.num_long_prompts:
        log.warning("%s's turns ended before a long prompt was due. Send more prompts.", name)


def _summarize(results: _ServerResults, settings: LoadSettings) -> Run:
    succeeded = results.succeeded
    num_output_tokens = sum(result.num_output_tokens for result in succeeded)
    num_prompt_tokens = sum(result.num_prompt_tokens for result in succeeded)
    prefill_s = sum(result.time_to_first_token_s for result in succeeded)
    num_within_limits = sum(settings.meets_latency_limits(result) for result in succeeded)
    run: Run = {
        "requests": len(succeeded),
        "failed": len(results.errors),
        "long_prompts": results.num_long_prompts,
        "seconds": results.elapsed_s,
        "tokens": num_output_tokens,
        "tokens_per_s": num_output_tokens / results.elapsed_s,
        "prompt_tokens": num_prompt_tokens,
        "prefill_tokens_per_s": num_prompt_tokens / prefill_s,
        "goodput_per_s": num_within_limits / results.elapsed_s,
    }
    latencies_ms = {
        "first_token": results.first_token_times_ms,
        "gap": results.gaps_ms,
        "token": [result.time_per_output_token_s * 1e3 for result in succeeded],
    }
    for name, values in latencies_ms.items():
        for percentile in (50, 99):
            run[f"{name}_p{percentile}_ms"] = float(np.percentile(values, percentile))
    return run


def _draw(runs: list[Run], results: dict[str, _ServerResults], figure: "Figure") -> None:
    """Draw each server's throughput, and the distributions of its two latencies."""
    rate_axes, first_token_axes, gap_axes = figure.subplots(1, 3)
    for row, run in enumerate(runs):
        bar = rate_axes.barh(row, run["tokens_per_s"])
        rate_axes.bar_label(bar, fmt="%.1f", padding=3)
        first_token_axes.ecdf(results[run["name"]].first_token_times_ms)
        gap_axes.ecdf(results[run["name"]].gaps_ms)
    # matplotlib would take a name with two dollar signs for a formula.
    rate_axes.set_yticks(range(len(runs)), [run["name"] for run in runs], parse_math=False)
    rate_axes.invert_yaxis()
    rate_axes.margins(x=0.25)
    rate_axes.set(title="Tokens/s")
    first_token_axes.set(title="First token, ms", xlim=(0, None), ylabel="Share at or below")
    # The axis ends near the p99, since one long gap would squeeze all the others together.
    largest_p99_ms = max(run["gap_p99_ms"] for run in runs)
    gap_axes.set(title="Gap, ms", xlim=(0, 1.2 * largest_p99_ms if largest_p99_ms else None))
