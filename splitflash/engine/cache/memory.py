"""The KV cache's memory: one tensor for each cache group."""

import contextlib
import math
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor

from splitflash.engine.cache.spec import PoolSpec
from splitflash.engine.spec import EngineSpec
from splitflash.errors import OutOfGpuMemoryError, SetupError
from splitflash.models.cache_groups import pending_inputs_shape

_ARENA_ADVICE = "(for a dense arena: max_model_len or scheduler.max_running)."


def cache_shapes(spec: EngineSpec) -> dict[str, tuple[int, ...]]:
    """Return the shape of each group's tensor on one rank. The first page is the scratch page."""
    return {
        group.name: (pool.num_pages + 1, *group.page_shape(pool.page_size, spec.world_size))
        for pool in spec.cache.pools
        for group in pool.groups
    }


def cache_dtype(spec: EngineSpec, group_name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, spec.cache.groups[group_name].dtype or spec.dtype)
    return dtype


def pool_bytes(spec: EngineSpec, pool: PoolSpec) -> int:
    """Return how much memory one pool's groups take on one rank."""
    shapes = cache_shapes(spec)
    names = [group.name for group in pool.groups]
    return sum(math.prod(shapes[name]) * cache_dtype(spec, name).itemsize for name in names)


def cache_bytes(spec: EngineSpec) -> int:
    """Return how much memory the cache takes on one rank."""
    return sum(pool_bytes(spec, pool) for pool in spec.cache.pools)


@contextlib.contextmanager
def out_of_memory(what: str, advice: str) -> Iterator[None]:
    """Turn a GPU's running out of memory into a start-up error that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise OutOfGpuMemoryError(f"the GPU has no room for {what}. {advice}") from None


def allocate(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: str,
    what: str = "a tensor",
    advice: str = "",
) -> Tensor:
    """Return a tensor of zeros. On a CPU, its memory is taken only as it is first written.

    If there is no room, the error names `what`, and ends with `advice`.
    """
    num_bytes = math.prod(shape) * dtype.itemsize
    what = f"{what} of {num_bytes / 2**30:.1f} GiB"
    if device != "cpu":
        with out_of_memory(what, advice):
            return torch.zeros(shape, dtype=dtype, device=device)

    try:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise SetupError(f"there is no room for {what}. {advice}".strip()) from None
    # Huge pages transfer faster, but the kernel may have none.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def allocate_caches(spec: EngineSpec) -> dict[str, Tensor]:
    """Return each group's tensor on one rank."""
    kv_settings = "kv_cache.max_tokens"
    if spec.device != "cpu":
        kv_settings += " or kv_cache.gpu_memory_fraction"
    caches = {}
    for group, shape in cache_shapes(spec).items():
        what = "a KV cache"
        advice = f"Lower {kv_settings} {_ARENA_ADVICE}"
        if spec.cache.pool_of[group].holds_states:
            what = "recurrent states"
            advice = "Lower kv_cache.max_states."
        caches[group] = allocate(shape, cache_dtype(spec, group), spec.device, what, advice)
    return caches


def allocate_pending_inputs(spec: EngineSpec) -> Tensor | None:
    """Return where recurrent layers keep each request slot's tokens until they are verified."""
    if spec.cache.state_pool is None:
        return None
    limits = spec.limits
    shape = pending_inputs_shape(
        spec.model.architecture, limits.max_verified_tokens, spec.world_size
    )
    return allocate(
        (limits.max_running + 1, *shape),
        spec.torch_dtype,
        spec.device,
        what="unverified tokens' inputs",
        advice="Lower scheduler.max_running.",
    )
