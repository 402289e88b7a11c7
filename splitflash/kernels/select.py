"""Chooses the back end, and checks it against `reference` on this device before it serves."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.cpu import CpuKernels, levels
from splitflash.kernels.driver import explain_missing_gpu
from splitflash.kernels.interface import (
    Activation,
    AttentionMetadata,
    AttentionOptions,
    Kernels,
    Norm,
    Rotary,
)
from splitflash.kernels.quantized import WeightFormat
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.rounding import quantize

log = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def select_kernels(
    backend: str,
    device: str,
    dtype: torch.dtype,
    threads: int,
    *,
    fp8_activations: bool = True,
    int8_activations: bool = True,
) -> Kernels:
    """Return the back end that `kernels.backend` asks for, and set torch's number of threads."""
    torch.set_num_threads(threads)
    if device == "cuda" and not torch.cuda.is_available():
        raise SetupError(f"the device is cuda, but torch sees no GPU. {explain_missing_gpu()}")
    if backend == "reference":
        return ReferenceKernels()
    device_backend = "triton" if device == "cuda" else "cpu"
    if backend not in ("auto", device_backend):
        raise SetupError(f"kernels.backend={backend} does not run on device={device}. Use auto.")
    if device == "cuda":
        from splitflash.kernels.triton import TritonKernels  # a CPU install has no triton

        return TritonKernels(fp8_activations=fp8_activations)

    # Whoever asks for float32 wants precision, so its activations are never rounded.
    int8_activations = int8_activations and dtype != torch.float32
    if kernels := _best_cpu_kernels(dtype, threads, int8_activations):
        # The native kernels have their own threads, with which torch's would only contend.
        torch.set_num_threads(1)
        return kernels
    problem = "The native CPU kernels are not available (was there a C++ compiler at install?)"
    if levels():
        problem = "The native CPU kernels fail their start-up check (is their build out of date?)"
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
    """Return the candidate page sizes at which the back end's attention matches `reference`.

    `geometry` is `(num_heads, num_kv_heads, head_dim)`.
    """
    verified = set()
    for page_size in candidates:
        try:
            actual = _run_attention(kernels, page_size, geometry, dtype, device)
            expected = _run_attention(ReferenceKernels(), page_size, geometry, dtype, device)
            if _all_close(actual, expected, dtype):
                verified.add(page_size)
        except Exception as error:  # a compiler or a launch may refuse in any way
            log.warning("%s attention refuses pages of %d: %s", kernels.name, page_size, error)
    return frozenset(verified)


def _best_cpu_kernels(
    dtype: torch.dtype, threads: int, int8_activations: bool
) -> CpuKernels | None:
    """Return the native kernels of the best instruction-set level whose products are right."""
    for level in levels():
        kernels = CpuKernels(threads, level, int8_activations=int8_activations)
        actual = _run_products(kernels, dtype)
        expected = _run_products(ReferenceKernels(), dtype)
        if _all_close(actual, expected, dtype):
            return kernels
        log.warning("The %s kernels fail their start-up check here, and are not used", level)
    return None


def _all_close(actual: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> bool:
    tolerance = _TOLERANCE[dtype]
    return all(
        torch.allclose(a.float(), b.float(), rtol=tolerance, atol=tolerance)
        for a, b in zip(actual, expected, strict=True)
    )


def _random(*shape: int, dtype: torch.dtype, device: str = "cpu") -> Tensor:
    """Return values that depend only on the shape, so that both back ends get the same."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def _run_products(kernels: Kernels, dtype: torch.dtype) -> list[Tensor]:
    """Return a plain, a gated and an integer product, for batches of a few sizes."""
    num_inputs = 96
    weight = _random(160, num_inputs, dtype=dtype) * 0.5 * num_inputs**-0.5
    norm = Norm(torch.ones(num_inputs, dtype=dtype), 1e-5)
    integer_weight = quantize(weight, WeightFormat.INT8, for_int8_inputs=False)
    results = []
    for num_tokens in (1, 8, 37):
        x = _random(num_tokens, num_inputs, dtype=dtype)
        results.append(kernels.logits(x, kernels.pack(weight)))
        results.append(kernels.linear(x, kernels.pack(weight, activation=Activation.SILU), norm))
        # These inputs are small, so that rounding them to int8 stays within the tolerance.
        results.append(kernels.logits(x / 4, kernels.pack(integer_weight)))
    return results


def _run_attention(
    kernels: Kernels,
    page_size: int,
    geometry: tuple[int, int, int],
    dtype: torch.dtype,
    device: str,
) -> list[Tensor]:
    """Return causal and windowed attention for queries that straddle two pages out of order."""
    num_heads, num_kv_heads, head_dim = geometry
    num_queries = 8
    seq_len = page_size + 5
    cache = _random(3, num_kv_heads, 1, 2, page_size, head_dim, dtype=dtype, device=device)
    with torch.device(device):
        block_table = torch.tensor([[2, 1]])
        positions = torch.arange(seq_len - num_queries, seq_len)
        metadata = AttentionMetadata(
            query_start_loc=torch.tensor([0, num_queries]),
            seq_lens=torch.tensor([seq_len]),
            first_visible=torch.tensor([3]),
            request_slots=torch.tensor([0]),
            block_table=block_table,
            positions=positions,
            slot_mapping=block_table[0, positions // page_size] * page_size + positions % page_size,
            max_query_len=num_queries,
        )
        rotary = Rotary(torch.full((seq_len, head_dim), 0.5**0.5), q_norm=None, k_norm=None)
    qkv_width = (num_heads + 2 * num_kv_heads) * head_dim
    qkv = _random(num_queries, qkv_width, dtype=dtype, device=device)
    q = kernels.rope_store(qkv, rotary, cache, 0, metadata)
    return [
        kernels.attention(q, cache, 0, metadata, AttentionOptions()),
        kernels.attention(q, cache, 0, metadata, AttentionOptions(causal=False, window=12)),
    ]
