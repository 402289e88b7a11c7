"""Real 1P1D on a small random model, against the same model aggregated."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from splitflash.bench.gpu.stand import CheckError, RandomWeights, Shape, SkippedError, Stand
from splitflash.engine.runner.loader import load_models
from splitflash.kernels.reference import ReferenceKernels

_SHAPE = Shape(256, 128, 256, 4, 2, 64, 2, 1, 4)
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

    files: list[dict[str, Tensor]] = []

    class Kept(RandomWeights):
        def _open(self, *_: Any) -> None:
            files.append({})

        def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
            return files[-1].setdefault(name, super()._read(name, shape))

    spec, shape = stand.spec(tokens=32, length=2048, running=1, batch_tokens=1), stand.shape
    load_models(spec, ReferenceKernels(), Kept)
    target = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": spec.dtype,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "num_hidden_layers": shape.layers,
        "max_position_embeddings": spec.limits.max_model_len,
    }
    drafter = target | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": shape.draft_layers,
        "block_size": shape.block_size,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]},
    }
    for name, config, tensors in zip(("target", "drafter"), (target, drafter), files, strict=True):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / name / "model.safetensors")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "target" / "tokenizer.json"))
