"""Defines the ranks that share one model: which part each holds, and their collectives."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.nn import functional as F

_CUBLAS_ALIGNMENT = 16


@dataclass(frozen=True)
class TensorParallelGroup:
    """Holds one rank's view of its group. All ranks must call the same collectives in one order."""

    rank: int = 0
    world_size: int = 1
    process_group: Any = None

    @classmethod
    def join(
        cls, rank: int, world_size: int, store_path: str, device: str, timeout_s: float
    ) -> Self:
        """Wait for the other ranks. They run on this host, and all name the same empty file."""
        timeout = timedelta(seconds=timeout_s)
        store = distributed.FileStore(store_path, world_size)
        store.set_timeout(timeout)
        backend: Any
        if device == "cuda":
            backend = distributed.ProcessGroupNCCL
            options = backend.Options()
        else:
            backend = distributed.ProcessGroupGloo
            options = backend._Options()
            options._devices = [backend.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        return cls(rank, world_size, backend(store, rank, world_size, options))

    def local_range(self, size: int, multiple_of: int = 1, rank: int | None = None) -> range:
        """Return a rank's slice of a matrix dimension. By default, the rank is this one.

        The cuts are at multiples of `multiple_of`, which is a power of two. If the dimension is
        large enough, they are also at multiples of 16, on which cuBLAS is fast.
        """
        if rank is None:
            rank = self.rank
        if size >= _CUBLAS_ALIGNMENT * self.world_size:
            multiple_of = max(multiple_of, _CUBLAS_ALIGNMENT)
        num_units = -(-size // multiple_of)
        first_unit = num_units * rank // self.world_size
        end_unit = num_units * (rank + 1) // self.world_size
        return range(first_unit * multiple_of, min(end_unit * multiple_of, size))

    def local_ids(self, count: int) -> range:
        """Return which of so many heads or experts this rank holds.

        Where ranks outnumber them, neighbouring ranks hold the same one.
        """
        first_id = count * self.rank // self.world_size
        return range(first_id, first_id + max(1, count // self.world_size))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks, with the same bits on each. It may overwrite `x`."""
        if self.world_size == 1:
            return x
        if self.world_size > 2 and x.is_cpu:
            # gloo's order of adding depends on the tensor's size, which breaks batch invariance.
            first, *others = self.all_gather(x)
            total = first.float()
            for other in others:
                total = total + other.float()
            return total.to(x.dtype)
        self.process_group.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Return every rank's `x`, which must have the same shape on all."""
        if self.world_size == 1:
            return [x]
        parts = list(x.new_empty(self.world_size, *x.shape).unbind())
        self.process_group.allgather([parts], [x.contiguous()]).wait()
        return parts

    def all_gather_columns(self, x: Tensor, num_columns: int) -> Tensor:
        """Return `[row, num_columns]`, of which each rank passes its `local_range` of columns."""
        if self.world_size == 1:
            return x
        sizes = [len(self.local_range(num_columns, rank=rank)) for rank in range(self.world_size)]
        padded_parts = self.all_gather(F.pad(x, (0, max(sizes) - x.shape[1])))
        parts = [part[:, :size] for part, size in zip(padded_parts, sizes, strict=True)]
        return torch.cat(parts, dim=1)

    def barrier(self, device: str) -> None:
        """Make later work on the device's stream wait until every rank has come this far."""
        if self.world_size > 1:
            self.all_reduce(torch.zeros(1, device=device))


SINGLE_RANK = TensorParallelGroup()
