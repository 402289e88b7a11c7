"""`splitflash bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from splitflash.cli.options import Flags, with_model_flags

app = Typer(help="Measure.", no_args_is_help=True)

JsonFile = Annotated[Path | None, Option("--json", help="Write the figures here.", metavar="FILE")]
PlotFile = Annotated[Path | None, Option("--plot", help="Write a chart here.", metavar="FILE")]


@app.command()
@with_model_flags
def acceptance(
    flags: Flags,
    prompts: Annotated[
        Path | None, Option(help="JSONL, JSON, CSV, or text with a prompt a line.", metavar="FILE")
    ] = None,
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
