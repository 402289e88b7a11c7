"""RoPE, the KV store and paged attention in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.composed import ComposedAttentionOps
from splitflash.kernels.interface import AttentionMetadata, AttentionOptions, Norm, Rotary
from splitflash.kernels.reference.linear import rms_norm


class ReferenceAttentionOps(ComposedAttentionOps):
    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
        q, k, _ = qkv.float().tensor_split([q_width, q_width + k_width], dim=1)
        return torch.stack([q.square().mean(dim=1), k.square().mean(dim=1)], dim=1)

    def norm_qk(self, qkv: Tensor, mean_squares: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        q_width = len(q_norm.weight)
        q, k, v = qkv.float().tensor_split([q_width, q_width + len(k_norm.weight)], dim=1)
        q = q * torch.rsqrt(mean_squares[:, :1] + q_norm.eps) * q_norm.weight
        k = k * torch.rsqrt(mean_squares[:, 1:] + k_norm.eps) * k_norm.weight
        return torch.cat([q, k, v], dim=1).to(qkv.dtype)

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
        if rotary.v_norm:
            v = rms_norm(v.float(), rotary.v_norm).to(v.dtype)
        cache[pages, :, layer, 1, offsets] = v
        return _norm_and_rotate(q, rotary.q_norm, cos_sin)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        metadata: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        page_size = cache.shape[4]
        window = options.window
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
            visible = torch.ones_like(distances, dtype=torch.bool)
            if options.causal:
                visible &= distances >= 0
            if window is not None:
                visible &= distances.abs() < window

            queries = q[start:end].float().transpose(0, 1)  # [head, query, dim]
            out[start:end] = _attend(queries, k, v, visible, options).transpose(0, 1)
        return out.flatten(1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    """Return one sequence's `[head, query, dim]`. `visible` is `[query, key]`."""
    mask = visible
    if options.sinks is not None:
        # A sink is one more key, whose K and V are zeros. The mask adds its logit.
        k = F.pad(k, (0, 0, 0, 1))
        v = F.pad(v, (0, 0, 0, 1))
        key_mask = torch.where(visible, 0.0, -torch.inf).expand(len(q), -1, -1)
        sink_mask = options.sinks[:, None, None].expand(-1, len(visible), 1)
        mask = torch.cat([key_mask, sink_mask], dim=2)
    attended = F.scaled_dot_product_attention(
        q[None], k[None], v[None], mask, scale=options.scale, enable_gqa=True
    )
    return attended[0]


def _norm_and_rotate(x: Tensor, norm: Norm | None, cos_sin: Tensor) -> Tensor:
    """Apply RoPE to `[token, head, dim]`. The two halves of the rotated dims form the pairs."""
    rotary_dim = cos_sin.shape[-1]
    cos, sin = cos_sin.tensor_split(2, dim=-1)
    normed = x.float() if norm is None else rms_norm(x.float(), norm)
    low, high, unrotated = normed.tensor_split([rotary_dim // 2, rotary_dim], dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1)
    return rotated.to(x.dtype)
