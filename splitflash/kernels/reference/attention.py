"""RoPE, the KV store and paged attention in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.composed import ComposedAttentionOps
from splitflash.kernels.interface import AttentionMetadata, Norm, Rotary
from splitflash.kernels.reference.linear import rms_norm


class ReferenceAttentionOps(ComposedAttentionOps):
    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        _, num_kv_heads, _, _, page_size, head_dim = cache.shape
        heads = qkv.unflatten(1, (-1, head_dim))  # [token, head, dim]
        num_heads = heads.shape[1] - 2 * num_kv_heads
        q, k, v = heads.split([num_heads, num_kv_heads, num_kv_heads], dim=1)
        cos_sin = rotary.cos_sin[metadata.positions, None]
        pages = metadata.slot_mapping // page_size
        offsets = metadata.slot_mapping % page_size
        cache[pages, :, layer, 0, offsets] = _norm_and_rotate(k, rotary.k_norm, cos_sin)
        cache[pages, :, layer, 1, offsets] = v
        return _norm_and_rotate(q, rotary.q_norm, cos_sin)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        metadata: AttentionMetadata,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        page_size = cache.shape[4]
        out = torch.empty_like(q)
        query_start_loc = metadata.query_start_loc.tolist()
        request_slots = metadata.request_slots.tolist()
        first_visible = metadata.first_visible.tolist()
        for seq, seq_len in enumerate(metadata.seq_lens.tolist()):
            start, end = query_start_loc[seq : seq + 2]

            # Gather only the keys that some query sees, since the others may hold NaN.
            first_key = first_visible[seq]
            if window is not None:
                first_query = seq_len - (end - start)
                first_key = max(first_key, first_query - window + 1)
            key_positions = torch.arange(first_key, seq_len, device=q.device)
            pages = metadata.block_table[request_slots[seq], key_positions // page_size]
            kv = cache[pages, :, layer, :, key_positions % page_size]  # [key, kv_head, k/v, dim]
            k, v = kv.float().permute(2, 1, 0, 3)  # each [kv_head, key, dim]

            distances = metadata.positions[start:end, None] - key_positions  # [query, key]
            visible = distances >= 0 if causal else torch.ones_like(distances, dtype=torch.bool)
            if window is not None:
                visible &= distances.abs() < window

            queries = q[start:end].float().transpose(0, 1)  # [head, query, dim]
            attended = F.scaled_dot_product_attention(
                queries[None], k[None], v[None], visible, enable_gqa=True
            )
            out[start:end] = attended[0].transpose(0, 1)
        return out.flatten(1)


def _norm_and_rotate(x: Tensor, norm: Norm | None, cos_sin: Tensor) -> Tensor:
    """Apply RoPE to `[token, head, dim]`. The two halves of the rotated dims form the pairs."""
    rotary_dim = cos_sin.shape[-1]
    cos, sin = cos_sin.tensor_split(2, dim=-1)
    normed = x.float() if norm is None else rms_norm(x.float(), norm)
    low, high, unrotated = normed.tensor_split([rotary_dim // 2, rotary_dim], dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1)
    return rotated.to(x.dtype)
