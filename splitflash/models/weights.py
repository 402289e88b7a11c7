"""Reads this rank's slice of each tensor, checks its shape and packs it for the kernels."""

import hashlib
import logging
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.base import Kernels, Matrix, Norm
from splitflash.kernels.quantized import Quantized, Weight, joined
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.quantization import QuantizedReader, Scheme, read_scheme
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 5


class Part(NamedTuple):
    """Of a matrix's rows or inputs: how many the checkpoint has, and which this rank takes."""

    total: int
    own: range

    @classmethod
    def of(cls, size: "int | Part") -> "Part":
        return size if isinstance(size, Part) else cls(size, range(size))

    @property
    def slice(self) -> slice:
        return slice(self.own.start, self.own.stop)


Outputs = Mapping[str, int | Part]
"""By module, in the order in which they are stacked."""


class Weights:
    """Keeps the files mapped while it lives, so drop it once a model is built."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        device: str,
        tp_group: TensorParallelGroup = SINGLE_RANK,
    ) -> None:
        self.kernels, self.dtype, self.device, self.tp_group = kernels, dtype, device, tp_group
        self.owner = checkpoint.name
        self.exact = True  # otherwise the kernels may round matrices, and drafters cut corners
        self._tensors_read, self._report_at = 0, time.monotonic() + _REPORT_EVERY_S
        self._files: dict[str, safe_open] = {}
        self._scheme: Scheme | None = None
        self._open(checkpoint)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def heads(self, count: int, head_dim: int) -> Part:
        own = self.tp_group.part(count)
        return Part(count * head_dim, range(own.start * head_dim, own.stop * head_dim))

    def share(self, total: int, unit: int = 1) -> Part:
        return Part(total, self.tp_group.span(total, unit))

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._plain(name, shape).to(self.device, dtype or self.dtype, copy=True)

    def indices(self, name: str, count: int) -> Tensor:
        return self._read(name, (count,)).to(self.device, torch.int64, copy=True)

    def norm(self, module: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{module}.weight", width), eps)

    def matrix(
        self, outputs: Outputs, inputs: int | Part, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """With the biases, if any. Of ranks that split the inputs, only the first adds them."""
        bias = None
        if f"{next(iter(outputs))}.bias" in self and Part.of(inputs).own.start == 0:
            parts = ((name, Part.of(size)) for name, size in outputs.items())
            biases = [self._plain(f"{name}.bias", (p.total,))[p.slice] for name, p in parts]
            bias = torch.cat(biases).to(self.device, self.dtype)
        weight = self._stacked(outputs, Part.of(inputs))
        return self.kernels.pack(weight, bias, gated=gated, exact=exact or self.exact)

    def experts(self, outputs: Sequence[Outputs], inputs: int, *, gated: bool = False) -> Matrix:
        weights = [self._stacked(own, Part.of(inputs)) for own in outputs]
        self._check_alike(weights, [next(iter(own)) for own in outputs])
        return self.kernels.pack_experts(weights, gated=gated)

    def fingerprint(self) -> str:
        """Covers every byte of every tensor, whatever the files and ranks. The ranks take turns."""
        names, tp_group = sorted(self._files), self.tp_group
        sums = torch.zeros(len(names), dtype=torch.int64)
        for index in range(tp_group.rank, len(names), tp_group.world_size):
            tensor = self._files[names[index]].get_tensor(names[index])
            sums[index] = zlib.crc32(tensor.flatten().view(torch.uint8).numpy())
        if tp_group.world_size > 1:
            sums = torch.stack(tp_group.all_gather(sums.to(self.device))).sum(dim=0)
        text = "".join(f"{name}:{crc};" for name, crc in zip(names, sums.tolist(), strict=True))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _open(self, checkpoint: Checkpoint) -> None:
        checkpoint = checkpoint.on_this_host()
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self._scheme = read_scheme(checkpoint)

    def _stacked(self, outputs: Outputs, inputs: Part) -> Weight:
        """Always a copy, so that nothing keeps a file mapped."""
        parts = [self._slice(name, Part.of(size), inputs) for name, size in outputs.items()]
        self._check_alike(parts, list(outputs))
        weight = joined(parts, torch.cat)
        if isinstance(weight, Quantized):
            return weight.map(lambda part: part.contiguous().to(self.device))
        return weight.to(self.device, self.dtype)

    def _slice(self, module: str, rows: Part, inputs: Part) -> Weight:
        shape = rows.total, inputs.total
        if self._scheme:
            reader = QuantizedReader(self._scheme, self._files, self._read, self.owner, self.dtype)
            if reader.holds(module):
                return reader.part(module, shape, rows.slice, inputs.slice)
        return self._plain(f"{module}.weight", shape)[rows.slice, inputs.slice]

    def _check_alike(self, weights: Sequence[Weight], names: list[str]) -> None:
        kinds = (isinstance(weight, Quantized) and weight.kind for weight in weights)
        if len(examples := dict(zip(kinds, names, strict=True))) > 1:
            raise SetupError(
                f"{self.owner} quantizes modules that are multiplied together in different ways, "
                f"which is not supported: {' and '.join(examples.values())}"
            )

    def _plain(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._read(name, shape)
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise SetupError(
                f"{self.owner}: {name} is {tensor.dtype}, and has no scale that we know"
            )
        return tensor

    def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        """A view of the mapped file. Only the bytes that are then copied are ever read."""
        if name not in self:
            raise SetupError(f"{self.owner} lacks the tensor {name}")
        tensor = self._files[name].get_tensor(name)
        if shape is not None and tensor.shape != shape:
            raise SetupError(
                f"{self.owner}: {name} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        self._tensors_read += 1
        if time.monotonic() > self._report_at and self.tp_group.rank == 0:
            self._report_at = time.monotonic() + _REPORT_EVERY_S
            log.info("Loaded %d tensors of %s", self._tensors_read, self.owner)
        return tensor
