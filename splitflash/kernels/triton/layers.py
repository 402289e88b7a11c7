"""What a layer does between its products: norms, the gate, and the rotation and store of KV."""

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.base import AttentionMetadata, Norm, Rotary
from splitflash.kernels.triton.launching import blocks, kernel, launch, power_of_two

_GATE_BLOCK = 1024
_HEADS_AT_A_TIME = 8


def normalize(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    (rows, width), out = x.shape, torch.empty_like(x)
    total, block = x if residual is None else torch.empty_like(x), power_of_two(width)
    launch(
        add_rms_norm,
        (rows,),
        *(x, x if residual is None else residual, norm.weight, total, out, norm.eps),
        WIDTH=width,
        BLOCK=block,
        ADDS=residual is not None,
        num_warps=max(1, min(16, block // 512)),
    )
    return total, out


def gate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty(rows, width), (blocks(rows * width, _GATE_BLOCK),)
    launch(silu_gate, grid, gate_up, out, rows, WIDTH=width, BLOCK=_GATE_BLOCK)
    return out


def rotate_and_store(
    qkv: Tensor, rotary: Rotary, cache: Tensor, batch: AttentionMetadata
) -> Tensor:
    """`qkv` has the heads of each of the cache's layers in turn. Several layers have no Q."""
    tokens, (_, num_kv_heads, layers, _, page_size, head_dim) = len(qkv), cache.shape
    heads = qkv.shape[1] // (layers * head_dim) - 2 * num_kv_heads
    q, norm = qkv.new_empty(tokens, heads, head_dim), rotary.k_norm
    k_weight = norm.weight if norm else qkv
    launch(
        norm_rope_store,
        (tokens, blocks(heads + 2 * num_kv_heads, _HEADS_AT_A_TIME), layers),
        *(qkv, q if heads else qkv, cache, rotary.table),
        *(rotary.q_norm.weight if rotary.q_norm else k_weight, k_weight, norm.eps if norm else 0.0),
        *(batch.positions, batch.slot_mapping, qkv.stride(0), cache.stride(0), cache.stride(1)),
        HEADS=heads,
        KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        PAIRS=rotary.table.shape[1] // 2,
        PAGE_SIZE=page_size,
        NORMED=norm is not None,
        BLOCK=_HEADS_AT_A_TIME,
        DIMS=power_of_two(head_dim),
    )
    return q


@kernel(aligned="x residual weight total out")
def add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    if ADDS:
        values += tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, inside)
        values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)


@kernel(aligned="gate_up out")
def silu_gate(
    gate_up: tl.tensor, out: tl.tensor, rows: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = places // WIDTH
    source, inside = gate_up + places + row * WIDTH, row < rows
    gates = tl.load(source, inside, other=0.0).to(tl.float32)
    ups = tl.load(source + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + places, (gates * tl.sigmoid(gates) * ups).to(out.dtype.element_ty), inside)


@kernel(aligned="qkv q cache token_stride page_stride head_stride")
def norm_rope_store(
    qkv: tl.tensor,  # [token, layer, head, dim]: the heads of Q, then those of K, then those of V
    q: tl.tensor,
    cache: tl.tensor,  # [page, kv_head, layer, k/v, token, dim]
    table: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,  # [layer, dim]
    eps: float,
    positions: tl.tensor,
    rows: tl.tensor,
    token_stride: int,
    page_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NORMED: tl.constexpr,
    BLOCK: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    token, layer = tl.program_id(0).to(tl.int64), tl.program_id(2)
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    partners, real = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS), dims < HEAD_DIM
    is_q, is_v = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + 2 * KV_HEADS) & real

    source = qkv + token * token_stride + (layer * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM
    given = tl.load(source + dims, inside, other=0.0)
    own, partner = given.to(tl.float32), tl.load(source + partners, inside, 0.0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(own * own, axis=1) / HEAD_DIM + eps)[:, None]
        of_k = k_weight + layer * HEAD_DIM
        weights = tl.where(is_q, tl.load(q_weight + dims, real), tl.load(of_k + dims, real))
        own = own * scale * weights.to(tl.float32)
        weights = tl.where(is_q, tl.load(q_weight + partners, real), tl.load(of_k + partners, real))
        partner = partner * scale * weights.to(tl.float32)

    angles = table + tl.load(positions + token) * (2 * PAIRS) + dims % PAIRS
    cos = tl.load(angles, dims < 2 * PAIRS, other=1.0)
    sin = tl.load(angles + PAIRS, dims < 2 * PAIRS, other=0.0)
    rotated = (own * cos + tl.where(dims < PAIRS, -partner, partner) * sin).to(given.dtype)
    if HEADS > 0:
        tl.store(q + (token * HEADS + heads) * HEAD_DIM + dims, rotated, inside & is_q)

    row, kv_head = tl.load(rows + token), (heads - HEADS) % KV_HEADS
    within = ((layer * 2 + is_v.to(tl.int32)) * PAGE_SIZE + row % PAGE_SIZE) * HEAD_DIM
    stored = cache + row // PAGE_SIZE * page_stride + kv_head.to(tl.int64) * head_stride + within
    tl.store(stored + dims, tl.where(is_v, given, rotated), inside & ~is_q)
