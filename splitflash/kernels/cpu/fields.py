"""Tensors as the fields of the structs in native/ops.h.

The native code trusts addresses and sizes, so every tensor's shape, dtype and layout is checked
here. It checks the indices that tensors hold itself.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from splitflash.kernels.base import AttentionMetadata, Norm

try:
    native: Any = importlib.import_module("splitflash.kernels.cpu._native")
except ModuleNotFoundError:
    native = None

_NO_NORM = (0, 0.0)


def address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    if tensor.shape == shape and tensor.dtype is dtype and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise ValueError(
        f"expected a contiguous {dtype} tensor of shape {shape} on the CPU, got a {tensor.dtype} "
        f"one of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
    )


def norm_fields(norm: Norm | None, dtype: torch.dtype, width: int) -> tuple[int, float]:
    return _NO_NORM if norm is None else (address(norm.weight, dtype, width), norm.eps)


class Paging:
    """A cache and a batch, checked once for all the layers of a step."""

    def __init__(self, cache: Tensor, batch: AttentionMetadata) -> None:
        self.cache, self.batch, self.dtype = cache, batch, cache.dtype
        if cache.dim() == 4:  # a per-token cache has neither layers nor K and V
            layers = 0
            pages, self.num_kv_heads, page_size, self.head_dim = cache.shape
        else:
            pages, self.num_kv_heads, layers, two, page_size, self.head_dim = cache.shape
            if two != 2 or self.head_dim % 2:
                raise ValueError("a cache must have K and V, and its head_dim must be even")
        if not cache.numel():
            raise ValueError("a cache must not be empty")
        sequences, self.tokens = batch.seq_lens.numel(), batch.positions.numel()
        slots, width = batch.block_table.shape
        self.fields = (
            address(cache, self.dtype, *cache.shape),
            *(pages, self.num_kv_heads, layers, page_size, self.head_dim),
            address(batch.query_start_loc, torch.int64, sequences + 1),
            address(batch.seq_lens, torch.int64, sequences),
            address(batch.first_visible, torch.int64, sequences),
            address(batch.request_slots, torch.int64, sequences),
            address(batch.block_table, torch.int64, slots, width),
            address(batch.positions, torch.int64, self.tokens),
            address(batch.slot_mapping, torch.int64, self.tokens),
            *(sequences, self.tokens, slots, width),
        )
