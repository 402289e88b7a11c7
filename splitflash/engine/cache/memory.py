"""The KV cache's memory: one tensor for each group."""

import contextlib
import math
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor

from splitflash.engine.spec import DRAFT, TARGET, EngineSpec
from splitflash.errors import SetupError


def cache_shapes(spec: EngineSpec) -> dict[str, tuple[int, ...]]:
    """Of one rank: `[page, kv_head, layer, k/v, token, dim]`, so that heads are runs of bytes."""
    contents = {TARGET: (spec.model.architecture, len(spec.model.architecture.layers))}
    if spec.drafter:
        contents[DRAFT] = spec.drafter.architecture, spec.drafter.cache_layers
    shapes: dict[str, tuple[int, ...]] = {}
    for group, paging in spec.limits.groups.items():
        arch, layers = contents[group]
        page = (arch.heads_of_a_rank(spec.ranks)[1], layers, 2, paging.page_size, arch.head_dim)
        shapes[group] = (paging.pages + 1, *page)
    return shapes


def cache_bytes(spec: EngineSpec) -> int:
    itemsize: int = getattr(torch, spec.dtype).itemsize
    return sum(map(math.prod, cache_shapes(spec).values())) * itemsize


@contextlib.contextmanager
def out_of_memory(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SetupError(f"the GPU has no room for {what}. {advice}") from None


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    """On a CPU, memory is taken as it is first written, in huge pages: they transfer faster."""
    size = math.prod(shape) * dtype.itemsize
    what = f"a KV cache of {size / 2**30:.1f} GiB"
    dense = "(for a dense arena: max_model_len or scheduler.max_running)."
    if device != "cpu":
        advice = f"Lower kv_cache.max_tokens or kv_cache.gpu_memory_fraction {dense}"
        with out_of_memory(what, advice):
            return torch.zeros(shape, dtype=dtype, device=device)
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise SetupError(
            f"there is no room for {what}. Lower kv_cache.max_tokens {dense}"
        ) from None
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
