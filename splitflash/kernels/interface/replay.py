"""Replay lets a back end record a forward pass, and run it again without Python."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from splitflash.kernels.interface.attention import AttentionMetadata


class ReplayError(RuntimeError):
    """A forward pass did something that a replay would not repeat."""


class CacheView(NamedTuple):
    """One cache group's pages, and where the sequences of this step lie in them."""

    pages: Tensor
    metadata: AttentionMetadata


Caches = Mapping[str, CacheView]
"""The cache groups that a forward pass uses, by name. Groups of one pool may share metadata."""

Forward = Callable[..., list[Tensor]]
"""A forward pass takes `Caches` and then its input tensors."""


class ReplayOps(Protocol):
    def replay(self, forward: Forward, caches: Caches, *inputs: Tensor) -> list[Tensor]:
        """Return `forward(caches, *inputs)`, which a back end may record once for each shape.

        A replay repeats the back end's ops and nothing else. So `forward` may only chain those and
        take views of tensors, and may not call `add_norm`, `route` or `experts`. A back end that
        records raises `ReplayError` for anything more.

        The results are valid until the same `forward` is replayed again.
        """
