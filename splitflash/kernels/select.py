"""Chooses the back end, and checks it against `reference` on this device before it serves."""

import logging
from collections.abc import Iterable, Iterator

import torch

from splitflash.errors import SetupError
from splitflash.kernels.base import AttentionMetadata, Kernels, Norm, Rotary
from splitflash.kernels.cpu import CpuKernels, levels
from splitflash.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def select_kernels(backend: str, device: str, dtype: torch.dtype, threads: int) -> Kernels:
    """Also sets torch's threads: beside the native pool, a second one would only contend."""
    torch.set_num_threads(threads)
    if device == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            "the device is cuda, but torch sees no GPU. Install torch for CUDA and check the "
            "driver with nvidia-smi, or use --device cpu."
        )
    if backend == "reference":
        return ReferenceKernels()
    if backend not in ("auto", "triton" if device == "cuda" else "cpu"):
        raise SetupError(f"kernels.backend={backend} does not run on device={device}. Use auto.")
    if device == "cuda":
        from splitflash.kernels.triton import TritonKernels  # a CPU install has no triton

        return TritonKernels()
    for level in levels():
        kernels = CpuKernels(threads, level)
        if _agree(_products(kernels, dtype), _products(ReferenceKernels(), dtype), dtype):
            torch.set_num_threads(1)
            return kernels
        log.warning("The %s kernels fail their start-up check here, and are not used", level)
    problem = "The native CPU kernels are not available (was there a C++ compiler at install?)"
    if backend == "cpu":
        raise SetupError(f"{problem}. Install g++ and reinstall, or use kernels.backend=auto.")
    log.warning("%s. Using the slow `reference` back end.", problem)
    return ReferenceKernels()


def verified_page_sizes(
    kernels: Kernels,
    candidates: Iterable[int],
    geometry: tuple[int, int, int],
    dtype: torch.dtype,
    device: str,
) -> frozenset[int]:
    """The page sizes at which attention over (heads, KV heads, head size) is right."""

    def passes(page_size: int) -> bool:
        ours, oracle = (
            _attentions(backend, page_size, geometry, dtype, device)
            for backend in (kernels, ReferenceKernels())
        )
        try:
            return _agree(ours, oracle, dtype)
        except Exception as error:  # a compiler or a launch may refuse in any way
            log.warning("%s attention refuses pages of %d: %s", kernels.name, page_size, error)
            return False

    return frozenset(filter(passes, candidates))


def _agree(
    ours: Iterable[torch.Tensor], oracle: Iterable[torch.Tensor], dtype: torch.dtype
) -> bool:
    tolerance = _TOLERANCE[dtype]
    return all(
        torch.allclose(a.float(), b.float(), rtol=tolerance, atol=tolerance)
        for a, b in zip(ours, oracle, strict=True)
    )


def _random(*shape: int, dtype: torch.dtype, device: str = "cpu") -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def _products(kernels: Kernels, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    width = 96
    weight = _random(160, width, dtype=dtype) * 0.5 * width**-0.5
    norm = Norm(torch.ones(width, dtype=dtype), 1e-5)
    for rows in (1, 8, 37):
        x = _random(rows, width, dtype=dtype)
        yield kernels.logits(x, kernels.pack(weight))
        yield kernels.linear(x, kernels.pack(weight, gated=True), norm)


def _attentions(
    kernels: Kernels,
    page_size: int,
    geometry: tuple[int, int, int],
    dtype: torch.dtype,
    device: str,
) -> Iterator[torch.Tensor]:
    """Eight queries that straddle the edge between two pages, which lie out of order."""
    heads, num_kv_heads, head_dim = geometry
    queries, length = 8, page_size + 5
    cache = _random(3, num_kv_heads, 1, 2, page_size, head_dim, dtype=dtype, device=device)
    with torch.device(device):
        table, positions = torch.tensor([[2, 1]]), torch.arange(length - queries, length)
        batch = AttentionMetadata(
            query_start_loc=torch.tensor([0, queries]),
            seq_lens=torch.tensor([length]),
            first_visible=torch.tensor([3]),
            request_slots=torch.tensor([0]),
            block_table=table,
            positions=positions,
            slot_mapping=table[0, positions // page_size] * page_size + positions % page_size,
            max_query_len=queries,
        )
        rotary = Rotary(torch.full((length, head_dim), 0.5**0.5), None, None)
    qkv = _random(queries, (heads + 2 * num_kv_heads) * head_dim, dtype=dtype, device=device)
    q = kernels.rope_store(qkv, rotary, cache, 0, batch)
    yield kernels.attention(q, cache, 0, batch, True, None)
    yield kernels.attention(q, cache, 0, batch, False, 12)
