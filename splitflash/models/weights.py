"""Reads tensors from safetensors files, checks their shapes and packs them for the kernels."""

import hashlib
import logging
import time
import zlib
from collections.abc import Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.base import Kernels, Matrix, Norm
from splitflash.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 5


class Weights:
    """Keeps the files mapped while it lives, so drop it once a model is built."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, device: str
    ) -> None:
        self.kernels, self.dtype, self.device = kernels, dtype, device
        self.owner = checkpoint.name
        self.exact = True  # otherwise the kernels may round matrices, and drafters cut corners
        self._tensors_read, self._report_at = 0, time.monotonic() + _REPORT_EVERY_S
        self._files: dict[str, safe_open] = {}
        self._open(checkpoint)

    def _open(self, checkpoint: Checkpoint) -> None:
        for path in checkpoint.on_this_host().weight_files():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._stack([(name, shape)])

    def indices(self, name: str, count: int) -> Tensor:
        return self._read(name, (count,)).to(self.device, torch.int64, copy=True)

    def norm(self, module: str, width: int, eps: float) -> Norm:
        return Norm(self._stack([(f"{module}.weight", (width,))]), eps)

    def matrix(self, outputs: dict[str, int], inputs: int, *, gated: bool = False) -> Matrix:
        """One matrix from the modules named, stacked in order, with their biases if any."""
        weight = self._stack([(f"{name}.weight", (n, inputs)) for name, n in outputs.items()])
        biases = [(f"{name}.bias", (n,)) for name, n in outputs.items()]
        bias = self._stack(biases) if biases[0][0] in self else None
        return self.kernels.pack(weight, bias, gated=gated, exact=self.exact)

    def embedding(self, module: str, rows: int, width: int) -> Matrix:
        """Its rows can be looked up, so it is always exact."""
        return self.kernels.pack(self.tensor(f"{module}.weight", rows, width))

    def fingerprint(self) -> str:
        """Covers every byte of every tensor, and does not depend on how they are sharded."""
        digest = hashlib.sha256()
        for name, file in sorted(self._files.items()):
            data = file.get_tensor(name).flatten().view(torch.uint8).numpy()
            digest.update(f"{name}:{zlib.crc32(data)};".encode())
        return digest.hexdigest()[:16]

    def _stack(self, parts: Sequence[tuple[str, tuple[int, ...]]]) -> Tensor:
        """Always a copy, so that nothing keeps a file mapped."""
        return torch.cat([self._read(*part) for part in parts]).to(self.device, self.dtype)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self:
            raise SetupError(f"{self.owner} lacks the tensor {name}")
        tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise SetupError(
                f"{self.owner}: {name} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        self._tensors_read += 1
        if time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + _REPORT_EVERY_S
            log.info(
                "Loaded %d of %d tensors of %s", self._tensors_read, len(self._files), self.owner
            )
        return tensor
