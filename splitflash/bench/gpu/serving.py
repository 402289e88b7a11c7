"""The `serving` part: real 1P1D must accept as many drafts as an aggregated server does.

It saves a small random model, and runs `splitflash bench acceptance` on it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup, require_packages
from splitflash.bench.gpu.saved_model import SERVER_PACKAGES, save_models

_TIMEOUT_S = 400


def disaggregated_against_aggregated(setup: CheckSetup) -> str:
    require_packages(*SERVER_PACKAGES)
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        log = _run_benchmark(setup, folder)
        runs = json.loads((folder / "runs.json").read_text())["runs"]

    aggregated, disaggregated, without_draft_kv = runs
    if disaggregated["fallbacks"] or not disaggregated["draft_bytes"]:
        raise CheckError(f"the pages did not all travel: {disaggregated}")
    acceptance = (
        f"acceptance {aggregated['acceptance_length']:.3f} aggregated, "
        f"{disaggregated['acceptance_length']:.3f} in 1P1D, "
        f"{without_draft_kv['acceptance_length']:.3f} without draft KV"
    )
    if aggregated["acceptance_length"] != disaggregated["acceptance_length"]:
        raise CheckError(acceptance)

    moved_mb = (disaggregated["target_bytes"] + disaggregated["draft_bytes"]) / 1e6
    route = "through the host" if "staged" in log else "directly"
    transfer_ms = disaggregated["transfer_s"] * 1e3
    return f"{acceptance}. {moved_mb:.1f} MB moved {route}, in {transfer_ms:.0f} ms"


def _run_benchmark(setup: CheckSetup, folder: Path) -> str:
    """Write the models and `runs.json` into the folder, and return the servers' log."""
    flags = [
        *save_models(setup, folder),
        f"--json={folder}/runs.json",
        "--temperature=1",
        "--num-prompts=8",
        "--max-tokens=64",
        "--set=kv_cache.max_tokens=4096",
    ]
    command = [sys.executable, "-m", "splitflash", "bench", "acceptance", *flags]
    process = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    if process.returncode:
        raise CheckError(process.stderr[-3000:])
    return process.stderr
