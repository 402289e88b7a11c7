"""One kernel norms and rotates Q and K, and stores K and V in the paged cache."""

import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import AttentionMetadata, Rotary
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two

_HEADS_PER_PROGRAM = 8


def rotate_and_store(
    qkv: Tensor, rotary: Rotary, cache: Tensor, metadata: AttentionMetadata
) -> Tensor:
    """Store K and V for every layer of `cache`, and return Q.

    `qkv` holds the heads of each layer in turn. It has query heads only if there is one layer.
    """
    num_tokens = len(qkv)
    _, num_kv_heads, num_layers, _, page_size, head_dim = cache.shape
    num_qkv_heads = qkv.shape[1] // (num_layers * head_dim)
    num_heads = num_qkv_heads - 2 * num_kv_heads
    if num_heads and (rotary.q_norm is None) != (rotary.k_norm is None):
        raise ValueError("the triton back end norms both Q and K, or neither")
    q = qkv.new_empty(num_tokens, num_heads, head_dim)
    # Another tensor stands in for each pointer whose values the kernel does not use.
    k_norm_weight = rotary.k_norm.weight if rotary.k_norm else qkv
    q_norm_weight = rotary.q_norm.weight if rotary.q_norm else k_norm_weight
    launch(
        norm_rope_store,
        (num_tokens, ceil_div(num_qkv_heads, _HEADS_PER_PROGRAM), num_layers),
        qkv,
        q if num_heads else qkv,
        cache,
        rotary.cos_sin if rotary.cos_sin.numel() else qkv,
        q_norm_weight,
        k_norm_weight,
        rotary.k_norm.eps if rotary.k_norm else 0.0,
        float(rotary.q_norm is not None and rotary.q_norm.is_centred),
        float(rotary.k_norm is not None and rotary.k_norm.is_centred),
        metadata.positions,
        metadata.slot_mapping,
        qkv.stride(0),
        cache.stride(0),
        cache.stride(1),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        NUM_PAIRS=rotary.cos_sin.shape[1] // 2,
        PAGE_SIZE=page_size,
        HAS_NORM=rotary.k_norm is not None,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_DIMS=next_power_of_two(head_dim),
    )
    return q


@kernel(aligned="qkv q cache token_stride page_stride head_stride")
def norm_rope_store(
    qkv: tl.tensor,  # [token, layer, head, dim]: the heads of Q, then those of K, then those of V
    q: tl.tensor,  # [token, head, dim]
    cache: tl.tensor,  # [page, kv_head, layer, k/v, token, dim]
    cos_sin: tl.tensor,  # [position, 2 * NUM_PAIRS]
    q_norm_weight: tl.tensor,  # [dim]
    k_norm_weight: tl.tensor,  # [layer, dim]
    eps: float,
    q_weight_offset: float,  # Each of these two is 1 for a centred norm, and otherwise 0.
    k_weight_offset: float,
    positions: tl.tensor,  # [token]
    slot_mapping: tl.tensor,  # [token]
    token_stride: int,
    page_stride: int,
    head_stride: int,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,  # of rotated dimensions. A layer without RoPE has none.
    PAGE_SIZE: tl.constexpr,
    HAS_NORM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """One program handles BLOCK_HEADS heads, of Q, K or V, for one token in one layer."""
    NUM_QKV_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    layer = tl.program_id(2)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    paired_dims = tl.where(dims < NUM_PAIRS, dims + NUM_PAIRS, dims - NUM_PAIRS)
    dim_mask = dims < HEAD_DIM
    is_q = heads < NUM_HEADS
    is_v = heads >= NUM_HEADS + NUM_KV_HEADS
    mask = (heads < NUM_QKV_HEADS) & dim_mask

    # Each value is loaded beside the one that RoPE pairs it with: [head, dim].
    head_pointers = qkv + token * token_stride + (layer * NUM_QKV_HEADS + heads) * HEAD_DIM
    projected = tl.load(head_pointers + dims, mask, other=0.0)
    values = projected.to(tl.float32)
    paired = tl.load(head_pointers + paired_dims, mask, other=0.0).to(tl.float32)
    if HAS_NORM:
        scale = tl.rsqrt(tl.sum(values * values, axis=1) / HEAD_DIM + eps)[:, None]
        layer_k_weight = k_norm_weight + layer * HEAD_DIM
        weight_offsets = tl.where(is_q, q_weight_offset, k_weight_offset)
        q_weights = tl.load(q_norm_weight + dims, dim_mask)
        k_weights = tl.load(layer_k_weight + dims, dim_mask)
        weights = tl.where(is_q, q_weights, k_weights).to(tl.float32) + weight_offsets
        values = values * scale * weights
        q_weights = tl.load(q_norm_weight + paired_dims, dim_mask)
        k_weights = tl.load(layer_k_weight + paired_dims, dim_mask)
        weights = tl.where(is_q, q_weights, k_weights).to(tl.float32) + weight_offsets
        paired = paired * scale * weights

    if NUM_PAIRS > 0:
        cos_pointers = cos_sin + tl.load(positions + token) * (2 * NUM_PAIRS) + dims % NUM_PAIRS
        cos = tl.load(cos_pointers, dims < 2 * NUM_PAIRS, other=1.0)
        sin = tl.load(cos_pointers + NUM_PAIRS, dims < 2 * NUM_PAIRS, other=0.0)
        values = values * cos + tl.where(dims < NUM_PAIRS, -paired, paired) * sin
    rotated = values.to(projected.dtype)
    if NUM_HEADS > 0:
        tl.store(q + (token * NUM_HEADS + heads) * HEAD_DIM + dims, rotated, mask & is_q)

    cache_slot = tl.load(slot_mapping + token)
    kv_heads = (heads - NUM_HEADS) % NUM_KV_HEADS
    in_head = ((layer * 2 + is_v.to(tl.int32)) * PAGE_SIZE + cache_slot % PAGE_SIZE) * HEAD_DIM
    page_pointer = cache + cache_slot // PAGE_SIZE * page_stride
    cache_pointers = page_pointer + kv_heads.to(tl.int64) * head_stride + in_head
    tl.store(cache_pointers + dims, tl.where(is_v, projected, rotated), mask & ~is_q)
