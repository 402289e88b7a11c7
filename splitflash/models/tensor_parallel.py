"""The processes that share one model, and the collectives that put its parts together."""

from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from operator import add
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class TensorParallelGroup:
    """As one of them sees it. All must make the same calls, in the same order."""

    rank: int = 0
    world_size: int = 1
    group: Any = None

    @classmethod
    def join(cls, index: int, count: int, meeting: str, device: str, timeout_s: float) -> Self:
        """Waits for the others. They are on this host, and all name the same empty file."""
        from torch import distributed

        store, timeout = distributed.FileStore(meeting, count), timedelta(seconds=timeout_s)
        store.set_timeout(timeout)
        backend: Any = getattr(distributed, f"ProcessGroup{'NCCL' if device == 'cuda' else 'Gloo'}")
        if device == "cuda":
            options = backend.Options()
        else:
            options = backend._Options()
            options._devices = [backend.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        return cls(index, count, backend(store, index, count, options))

    def span(self, total: int, unit: int = 1, index: int | None = None) -> range:
        """A rank's part of so many rows, cut at multiples of `unit`, a power of two.

        If there are rows to spare, the cuts are also at multiples of 16, which cuBLAS is fast on.
        """
        unit = max(unit, 16) if total >= 16 * self.world_size else unit
        units, index = -(-total // unit), self.rank if index is None else index
        start, stop = (units * edge // self.world_size * unit for edge in (index, index + 1))
        return range(start, min(stop, total))

    def part(self, total: int) -> range:
        """This rank's heads or experts. Where ranks outnumber them, neighbours hold the same."""
        first = total * self.rank // self.world_size
        return range(first, first + max(1, total // self.world_size))

    def all_reduce(self, x: Tensor) -> Tensor:
        """The same bits on every rank. It may overwrite `x`."""
        if self.world_size > 2 and x.is_cpu:  # gloo's order of adding would depend on the batch
            return reduce(add, (part.float() for part in self.all_gather(x))).to(x.dtype)
        if self.world_size > 1:
            self.group.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, which has one shape on all."""
        if self.world_size == 1:
            return [x]
        parts = list(x.new_empty(self.world_size, *x.shape).unbind())
        self.group.allgather([parts], [x.contiguous()]).wait()
        return parts

    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:
        """`[row, total]`, of which each rank has the columns of its span."""
        if self.world_size == 1:
            return x
        widths = [len(self.span(total, index=index)) for index in range(self.world_size)]
        parts = self.all_gather(F.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

    def barrier(self, device: str) -> None:
        """Work that follows, on the device's stream, waits for every rank to come this far."""
        if self.world_size > 1:
            self.all_reduce(torch.zeros(1, device=device))


SINGLE_RANK = TensorParallelGroup()
