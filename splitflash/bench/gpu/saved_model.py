"""Saves a small random target and its DFlash drafter, for the checks that start a real server."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckSetup
from splitflash.bench.gpu.random_model import MASK_TOKEN_ID, ModelShape, RandomWeights
from splitflash.engine.runner.loader import load_models
from splitflash.engine.spec import EngineSpec
from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.checkpoint import Checkpoint

# A server needs these besides what every check does.
SERVER_PACKAGES = ("ray", "nixl", "transformers", "tokenizers", "fastapi", "uvicorn", "zmq")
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


def save_models(setup: CheckSetup, folder: Path) -> list[str]:
    """Write the folders `target` and `drafter`, and return the flags that serve them."""
    spec = replace(setup, shape=_SMALL_MODEL).engine_spec(
        num_cache_tokens=PAGE_SIZE, max_model_len=2048, max_running=1, max_batch_tokens=1
    )
    _save_checkpoints(_SMALL_MODEL, spec, folder / "target", folder / "drafter")
    (folder / "target" / "tokenizer.json").write_text(byte_tokenizer_json())
    return [
        f"--model={folder}/target",
        f"--draft={folder}/drafter",
        f"--device={setup.device}",
        "--set=scheduler.max_running=4",
        f"--set=kernels.require={not setup.is_rehearsal}",  # a CPU has no fast paths
    ]


def byte_tokenizer_json() -> str:
    """Return a `tokenizer.json` in which each byte is a token, with its value as its id."""
    # A byte-level tokenizer spells each byte that is no visible letter as one from U+0100 on.
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = itertools.count(0x100)
    vocab = {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return json.dumps(
        {
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
    )


def _save_checkpoints(shape: ModelShape, spec: EngineSpec, target: Path, drafter: Path) -> None:
    """Write the models of `spec`, which has this shape, into two new folders that can be served.

    The target gets no tokenizer, and `shape` must be a Qwen3's without a sliding window.
    """
    assert shape.sliding_window is None and shape.delta_net is None and shape.architecture is None
    target_config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": spec.dtype,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "num_hidden_layers": shape.num_layers,
        "max_position_embeddings": spec.limits.max_model_len,
    }
    drafter_config = target_config | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": shape.num_draft_layers,
        "block_size": shape.draft_block_size,
        "dflash_config": {"mask_token_id": MASK_TOKEN_ID, "target_layer_ids": shape.aux_layer_ids},
    }
    target_tensors, drafter_tensors = _tensors_read_by(spec)
    _save_checkpoint(target, target_config, target_tensors)
    _save_checkpoint(drafter, drafter_config, drafter_tensors)


def _tensors_read_by(spec: EngineSpec) -> list[dict[str, Tensor]]:
    """Load the models on the CPU, and return what was read from each checkpoint, by name."""
    checkpoints: list[dict[str, Tensor]] = []

    class RecordedWeights(RandomWeights):
        def _open(self, checkpoint: Checkpoint) -> None:
            checkpoints.append({})

        def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
            return checkpoints[-1].setdefault(name, super()._read(name, shape))

    load_models(replace(spec, device="cpu"), ReferenceKernels(), RecordedWeights)
    return checkpoints


def _save_checkpoint(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
