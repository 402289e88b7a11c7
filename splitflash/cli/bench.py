"""Declares the `splitflash bench` commands, and checks their flags.

Each command imports its benchmark only after the flags have been checked, because importing torch
or Ray takes seconds.
"""

import math
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from splitflash.bench.load_generator import MAX_SILENCE_S, Prompt, random_prompt
from splitflash.bench.prompts import PROMPT_FILE_HELP, read_prompts_or_chats
from splitflash.bench.report import Report
from splitflash.cli.options import Flags, add_model_command
from splitflash.client import DEFAULT_URL, Client
from splitflash.errors import SetupError

app = Typer(
    help="Measure acceptance, the hand-off, running servers or kernels.", no_args_is_help=True
)

JsonFile = Annotated[Path | None, Option("--json", help="Write the figures here.", metavar="FILE")]
PromptFile = Annotated[Path | None, Option(help=PROMPT_FILE_HELP, metavar="FILE")]
NumPrompts = Annotated[int | None, Option(min=1, help="Use only this many prompts.")]
PlotFile = Annotated[Path | None, Option("--plot", help="Write a chart here.", metavar="FILE")]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Always run to --max-tokens.")]


def acceptance(
    flags: Flags,
    prompts: PromptFile = None,
    num_prompts: NumPrompts = None,
    max_tokens: Annotated[int, Option(min=2, help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    concurrency: Annotated[int, Option(min=1, help="Requests at a time.")] = 1,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Compare acceptance lengths: aggregated, disaggregated, and disaggregated without draft KV."""

    config = flags.load()
    report = Report(json_file, plot_file)
    report.refuse_to_replace(prompts)
    its_prompts = read_prompts_or_chats(prompts)[:num_prompts]
    from splitflash.bench.acceptance import Workload, bench_acceptance

    workload = Workload(
        prompts=its_prompts, max_tokens=max_tokens, temperature=temperature, concurrency=concurrency
    )
    bench_acceptance(config, workload, report)


def transfer(
    flags: Flags,
    tokens: Annotated[
        list[int] | None,
        Option(min=1, help="A prompt length. Repeatable.", show_default="256, 1024, 4096"),
    ] = None,
    page_size: Annotated[
        list[int] | None,
        Option(help="Tokens in a page. Repeatable.", show_default="16, 32, 64, 128, 256"),
    ] = None,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Measure the hand-off's rate and latency, beside a plain memory copy."""

    config = flags.load()
    report = Report(json_file, plot_file)
    from splitflash.bench.transfer import bench_transfer

    prompt_lens = tokens or [256, 1024, 4096]
    page_sizes = page_size or [16, 32, 64, 128, 256]
    bench_transfer(config, prompt_lens, page_sizes, report)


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
        list[str] | None, Option(help="The key of the --url at the same position.", metavar="KEY")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", show_default="the first that each lists")
    ] = None,
    prompts: PromptFile = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Send random prompts of this length instead.")
    ] = None,
    num_prompts: NumPrompts = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens in an answer.")] = 128,
    ignore_eos: IgnoreEos = False,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    concurrency: Annotated[
        int | None, Option(min=1, help="Requests at a time.", show_default="1")
    ] = None,
    rate: Annotated[
        float | None,
        Option(help="Requests a second, as Poisson arrivals, in place of --concurrency."),
    ] = None,
    rounds: Annotated[
        int | None,
        Option(min=1, help="Turns that each server takes.", show_default="up to 8, if comparing"),
    ] = None,
    long_prompt_tokens: Annotated[
        int | None, Option(min=1, help="Meanwhile, another client sends prompts of this length.")
    ] = None,
    long_prompt_pause_s: Annotated[
        float, Option(min=0, max=3600, help="The pause before each long prompt.")
    ] = 1.0,
    first_token_limit_ms: Annotated[
        float, Option(min=0, help="Goodput's limit on the time to the first token.")
    ] = 2000,
    gap_limit_ms: Annotated[
        float, Option(min=0, help="Goodput's limit on the longest gap between chunks.")
    ] = 200,
    silence_limit_s: Annotated[
        float,
        Option(min=0.1, max=MAX_SILENCE_S, help="A stream fails after so long without output."),
    ] = MAX_SILENCE_S,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Measure latency, throughput and goodput of running OpenAI servers, which take turns."""
    from splitflash.bench.serve import LoadSettings, bench_serve

    if rate is not None and (concurrency or not 0 < rate < math.inf):
        raise SetupError("--rate should be above 0, and takes the place of --concurrency")
    if prompts and prompt_tokens:
        raise SetupError("--prompt-tokens takes the place of --prompts. Give one of them.")
    report = Report(json_file, plot_file)
    report.refuse_to_replace(prompts)
    clients = _make_clients(url or [DEFAULT_URL], api_key or [])
    concurrency = concurrency or 1

    workload: list[Prompt]
    if prompt_tokens:
        workload = [random_prompt(prompt_tokens) for _ in range(num_prompts or 8 * concurrency)]
    else:
        workload = [*read_prompts_or_chats(prompts)[:num_prompts]]
    if len(workload) < concurrency * (rounds or 1):
        raise SetupError(
            f"{len(workload)} prompts are too few for {concurrency} at a time in each round. "
            "Give more, or lower --concurrency or --rounds."
        )
    if rounds is None:
        rounds = _default_rounds(
            num_servers=len(clients),
            num_prompts=len(workload),
            concurrency=concurrency,
            requests_overlap=bool(concurrency > 1 or rate or long_prompt_tokens),
        )

    settings = LoadSettings(
        model=model,
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        temperature=temperature,
        concurrency=concurrency,
        rate=rate,
        rounds=rounds,
        long_prompt_tokens=long_prompt_tokens,
        long_prompt_pause_s=long_prompt_pause_s,
        first_token_limit_ms=first_token_limit_ms,
        gap_limit_ms=gap_limit_ms,
        silence_limit_s=silence_limit_s,
    )
    bench_serve(clients, workload, settings, report)


def kernels(
    flags: Flags,
    rows: Annotated[
        list[int] | None,
        Option(min=1, help="Tokens in a step. Repeatable.", show_default="1, 2, 4, 8, 16, 64, 512"),
    ] = None,
    context: Annotated[int, Option(min=0, help="Tokens already in the KV cache.")] = 128,
    repeats: Annotated[int, Option(min=1, help="Runs of each, of which the fastest counts.")] = 7,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Time each op and the whole step, beside the floor that this machine's hardware sets."""

    config = flags.load()
    report = Report(json_file, plot_file)
    from splitflash.bench.kernels import bench_kernels

    row_counts = sorted(set(rows or [1, 2, 4, 8, 16, 64, 512]))
    bench_kernels(config, row_counts, context, repeats, report)


def _make_clients(urls: list[str], api_keys: list[str]) -> dict[str, Client]:
    """Return a client for each [NAME=]URL, by name. A URL without a name is its own name."""
    if len(api_keys) > len(urls):
        raise SetupError("there are more --api-key than --url")
    clients = {}
    for named_url, api_key in zip_longest(urls, api_keys):
        name, _, url = named_url.partition("=")
        if name in clients:
            raise SetupError(f"--url gives {name} twice")
        clients[name] = Client(url or name, api_key)
    return clients


def _default_rounds(
    *, num_servers: int, num_prompts: int, concurrency: int, requests_overlap: bool
) -> int:
    """Return how many turns each server takes. More turns spread the machine's noise evenly."""
    if num_servers == 1:
        return 1
    # When requests overlap, a turn starts and ends below the load asked for, so it must be long.
    min_prompts_per_turn = max(2 * concurrency, 16) if requests_overlap else 1
    return max(1, min(num_prompts // min_prompts_per_turn, 8))


add_model_command(app, acceptance)
add_model_command(app, transfer)
app.command()(serve)
add_model_command(app, kernels)
