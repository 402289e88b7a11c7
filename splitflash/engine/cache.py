"""The KV cache's memory: one tensor for each group."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from splitflash.engine.spec import DRAFT, TARGET, EngineSpec
from splitflash.errors import SetupError


def cache_shapes(spec: EngineSpec) -> dict[str, tuple[int, ...]]:
    """`[page, kv_head, layer, k/v, token, dim]`, so that a page is one run of bytes."""
    contents = {TARGET: (spec.model.architecture, len(spec.model.architecture.layers))}
    if spec.drafter:
        contents[DRAFT] = spec.drafter.architecture, spec.drafter.cache_layers
    shapes: dict[str, tuple[int, ...]] = {}
    for group, paging in spec.limits.groups.items():
        arch, layers = contents[group]
        page = (arch.kv_heads, layers, 2, paging.page_size, arch.head_dim)
        shapes[group] = (paging.pages + 1, *page)
    return shapes


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    """On a CPU, memory is taken as it is first written, in huge pages: they transfer faster."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if device != "cpu":
            return torch.zeros(shape, dtype=dtype, device=device)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError, torch.OutOfMemoryError):
        raise SetupError(
            f"there is no room for a KV cache of {size / 2**30:.1f} GiB. Lower kv_cache.max_tokens "
            "(for a dense arena: max_model_len or scheduler.max_running)."
        ) from None
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
