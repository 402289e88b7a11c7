"""Latency and throughput of OpenAI servers, which take turns at the same prompts."""

import logging
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.progress import track

from splitflash.bench.load import Exchange, Prompt, Target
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
    "p99 ": "{gap_p99_ms:.1f}",
    "Token, ms": "{token_p50_ms:.1f}",
    "Good/s": "{goodput_per_s:.2f}",
    "Failed": "{failed}",
}


@dataclass(frozen=True)
class Load:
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

    def is_good(self, exchange: Exchange) -> bool:
        in_time = exchange.first_token_s * 1e3 <= self.first_token_limit_ms
        return in_time and max(exchange.gaps_s, default=0) * 1e3 <= self.gap_limit_ms


@dataclass
class _Tally:
    answered: list[Exchange] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    long_prompts: int = 0
    seconds: float = 0.0

    @property
    def first_tokens_ms(self) -> list[float]:
        return [exchange.first_token_s * 1e3 for exchange in self.answered]

    @property
    def gaps_ms(self) -> list[float]:
        return [gap * 1e3 for exchange in self.answered for gap in exchange.gaps_s] or [0.0]


def bench_serve(
    clients: dict[str, Client], prompts: list[Prompt], load: Load, report: Report
) -> None:
    """Each server sees each prompt once, so that none gains from having cached it."""
    fields = {"max_tokens": load.max_tokens, "temperature": load.temperature}
    fields |= {"ignore_eos": True} if load.ignore_eos else {}
    targets = {name: Target(client, load.model, fields) for name, client in clients.items()}
    for name, target in targets.items():
        if error := target.ask("Hello." if isinstance(prompts[0], str) else [100]).error:
            raise SetupError(f"{name} refuses a first request: {error}")

    tallies, rounds = {name: _Tally() for name in targets}, load.rounds
    turns = [(n, name) for n in range(rounds) for name in list(targets)[:: -1 if n % 2 else 1]]
    for n, name in track(turns, "Turns", console=Console(stderr=True), auto_refresh=False):
        _take_turn(targets[name], prompts[n::rounds], load, n, tallies[name])

    for name, tally in tallies.items():
        if not tally.answered:
            raise SetupError(f"{name} answered no request: {tally.errors[0]}")
        if tally.errors:
            log.warning("%s failed %d requests: %s", name, len(tally.errors), tally.errors[0])
        if not all(exchange.counted for exchange in tally.answered):
            log.warning("%s reports no usage, so each of its chunks counts as one token", name)
        if load.long_prompt_tokens and not tally.long_prompts:
            log.warning("%s's turns ended before a long prompt was due. Send more prompts.", name)
    runs: list[Run] = [
        {"name": name, "url": clients[name].url, "model": targets[name].model}
        | _figures(tally, load)
        for name, tally in tallies.items()
    ]
    for run in runs:
        run["ratio"] = run["tokens_per_s"] / runs[-1]["tokens_per_s"]
    method = asdict(load) | {"prompts": len(prompts)}
    report.show(runs, _COLUMNS, method, partial(_draw, runs, tallies))


def _take_turn(target: Target, prompts: list[Prompt], load: Load, seed: int, tally: _Tally) -> None:
    with target.long_prompts(load.long_prompt_tokens, load.long_prompt_pause_s) as others:
        started = time.perf_counter()
        if load.rate:
            exchanges = target.ask_at_random(prompts, load.rate, seed)
        else:
            exchanges = target.ask_at_once(prompts, load.concurrency)
        tally.seconds += time.perf_counter() - started
    tally.answered += [exchange for exchange in exchanges if not exchange.error]
    tally.errors += [exchange.error for exchange in exchanges + others if exchange.error]
    tally.long_prompts += len(others)


def _figures(tally: _Tally, load: Load) -> Run:
    answered, seconds = tally.answered, tally.seconds
    tokens, prompt_tokens = sum(e.tokens for e in answered), sum(e.prompt_tokens for e in answered)
    latencies = {"first_token": tally.first_tokens_ms, "gap": tally.gaps_ms}
    latencies["token"] = [exchange.token_s * 1e3 for exchange in answered]
    return {
        "requests": len(answered),
        "failed": len(tally.errors),
        "long_prompts": tally.long_prompts,
        "seconds": seconds,
        "tokens": tokens,
        "tokens_per_s": tokens / seconds,
        "prompt_tokens": prompt_tokens,
        "prefill_tokens_per_s": prompt_tokens / sum(e.first_token_s for e in answered),
        "goodput_per_s": sum(map(load.is_good, answered)) / seconds,
    } | {
        f"{name}_p{rank}_ms": float(np.percentile(values, rank))
        for name, values in latencies.items()
        for rank in (50, 99)
    }


def _draw(runs: list[Run], tallies: dict[str, _Tally], figure: "Figure") -> None:
    rates, firsts, gaps = figure.subplots(1, 3)
    for run, tally in zip(runs, tallies.values(), strict=True):
        rates.bar_label(rates.barh(run["name"], run["tokens_per_s"]), fmt="%.1f", padding=3)
        firsts.ecdf(tally.first_tokens_ms)
        gaps.ecdf(tally.gaps_ms)
    rates.invert_yaxis()
    rates.margins(x=0.25)
    rates.set(title="Tokens/s")
    firsts.set(title="First token, ms", xlim=(0, None), ylabel="Share at or below")
    gaps.set(title="Gap, ms", xlim=(0, 1.2 * max(run["gap_p99_ms"] for run in runs) or None))
