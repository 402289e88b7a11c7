"""Gives the readers a checkpoint's tensors as they are stored, after checking their dtypes."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from splitflash.errors import SetupError


@dataclass(frozen=True)
class StoredTensors:
    checkpoint_name: str
    names: Container[str]
    # It returns a view of the file, given a name and, if that is known, the shape it must have.
    read: Callable[[str, tuple[int, ...] | None], Tensor]

    def has(self, module: str, tensor: str) -> bool:
        return f"{module}.{tensor}" in self.names

    def of_dtype(self, name: str, shape: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
        tensor = self.read(name, shape)
        if tensor.dtype != dtype:
            raise self.error(f"{name} is {tensor.dtype}, which is not supported")
        return tensor

    def as_bytes(self, name: str, shape: tuple[int, ...], stored_dtype: torch.dtype) -> Tensor:
        return self.of_dtype(name, shape, stored_dtype).view(torch.uint8)

    def scales(self, name: str) -> Tensor:
        """Return a tensor of any shape, which must hold floats."""
        tensor = self.read(name, None)
        if not tensor.is_floating_point():
            raise self.error(f"{name} is {tensor.dtype}, which is not supported")
        return tensor

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.checkpoint_name}: {problem}")


def groups_of(run: slice, group_size: int) -> slice:
    """Return the groups that hold a run that starts at a group. The last may be partly filled."""
    assert run.start % group_size == 0
    return slice(run.start // group_size, -(-run.stop // group_size))
