"""Lists the checks of each part, runs them in order, and prints a line for each result."""

import argparse
import gc
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from splitflash.bench.gpu import family_ops, invariance, ops, serving, speed
from splitflash.bench.gpu.check_setup import CheckError, CheckSetup, SkippedError
from splitflash.bench.gpu.steps import StepChecks

# A check returns one line for the report, or yields several. It fails by raising an error.
Check = Callable[[], str | Iterable[str]]

PARTS = ("kernels", "steps", "speed", "serving")
_PARTS_FOR_EVERY_DTYPE = ("kernels", "steps")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description="Checks the GPU path.")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, on tiny shapes")
    parser.add_argument("--only", action="append", choices=PARTS, help="repeatable")
    return parser.parse_args()


def run_checks(setups: Sequence[CheckSetup], parts: Sequence[str] | None) -> int:
    """Run these parts, or else all, and return the exit status. A failure stops no other check.

    There is one setup for each dtype. `speed` and `serving` run only on the first.
    """
    started_at = time.monotonic()
    num_failures = 0
    for part in parts or PARTS:
        part_setups = setups if part in _PARTS_FOR_EVERY_DTYPE else setups[:1]
        for setup in part_setups:
            num_failures += _run_part(part, setup)
    summary = f"{num_failures} failed" if num_failures else "None failed"
    print(f"{summary} in {time.monotonic() - started_at:.0f} s.")
    return 1 if num_failures else 0


def _run_part(part: str, setup: CheckSetup) -> int:
    """Return how many checks failed. Their weights are dropped before the next part begins."""
    num_failures = 0
    for name, check in checks_by_name(part, setup).items():
        if not _run_check(f"{name}, {setup.dtype_name}", check):
            num_failures += 1
    return num_failures


def checks_by_name(part: str, setup: CheckSetup) -> dict[str, Check]:
    if part == "kernels":
        comparisons: dict[str, Check] = {
            case.__name__.replace("_", " "): partial(ops.check_op, setup, case)
            for case in (*ops.CASES, *family_ops.CASES)
        }
        return comparisons | {"batch invariance": partial(invariance.check_row_ops, setup)}
    if part == "steps":
        steps = StepChecks(setup)
        return {
            "graphs against eager": steps.graphs_against_eager,
            "fast paths against plain": steps.fast_paths_against_plain,
            "overlap on against off": steps.overlap_on_against_off,
            "window pool against full": steps.window_pool_against_full,
            "hybrid against plain": steps.hybrid_against_plain,
            **{
                f"{name} against plain": partial(steps.family_against_plain, shape)
                for name, shape in setup.family_shapes.items()
            },
            "as served": steps.as_served,
        }
    if part == "speed":
        return {
            "step times": partial(speed.step_times, setup),
            "attention times": partial(speed.attention_times, setup),
        }
    return {"1P1D": partial(serving.disaggregated_against_aggregated, setup)}


def _run_check(title: str, check: Check) -> bool:
    """Print the check's results as they come, and return whether it passed or was skipped."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        result = check()
        lines = [result] if isinstance(result, str) else result
        for line in lines:
            print(f"ok    {title}: {line}", flush=True)
    except SkippedError as reason:
        print(f"skip  {title}: {reason}", flush=True)
    except CheckError as reason:
        print(f"FAIL  {title}: {reason}", flush=True)
        return False
    except Exception:
        print(f"FAIL  {title}: {traceback.format_exc()}", flush=True)
        return False
    return True
