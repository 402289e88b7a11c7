"""Real 1P1D on a small random model, against the same model aggregated."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from splitflash.bench.gpu.random_model import save_checkpoints
from splitflash.bench.gpu.stand import CheckError, SkippedError, Stand, shape_of

_SHAPE = shape_of(256, 128, 256, 4, 2, 64, 2, 1, 4)
_TIMEOUT_S = 400


def disaggregated_against_aggregated(stand: Stand) -> str:
    if missing := [name for name in ("ray", "nixl") if not find_spec(name)]:
        raise SkippedError(f"it needs {' and '.join(missing)}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save_checkpoints(replace(stand, shape=_SHAPE, device="cpu"), folder)
        command = [
            *(sys.executable, "-m", "splitflash", "bench", "acceptance", "--temperature=1"),
            *(f"--model={folder}/target", f"--draft={folder}/drafter", f"--json={folder}/runs"),
            *(f"--device={stand.device}", "--num-prompts=8", "--max-tokens=64"),
            *("--set=kv_cache.max_tokens=4096", "--set=scheduler.max_running=4"),
            f"--set=kernels.require={not stand.rehearsing}",
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
        if done.returncode:
            raise CheckError(done.stderr[-3000:])
        together, apart, blind = json.loads((folder / "runs").read_text())["runs"]
    if apart["fallbacks"] or not apart["draft_bytes"]:
        raise CheckError(f"the pages did not all travel: {apart}")
    lengths = [run["acceptance_length"] for run in (together, apart, blind)]
    figures = "acceptance {:.3f} aggregated, {:.3f} in 1P1D, {:.3f} without draft KV".format(
        *lengths
    )
    if lengths[0] != lengths[1]:
        raise CheckError(figures)
    moved, staged = apart["target_bytes"] + apart["draft_bytes"], "staged" in done.stderr
    route = "through the host" if staged else "directly"
    return f"{figures}. {moved / 1e6:.1f} MB moved {route}, in {apart['transfer_s'] * 1e3:.0f} ms"


def _save_checkpoints(stand: Stand, folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    spec = stand.spec(tokens=32, length=2048, running=1, batch_tokens=1)
    save_checkpoints(stand.shape, spec, folder / "target", folder / "drafter")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "target" / "tokenizer.json"))
