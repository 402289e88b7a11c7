"""The `serving` part: real 1P1D must accept as many drafts as an aggregated server does.

It saves a small random model, and runs `splitflash bench acceptance` on it.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckError, CheckSetup, SkippedError
from splitflash.bench.gpu.random_model import ModelShape, save_checkpoints

_SMALL_MODEL = ModelShape(
    vocab_size=256,  # one token for each byte
    hidden_size=128,
    intermediate_size=256,
    num_heads=4,
    num_kv_heads=2,
    head_dim=64,
    num_layers=2,
    num_draft_layers=1,
    draft_block_size=4,
)
_TIMEOUT_S = 400


def disaggregated_against_aggregated(setup: CheckSetup) -> str:
    missing = [name for name in ("ray", "nixl") if not find_spec(name)]
    if missing:
        raise SkippedError(f"it needs {' and '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        _save_models(setup, folder)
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


def _save_models(setup: CheckSetup, folder: Path) -> None:
    """Write the folders `target` and `drafter`. The target gets a tokenizer of single bytes."""
    # A machine that skips this part need not have this package.
    from tokenizers import Tokenizer, models, pre_tokenizers

    spec = replace(setup, shape=_SMALL_MODEL).engine_spec(
        num_cache_tokens=PAGE_SIZE, max_model_len=2048, max_running=1, max_batch_tokens=1
    )
    save_checkpoints(_SMALL_MODEL, spec, folder / "target", folder / "drafter")

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: token_id for token_id, letter in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "target" / "tokenizer.json"))


def _run_benchmark(setup: CheckSetup, folder: Path) -> str:
    """Write `runs.json` beside the models, and return the servers' log."""
    flags = [
        f"--model={folder}/target",
        f"--draft={folder}/drafter",
        f"--json={folder}/runs.json",
        f"--device={setup.device}",
        "--temperature=1",
        "--num-prompts=8",
        "--max-tokens=64",
        "--set=kv_cache.max_tokens=4096",
        "--set=scheduler.max_running=4",
        f"--set=kernels.require={not setup.is_rehearsal}",  # a CPU has no fast paths
    ]
    command = [sys.executable, "-m", "splitflash", "bench", "acceptance", *flags]
    process = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    if process.returncode:
        raise CheckError(process.stderr[-3000:])
    return process.stderr
