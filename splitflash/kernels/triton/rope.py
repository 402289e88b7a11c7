"""One kernel norms Q, K and V, rotates Q and K, and stores K and V in the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import AttentionMetadata, Rotary
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.norms import inverse_rms, load_norm_weights, norm_arguments, rms_norm

_MAX_HEADS_PER_PROGRAM = 8
_MAX_VALUES_PER_PROGRAM = 2048  # so that wide heads still fit into registers
_VALUES_PER_WARP = 256  # with more, sm100 spills registers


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
    block_dims = next_power_of_two(head_dim)
    block_heads = max(1, min(_MAX_HEADS_PER_PROGRAM, _MAX_VALUES_PER_PROGRAM // block_dims))
    # Another tensor stands in for each pointer whose values the kernel does not use.
    launch(
        norm_rope_store,
        (num_tokens, ceil_div(num_qkv_heads, block_heads), num_layers),
        qkv,
        q if num_heads else qkv,
        cache,
        rotary.cos_sin if rotary.cos_sin.numel() else qkv,
        *norm_arguments(rotary.q_norm or rotary.k_norm, qkv),
        *norm_arguments(rotary.k_norm, qkv),
        *norm_arguments(rotary.v_norm, qkv),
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
        HAS_QK_NORM=rotary.k_norm is not None,
        HAS_V_NORM=rotary.v_norm is not None,
        BLOCK_HEADS=block_heads,
        BLOCK_DIMS=block_dims,
        num_warps=max(4, block_heads * block_dims // _VALUES_PER_WARP),
    )
    return q


@triton.jit
def _load_qk_weights(
    q_pointers: tl.tensor,  # [1, dim], as `k_pointers` and `mask` are
    k_pointers: tl.tensor,
    mask: tl.tensor,
    q_is_centred: tl.tensor,
    k_is_centred: tl.tensor,
    is_q: tl.tensor,  # [head, 1]
) -> tl.tensor:
    """Return `[head, dim]`: the weights of Q's norm for its heads, and of K's for the others."""
    q_weights = load_norm_weights(q_pointers, mask, q_is_centred)
    k_weights = load_norm_weights(k_pointers, mask, k_is_centred)
    return tl.where(is_q, q_weights, k_weights)


@kernel(aligned="qkv q cache token_stride page_stride head_stride")
def norm_rope_store(
    qkv: tl.tensor,  # [token, layer, head, dim]: the heads of Q, then those of K, then those of V
    q: tl.tensor,  # [token, head, dim]
    cache: tl.tensor,  # [page, kv_head, layer, k/v, token, dim]
    cos_sin: tl.tensor,  # [position, 2 * NUM_PAIRS]
    q_norm_weight: tl.tensor,  # [dim]
    q_eps: float,
    q_is_centred: int,
    q_scales_input: int,
    k_norm_weight: tl.tensor,  # [layer, dim]
    k_eps: float,
    k_is_centred: int,
    k_scales_input: int,
    v_norm_weight: tl.tensor,  # [dim]
    v_eps: float,
    v_is_centred: int,
    v_scales_input: int,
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
    HAS_QK_NORM: tl.constexpr,
    HAS_V_NORM: tl.constexpr,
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
    # All heads are treated both as V and as Q or K. The stores pick the result that applies.
    v = projected
    if HAS_V_NORM:
        v_weights = load_norm_weights(v_norm_weight + dims, dim_mask, v_is_centred)
        v = rms_norm(values, v_weights, v_eps, v_scales_input, HEAD_DIM).to(projected.dtype)
    if HAS_QK_NORM:
        k_weight = k_norm_weight + layer * HEAD_DIM
        weights = _load_qk_weights(
            q_norm_weight + dims, k_weight + dims, dim_mask, q_is_centred, k_is_centred, is_q
        )
        paired_weights = _load_qk_weights(
            q_norm_weight + paired_dims,
            k_weight + paired_dims,
            dim_mask,
            q_is_centred,
            k_is_centred,
            is_q,
        )
        eps = tl.where(is_q, q_eps, k_eps)
        scales_input = tl.where(is_q, q_scales_input, k_scales_input)
        scale = inverse_rms(values, weights, eps, scales_input, HEAD_DIM)
        values = values * scale * weights
        paired = paired * scale * paired_weights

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
    tl.store(cache_pointers + dims, tl.where(is_v, v, rotated), mask & ~is_q)
