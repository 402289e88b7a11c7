"""`splitflash bench`."""

import math
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from splitflash.cli.options import Flags, with_model_flags
from splitflash.client import DEFAULT_URL, Client
from splitflash.errors import SetupError

app = Typer(help="Measure.", no_args_is_help=True)

JsonFile = Annotated[Path | None, Option("--json", help="Write the figures here.", metavar="FILE")]
PromptFile = Annotated[
    Path | None, Option(help="JSONL, JSON, CSV, or text with a prompt a line.", metavar="FILE")
]
PlotFile = Annotated[Path | None, Option("--plot", help="Write a chart here.", metavar="FILE")]


@app.command()
@with_model_flags
def acceptance(
    flags: Flags,
    prompts: PromptFile = None,
    num_prompts: Annotated[int | None, Option(min=1, help="Take only the first.")] = None,
    max_tokens: Annotated[int, Option(min=2, help="Of each answer.")] = 128,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    concurrency: Annotated[int, Option(min=1, help="Requests at a time.")] = 1,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Acceptance length: aggregated, disaggregated, and disaggregated without draft KV."""
    from splitflash.bench.prompts import read_prompts
    from splitflash.bench.report import Report

    config, report = flags.load(), Report(json_file, plot_file)
    texts = read_prompts(prompts)[:num_prompts]
    from splitflash.bench.acceptance import Workload, bench_acceptance

    bench_acceptance(config, Workload(texts, max_tokens, temperature, concurrency), report)


@app.command()
@with_model_flags
def transfer(
    flags: Flags,
    tokens: Annotated[
        list[int] | None,
        Option(min=1, help="A prompt length. Repeatable.", show_default="256, 1024, 4096"),
    ] = None,
    page_size: Annotated[
        list[int] | None, Option(help="Repeatable.", show_default="16, 32, 64, 128, 256")
    ] = None,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """The hand-off's rate and latency, beside a plain memory copy."""
    from splitflash.bench.report import Report

    config, report = flags.load(), Report(json_file, plot_file)
    from splitflash.bench.transfer import bench_transfer

    bench_transfer(config, tokens or [256, 1024, 4096], page_size or [16, 32, 64, 128, 256], report)


@app.command()
def serve(
    url: Annotated[
        list[str] | None,
        Option(
            help="An OpenAI server. Repeatable: ratios are to the last.",
            metavar="[NAME=]URL",
            show_default="127.0.0.1:8000",
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None, Option(help="For the --url at the same place.", metavar="KEY")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", show_default="the first that each lists")
    ] = None,
    prompts: PromptFile = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Send random prompts of this length instead.")
    ] = None,
    num_prompts: Annotated[int | None, Option(min=1, help="Take only the first.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="Of each answer.")] = 128,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Always run to that length.")] = False,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    concurrency: Annotated[
        int | None, Option(min=1, help="Requests at a time.", show_default="1")
    ] = None,
    rate: Annotated[float | None, Option(help="Poisson arrivals a second, instead.")] = None,
    rounds: Annotated[
        int | None,
        Option(min=1, help="Turns that each server takes.", show_default="up to 8, if comparing"),
    ] = None,
    long_prompt_tokens: Annotated[
        int | None, Option(min=1, help="Meanwhile, another client sends prompts of this length.")
    ] = None,
    long_prompt_pause_s: Annotated[float, Option(min=0, max=3600, help="Before each.")] = 1.0,
    first_token_limit_ms: Annotated[float, Option(min=0, help="For goodput.")] = 2000,
    gap_limit_ms: Annotated[float, Option(min=0, help="For goodput: the longest gap.")] = 200,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Latency, throughput and goodput of running servers, ours or others, which take turns."""
    from splitflash.bench.load import Prompt, random_prompt
    from splitflash.bench.prompts import read_prompts
    from splitflash.bench.report import Report
    from splitflash.bench.serve import Load, bench_serve

    if rate is not None and (concurrency or not 0 < rate < math.inf):
        raise SetupError("--rate should be above 0, and takes the place of --concurrency")
    if prompts and prompt_tokens:
        raise SetupError("--prompt-tokens takes the place of --prompts. Give one of them.")
    report, clients = Report(json_file, plot_file), _clients(url or [DEFAULT_URL], api_key or [])
    texts: list[Prompt] = [*read_prompts(prompts)[:num_prompts]]
    concurrency = concurrency or 1
    if prompt_tokens:
        texts = [random_prompt(prompt_tokens) for _ in range(num_prompts or 8 * concurrency)]
    if len(texts) < concurrency * (rounds or 1):
        raise SetupError(
            f"{len(texts)} prompts are too few for {concurrency} at a time in each round. "
            "Give more, or lower --concurrency or --rounds."
        )
    # A turn's start and end run below the load that was asked for, so turns must not be short.
    turn = 1 if concurrency == 1 and not (rate or long_prompt_tokens) else max(2 * concurrency, 16)
    rounds = rounds or max(min(len(texts) // turn, 8 if len(clients) > 1 else 1), 1)
    load = Load(
        *(model, max_tokens, ignore_eos, temperature, concurrency, rate, rounds),
        *(long_prompt_tokens, long_prompt_pause_s, first_token_limit_ms, gap_limit_ms),
    )
    bench_serve(clients, texts, load, report)


@app.command()
@with_model_flags
def kernels(
    flags: Flags,
    rows: Annotated[
        list[int] | None,
        Option(min=1, help="Tokens in a step. Repeatable.", show_default="1, 2, 4, 8, 16, 64, 512"),
    ] = None,
    context: Annotated[int, Option(min=0, help="Tokens before them.")] = 128,
    repeats: Annotated[int, Option(min=1, help="The best time counts.")] = 7,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Each op and the whole step, beside the floor from this machine's memory and arithmetic."""
    from splitflash.bench.report import Report

    config, report = flags.load(), Report(json_file, plot_file)
    from splitflash.bench.kernels import bench_kernels

    bench_kernels(config, sorted(set(rows or [1, 2, 4, 8, 16, 64, 512])), context, repeats, report)


def _clients(urls: list[str], keys: list[str]) -> dict[str, Client]:
    if len(keys) > len(urls):
        raise SetupError("there are more --api-key than --url")
    clients = {}
    for given, key in zip_longest(urls, keys):
        name, _, address = given.partition("=")
        if name in clients:
            raise SetupError(f"--url gives {name} twice")
        clients[name] = Client(address or name, key)
    return clients
