"""Implements `splitflash plan`: checks the flags, and then runs bench/plan/command.py."""

import math
import random
from typing import Annotated

from typer import Exit, Option

from splitflash.bench.prompts import read_located_prompts
from splitflash.bench.report import Report
from splitflash.cli.bench import IgnoreEos, JsonFile, PlotFile, PromptFile
from splitflash.cli.options import Flags
from splitflash.errors import SetupError
from splitflash.signals import signals_deferred, signals_interrupt

_MAX_PROMPTS = 2000  # a larger file is sampled, since every prompt has to be tokenized


def plan(
    flags: Flags,
    rate: Annotated[float, Option(help="The requests a second to serve.", show_default=False)],
    prompts: PromptFile = None,
    first_token_limit_ms: Annotated[
        float, Option(help="The limit on the time to the first token.")
    ] = 2000,
    gap_limit_ms: Annotated[
        float, Option(help="The limit on a request's longest gap between streamed chunks.")
    ] = 200,
    attainment: Annotated[
        float, Option(help="The share of requests that must keep to both limits.")
    ] = 0.9,
    max_tokens: Annotated[int, Option(min=2, help="The most tokens in an answer.")] = 128,
    ignore_eos: IgnoreEos = False,
    temperature: Annotated[float, Option(min=0, max=2, help="That of every request.")] = 0.0,
    max_workers: Annotated[
        int, Option(min=1, max=256, help="Consider no larger topology than this.")
    ] = 32,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Measure one worker of each role on your prompts, and recommend a topology for a rate."""
    positive_flags = {
        "--rate": rate,
        "--first-token-limit-ms": first_token_limit_ms,
        "--gap-limit-ms": gap_limit_ms,
    }
    for flag, value in positive_flags.items():
        if not 0 < value < math.inf:
            raise SetupError(f"{flag} should be a finite number above 0, and is {value:g}")
    if not 0 < attainment <= 1:
        raise SetupError("--attainment should be above 0 and at most 1, such as 0.99 for 99%")
    config = flags.load()
    report = Report(json_file, plot_file)
    report.refuse_to_replace(prompts)
    its_prompts = read_located_prompts(prompts)
    if len(its_prompts) > _MAX_PROMPTS:
        its_prompts = random.Random(0).sample(its_prompts, _MAX_PROMPTS)

    with signals_interrupt():
        with signals_deferred():  # an interrupted import of torch may crash
            from splitflash.bench.plan.command import run_plan
            from splitflash.bench.plan.jobs import Workload
            from splitflash.bench.plan.search import Goal

        workload = Workload(
            prompts=its_prompts,
            max_tokens=max_tokens,
            ignore_eos=ignore_eos,
            temperature=temperature,
        )
        goal = Goal(
            rate=rate,
            first_token_limit_ms=first_token_limit_ms,
            gap_limit_ms=gap_limit_ms,
            attainment=attainment,
            max_workers=max_workers,
        )
        if not run_plan(config, workload, goal, report):
            raise Exit(1)
