"""A run's files. All that it needs to resume is in one folder inside its output."""

import fcntl
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.training.corpus import Corpus, save_whole

SUBFOLDER_NAME = "training"
_FORMAT = 1
_SPARE_BYTES = 2 << 30


@dataclass(frozen=True)
class Recipe:
    """What must stay the same for a corpus to be of use."""

    model: str
    weights: str  # a fingerprint
    prompts: str  # and one of the user's prompts


class Workspace:
    """Holds a lock on the folder while it lives."""

    def __init__(self, out: Path, recipe: Recipe) -> None:
        self.out, self.folder = out, out / SUBFOLDER_NAME
        self._record_path = self.folder / "run.json"
        check_free(out)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = (self.folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.resumed = self._record_path.exists()
            self._record = self._read_record(recipe) if self.resumed else asdict(recipe)
            self.corpus = Corpus(self.folder)
        except BlockingIOError:
            raise SetupError(f"another train-draft is writing to {out}") from None
        except OSError as error:
            raise SetupError(f"cannot write to {out}: {error.strerror}") from None
        except (ValueError, SafetensorError) as error:
            raise SetupError(
                f"{self.folder} is damaged ({error}). Choose another --out to start anew."
            ) from None
        self.generation_s = self.generation_s

    @property
    def generation_s(self) -> float:
        return float(self._record.get("generation_s", 0))

    @generation_s.setter
    def generation_s(self, seconds: float) -> None:
        self._record |= {"format": _FORMAT, "generation_s": seconds}
        _write_json(self._record, self._record_path)

    @property
    def has_drafter(self) -> bool:
        return (self.out / "config.json").exists()

    @property
    def disk_is_full(self) -> bool:
        return shutil.disk_usage(self.folder).free < _SPARE_BYTES

    def load_state(self, family: str) -> dict[str, Tensor]:
        path = self.folder / f"{family}.safetensors"
        try:
            return load_file(path) if path.exists() else {}
        except SafetensorError as error:
            raise SetupError(f"{path} is damaged ({error}). Remove it to train anew.") from None

    def save_state(self, family: str, state: dict[str, Tensor]) -> None:
        save_whole(_stored(state), self.folder / f"{family}.safetensors")

    def save_drafter(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        save_whole(_stored(tensors, torch.bfloat16), self.out / "model.safetensors")
        _write_json(config, self.out / "config.json")

    def _read_record(self, recipe: Recipe) -> dict[str, Any]:
        record = dict(json.loads(self._record_path.read_text()))
        if record.get("format") != _FORMAT:
            raise SetupError(f"{self.folder} is from a later splitflash. Choose another --out.")
        if record.get("weights") != recipe.weights:
            problem = f"another model ({record.get('model')})"
        elif record.get("prompts") != recipe.prompts:
            problem = "other prompts"
        else:
            return record
        raise SetupError(
            f"{self.out} holds a run with {problem}. Repeat its flags, or choose another --out."
        )


def check_free(out: Path) -> None:
    """A checkpoint that no run of ours is making is never overwritten."""
    if out.exists() and not out.is_dir():
        raise SetupError(f"--out {out} is a file, and should be a folder")
    taken = (out / name for name in ("config.json", "model.safetensors"))
    if any(path.exists() for path in taken) and not (out / SUBFOLDER_NAME / "run.json").exists():
        raise SetupError(f"{out} already holds a checkpoint. Choose another --out.")


def _stored(tensors: dict[str, Tensor], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    return {name: x.detach().to("cpu", dtype).contiguous() for name, x in tensors.items()}


def _write_json(content: dict[str, Any], path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    partial.replace(path)
