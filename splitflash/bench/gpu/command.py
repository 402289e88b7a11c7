"""The command line, which the check and its rehearsal share."""

import argparse
import sys
from pathlib import Path

from splitflash.bench.gpu.checks import PARTS
from splitflash.bench.gpu.report import Report
from splitflash.bench.gpu.supervisor import OpenSetups, run_parts
from splitflash.errors import SetupError

_GPU_TIMEOUT_S = 420
_REHEARSAL_TIMEOUT_S = 1200
_MAX_TIMEOUT_S = 86_400


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description="Checks the GPU path.")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, on tiny shapes")
    parser.add_argument("--only", action="append", choices=PARTS, help="repeatable")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="for the results, by default gpu-check.json"
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep that file's results, and run the other checks"
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="stop a check that is silent for so long"
    )
    arguments = parser.parse_args()
    if arguments.timeout is not None and not 0 < arguments.timeout <= _MAX_TIMEOUT_S:
        parser.error(f"--timeout must be above 0, and at most {_MAX_TIMEOUT_S}")
    return arguments


def run_as_asked(
    arguments: argparse.Namespace, open_setups: OpenSetups, *, is_rehearsal: bool
) -> int:
    """Run the parts that the arguments name, or else all, and return the exit status."""
    default_path = Path("gpu-check-rehearsal.json" if is_rehearsal else "gpu-check.json")
    default_timeout_s = _REHEARSAL_TIMEOUT_S if is_rehearsal else _GPU_TIMEOUT_S
    try:
        path = arguments.json or default_path
        report = Report(path, is_rehearsal=is_rehearsal, resume=arguments.resume)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for gpu in report.machine["gpus"]:
        print(", ".join(gpu.values()), flush=True)
    parts = arguments.only or list(PARTS)
    if "steps" in parts:  # scripts rely on it to check the families too
        parts = [*parts, "targets"]
    return run_parts(open_setups, parts, report, arguments.timeout or default_timeout_s)
