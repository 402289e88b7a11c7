"""RoPE, the KV store and paged attention on the CPU (native/rope.h and native/attention.h)."""

import torch
from torch import Tensor

from splitflash.kernels.composed import ComposedAttentionOps
from splitflash.kernels.cpu.fields import KVPaging, address, native, norm_fields, optional_address
from splitflash.kernels.cpu.runtime import CpuRuntime
from splitflash.kernels.interface import AttentionMetadata, AttentionOptions, Norm, Rotary

_NO_WINDOW = 1 << 60  # longer than any sequence


class CpuAttentionOps(CpuRuntime, ComposedAttentionOps):
    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
        num_tokens, width = qkv.shape
        out = torch.empty(num_tokens, 2, dtype=torch.float32)
        self._recorder.launch(
            native.qk_mean_squares,
            qkv.dtype,
            address(qkv, qkv.dtype, num_tokens, width),
            num_tokens,
            width,
            q_width,
            k_width,
            out.data_ptr(),
        )
        return out

    def norm_qk(self, qkv: Tensor, mean_squares: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        num_tokens, width = qkv.shape
        dtype = qkv.dtype
        q_width = q_norm.weight.numel()
        k_width = k_norm.weight.numel()
        out = torch.empty(num_tokens, width, dtype=dtype)
        self._recorder.launch(
            native.norm_qk,
            dtype,
            address(qkv, dtype, num_tokens, width),
            num_tokens,
            width,
            q_width,
            k_width,
            address(mean_squares, torch.float32, num_tokens, 2),
            *norm_fields(q_norm, dtype, q_width),
            *norm_fields(k_norm, dtype, k_width),
            out.data_ptr(),
        )
        return out

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        paging = self._pagings.get(KVPaging, cache, metadata)
        dtype = paging.dtype
        head_dim = paging.head_dim
        num_tokens, width = qkv.shape
        num_heads = width // head_dim - 2 * paging.num_kv_heads
        has_whole_heads = num_heads >= 0 and width % head_dim == 0
        if not has_whole_heads or num_tokens != paging.num_tokens or qkv.dtype is not dtype:
            raise ValueError(
                f"{qkv.dtype} qkv of {num_tokens} x {width} does not fit the cache and its metadata"
            )
        token_stride, column_stride = qkv.stride()
        if not qkv.is_cpu or (num_tokens and column_stride != 1):
            raise ValueError("qkv must have contiguous rows on the CPU")

        max_positions, rotary_dim = rotary.cos_sin.shape
        q = torch.empty(num_tokens, num_heads, head_dim, dtype=dtype)
        self._recorder.launch(
            native.rope_store,
            dtype,
            *paging.fields,
            layer,
            *norm_fields(rotary.q_norm, dtype, head_dim),
            *norm_fields(rotary.k_norm, dtype, head_dim),
            *norm_fields(rotary.v_norm, dtype, head_dim),
            address(rotary.cos_sin, torch.float32, max_positions, rotary_dim),
            max_positions,
            rotary_dim,
            qkv.data_ptr(),
            token_stride,
            num_heads,
            q.data_ptr(),
        )
        return q

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        metadata: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        paging = self._pagings.get(KVPaging, cache, metadata)
        num_heads = q.shape[1]
        window = options.window
        if num_heads % paging.num_kv_heads:
            raise ValueError(f"{num_heads} heads cannot share {paging.num_kv_heads} KV heads")
        if window is not None and window < 1:
            raise ValueError(f"a window of {window} shows no key")
        out = torch.empty(paging.num_tokens, num_heads * paging.head_dim, dtype=paging.dtype)
        self._recorder.launch(
            native.attention,
            paging.dtype,
            *paging.fields,
            layer,
            address(q, paging.dtype, paging.num_tokens, num_heads, paging.head_dim),
            num_heads,
            options.causal,
            _NO_WINDOW if window is None else min(window, _NO_WINDOW),
            options.scale or 0.0,
            optional_address(options.sinks, torch.float32, num_heads),
            out.data_ptr(),
        )
        return out
