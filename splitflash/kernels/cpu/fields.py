"""Turns tensors into the fields of the structs in native/ops.h.

The native code trusts addresses and sizes, so every tensor's shape, dtype and layout is checked
here. The native code itself checks the indices that tensors hold.
"""

import importlib
from abc import ABC, abstractmethod
from typing import Any, TypeVar

import torch
from torch import Tensor

from splitflash.kernels.interface import AttentionMetadata, Norm

try:
    native: Any = importlib.import_module("splitflash.kernels.cpu._native")
except ModuleNotFoundError:  # the package was installed without a compiler
    native = None

NULL = 0
NATIVE_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # the enum `Dtype`
_MAX_PAGINGS = 8


def address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """Return the address of a tensor, which must be contiguous and of this dtype and shape."""
    if tensor.shape == shape and tensor.dtype is dtype and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise ValueError(
        f"expected a contiguous {dtype} tensor of shape {shape} on the CPU, got a {tensor.dtype} "
        f"one of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
    )


def optional_address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    return NULL if tensor is None else address(tensor, dtype, *shape)


def norm_fields(norm: Norm | None, dtype: torch.dtype, width: int) -> tuple[int, float, bool, bool]:
    """Return the fields of the native `Norm`."""
    if norm is None:
        return NULL, 0.0, False, False
    return address(norm.weight, dtype, width), norm.eps, norm.is_centred, norm.scales_input


class Paging(ABC):
    """A cache and its metadata, checked. `fields` are those of the two native structs, in turn."""

    def __init__(self, cache: Tensor, metadata: AttentionMetadata) -> None:
        if not cache.numel():
            raise ValueError("a cache must not be empty")
        self.cache = cache
        self.metadata = metadata
        self.dtype = cache.dtype
        self.num_seqs = metadata.seq_lens.numel()
        self.num_tokens = metadata.positions.numel()
        num_request_slots, max_pages_per_seq = metadata.block_table.shape
        self.fields = (
            address(cache, self.dtype, *cache.shape),
            *self._cache_sizes(),
            address(metadata.query_start_loc, torch.int64, self.num_seqs + 1),
            address(metadata.seq_lens, torch.int64, self.num_seqs),
            address(metadata.first_visible, torch.int64, self.num_seqs),
            address(metadata.request_slots, torch.int64, self.num_seqs),
            address(metadata.block_table, torch.int64, num_request_slots, max_pages_per_seq),
            address(metadata.positions, torch.int64, self.num_tokens),
            address(metadata.slot_mapping, torch.int64, self.num_tokens),
            self.num_seqs,
            self.num_tokens,
            num_request_slots,
            max_pages_per_seq,
        )

    @abstractmethod
    def _cache_sizes(self) -> tuple[int, ...]:
        """Check the cache's shape, and return the sizes that its native struct holds."""


class KVPaging(Paging):
    """The paging of a KV cache, `[page, kv_head, layer, k/v, token, dim]`."""

    def _cache_sizes(self) -> tuple[int, ...]:
        shape = self.cache.shape
        if len(shape) != 6 or shape[3] != 2 or shape[5] % 2:
            raise ValueError("a KV cache must have K and V, and its head_dim must be even")
        num_pages, self.num_kv_heads, num_layers, _, page_size, self.head_dim = shape
        return num_pages, self.num_kv_heads, num_layers, page_size, self.head_dim


class PerTokenPaging(Paging):
    """The paging of a per-token cache, `[page, part, token, dim]`."""

    def _cache_sizes(self) -> tuple[int, ...]:
        if self.cache.dim() != 4:
            raise ValueError("a per-token cache must be [page, part, token, dim]")
        return tuple(self.cache.shape)


class StatePaging(Paging):
    """The paging of recurrent states, `[page, value head, layer, key_dim, value_dim]`."""

    def _cache_sizes(self) -> tuple[int, ...]:
        if self.cache.dim() != 5 or self.dtype is not torch.float32:
            raise ValueError("states must be [page, value head, layer, key, value] in float32")
        _, self.num_value_heads, _, _, self.value_dim = self.cache.shape
        return tuple(self.cache.shape)


_PagingT = TypeVar("_PagingT", bound=Paging)


class PagingCache:
    """Remembers the latest `Paging` of each cache, so that a step checks each group only once."""

    def __init__(self) -> None:
        # The tuple is replaced and never changed, since several threads may share a back end.
        self._latest: tuple[Paging, ...] = ()

    def get(self, kind: type[_PagingT], cache: Tensor, metadata: AttentionMetadata) -> _PagingT:
        for known in self._latest:
            if known.cache is cache and known.metadata is metadata and isinstance(known, kind):
                return known
        paging = kind(cache, metadata)
        others = [known for known in self._latest if known.cache is not cache]
        self._latest = (paging, *others[: _MAX_PAGINGS - 1])
        return paging
