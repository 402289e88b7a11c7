"""Opens one file of weights, which is in safetensors or was written by `torch.save`."""

import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitflash.errors import SetupError


class WeightFile(Protocol):
    def keys(self) -> Iterable[str]:
        """Return the names of its tensors."""

    def get_tensor(self, name: str) -> Tensor:
        """Return a contiguous tensor on the CPU. It may be a view of the mapped file."""


def open_weight_file(path: Path) -> WeightFile:
    if path.suffix == ".bin":
        return _TorchFile(path)
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


class _TorchFile:
    """Reads a pickled state dict. It may hold only tensors, since any other object can run code."""

    def __init__(self, path: Path) -> None:
        # Versions of torch before 1.6 wrote no zip archive, and such a file cannot be mapped.
        can_map = zipfile.is_zipfile(path)
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
        except pickle.UnpicklingError:
            # torch's own message advises loading the file unsafely.
            raise SetupError(
                f"cannot read {path}: it is damaged, or holds objects other than tensors"
            ) from None
        except Exception as error:  # a damaged file raises one of many types
            raise SetupError(f"cannot read {path}: {str(error) or 'it ends early'}") from None
        is_state_dict = isinstance(tensors, dict) and all(
            isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in tensors.items()
        )
        if not is_state_dict:
            raise SetupError(f"cannot read {path}: it should map names to tensors")
        self._tensors: dict[str, Tensor] = tensors

    def keys(self) -> Iterable[str]:
        return self._tensors.keys()

    def get_tensor(self, name: str) -> Tensor:
        return self._tensors[name].detach().contiguous()
