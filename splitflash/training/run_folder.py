"""This module reads and writes the files of a training run.

Users keep these folders between versions, so every name and key in them is fixed. Format 1 is:

    OUT/config.json, OUT/model.safetensors    the drafter, which is all that serving needs
    OUT/training/run.json                     the format, the run's identity, the generation time
    OUT/training/shard-NNNNNNNNN.safetensors  the corpus, which all families share
    OUT/training/FAMILY.safetensors           the trainer's state, for each family that was trained
    OUT/training/lock                         locked while a run uses the folder

The shapes in a trainer's state follow the design that it records: see `students/block_design.py`.
"""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.weights import Weights
from splitflash.router.text.chat_template import ChatSettings
from splitflash.training.atomic_files import save_json, save_tensors
from splitflash.training.config import UserPrompt
from splitflash.training.corpus import Corpus

SUBFOLDER_NAME = "training"
SAVE_INTERVAL_S = 60  # how often each phase saves its progress

_FORMAT = 1
_RECORD_FILE = "run.json"
_DRAFTER_CONFIG_FILE = "config.json"
_DRAFTER_WEIGHTS_FILE = "model.safetensors"
_MIN_FREE_DISK_BYTES = 2 << 30


@dataclass(frozen=True)
class RunIdentity:
    """A run may resume a folder only if both of these fingerprints match the folder's."""

    model_name: str  # only for messages, since the same weights may go by another name
    weights_fingerprint: str
    prompts_fingerprint: str

    @classmethod
    def compute(
        cls,
        model_name: str,
        checkpoint: Checkpoint,
        prompts: Sequence[UserPrompt],
        chat: ChatSettings | None = None,
    ) -> Self:
        """Fingerprint the target's checkpoint and the user's prompts, with what renders them."""
        weights = Weights(checkpoint, ReferenceKernels(), torch.float32, "cpu")
        prompts_hash = hashlib.sha256(json.dumps(prompts).encode())
        if chat and (chat.template or chat.default_variables):
            rendering = [chat.template, chat.default_variables]
            prompts_hash.update(json.dumps(rendering, sort_keys=True).encode())
        return cls(
            model_name=model_name,
            weights_fingerprint=weights.fingerprint(),
            prompts_fingerprint=prompts_hash.hexdigest()[:16],
        )


class RunFolder:
    """A run folder gives access to a run's files, and locks them for as long as it lives.

    Attributes:
        out: The folder that the user named, which receives the drafter.
        corpus: The samples that have been generated so far.
        is_resumed: Whether an earlier run had used the folder.
    """

    def __init__(self, out: Path, identity: RunIdentity) -> None:
        """Create or reopen the folder. Raise `SetupError` if this run cannot use it."""
        self.out = out
        self._subfolder = out / SUBFOLDER_NAME
        self._record_path = self._subfolder / _RECORD_FILE
        check_output_folder(out)
        try:
            self._subfolder.mkdir(parents=True, exist_ok=True)
            self._lock_file = (self._subfolder / "lock").open("w")
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_resumed = self._record_path.exists()
            self._record = self._read_record(identity) if self.is_resumed else _new_record(identity)
            self.corpus = Corpus(self._subfolder)
        except BlockingIOError:
            raise SetupError(f"another train-draft is writing to {out}") from None
        except OSError as error:
            raise SetupError(f"cannot write to {out}: {error.strerror}") from None
        except (ValueError, SafetensorError) as error:
            raise SetupError(
                f"{self._subfolder} is damaged ({error}). Choose another --out to start anew."
            ) from None
        # The record is written at once, because it is what marks the folder as a run's own.
        self.save_generation_time(self.generation_s)

    @property
    def generation_s(self) -> float:
        """Return the time that all runs in this folder have spent on generation."""
        return float(self._record.get("generation_s", 0))

    def save_generation_time(self, generation_s: float) -> None:
        self._record["generation_s"] = generation_s
        save_json(self._record, self._record_path)

    def has_drafter(self) -> bool:
        return (self.out / _DRAFTER_CONFIG_FILE).exists()

    def is_disk_nearly_full(self) -> bool:
        return shutil.disk_usage(self._subfolder).free < _MIN_FREE_DISK_BYTES

    def load_trainer_state(self, family: str) -> dict[str, Tensor]:
        """Return the family's saved state, or an empty dict if it has not been trained here."""
        path = self._trainer_state_path(family)
        if not path.exists():
            return {}
        try:
            return load_file(path)
        except SafetensorError as error:
            raise SetupError(f"{path} is damaged ({error}). Remove it to train anew.") from None

    def save_trainer_state(self, family: str, state: dict[str, Tensor]) -> None:
        save_tensors(_to_cpu(state), self._trainer_state_path(family))

    def save_drafter(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Write a checkpoint in bfloat16 that `splitflash serve --draft OUT` can load."""
        save_tensors(_to_cpu(tensors, torch.bfloat16), self.out / _DRAFTER_WEIGHTS_FILE)
        save_json(config, self.out / _DRAFTER_CONFIG_FILE)

    def _trainer_state_path(self, family: str) -> Path:
        return self._subfolder / f"{family}.safetensors"

    def _read_record(self, identity: RunIdentity) -> dict[str, Any]:
        """Return the contents of run.json, after checking that they describe this run."""
        record = dict(json.loads(self._record_path.read_text()))
        if record.get("format") != _FORMAT:
            raise SetupError(f"{self._subfolder} is from a later splitflash. Choose another --out.")
        if record.get("weights") != identity.weights_fingerprint:
            difference = f"another model ({record.get('model')})"
        elif record.get("prompts") != identity.prompts_fingerprint:
            difference = "other prompts, or another chat template"
        else:
            return record
        raise SetupError(
            f"{self.out} holds a run with {difference}. Repeat its flags, or choose another --out."
        )


def check_output_folder(out: Path) -> None:
    """Raise `SetupError` if `out` is a file, or holds a checkpoint that no training run wrote."""
    if out.exists() and not out.is_dir():
        raise SetupError(f"--out {out} is a file, and should be a folder")
    has_checkpoint = (out / _DRAFTER_CONFIG_FILE).exists() or (out / _DRAFTER_WEIGHTS_FILE).exists()
    if has_checkpoint and not (out / SUBFOLDER_NAME / _RECORD_FILE).exists():
        raise SetupError(f"{out} already holds a checkpoint. Choose another --out.")


def _new_record(identity: RunIdentity) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "model": identity.model_name,
        "weights": identity.weights_fingerprint,
        "prompts": identity.prompts_fingerprint,
    }


def _to_cpu(tensors: dict[str, Tensor], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """Return the tensors as safetensors needs them: detached, contiguous and on the CPU."""
    return {name: tensor.detach().to("cpu", dtype).contiguous() for name, tensor in tensors.items()}
