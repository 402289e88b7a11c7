"""The RMSNorm of Q and K across heads. It has two halves, so that ranks can reduce between them."""

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import Norm
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.norms import num_warps_for

_BLOCK = 1024


def measure_qk(qkv: Tensor, q_width: int, k_width: int) -> Tensor:
    num_tokens = len(qkv)
    mean_squares = qkv.new_empty((num_tokens, 2), dtype=torch.float32)
    block_q = next_power_of_two(q_width)
    launch(
        mean_squares_of_qk,
        (num_tokens,),
        qkv,
        mean_squares,
        qkv.stride(0),
        Q_WIDTH=q_width,
        K_WIDTH=k_width,
        BLOCK_Q=block_q,
        BLOCK_K=next_power_of_two(k_width),
        num_warps=num_warps_for(block_q),
    )
    return mean_squares


def normalize_qk(qkv: Tensor, mean_squares: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
    num_tokens, width = qkv.shape
    out = qkv.new_empty(num_tokens, width)
    launch(
        norm_across_heads,
        (num_tokens, ceil_div(width, _BLOCK)),
        qkv,
        mean_squares,
        q_norm.weight,
        k_norm.weight,
        out,
        q_norm.eps,
        k_norm.eps,
        qkv.stride(0),
        Q_WIDTH=len(q_norm.weight),
        K_WIDTH=len(k_norm.weight),
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out


@kernel(aligned="qkv token_stride")
def mean_squares_of_qk(
    qkv: tl.tensor,  # [token, column]: Q, then K, then V
    mean_squares: tl.tensor,  # [token, q/k]
    token_stride: int,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program measures one token."""
    token = tl.program_id(0).to(tl.int64)
    token_pointer = qkv + token * token_stride
    q_columns = tl.arange(0, BLOCK_Q)
    k_columns = tl.arange(0, BLOCK_K)
    q = tl.load(token_pointer + q_columns, q_columns < Q_WIDTH, other=0.0).to(tl.float32)
    k = tl.load(token_pointer + Q_WIDTH + k_columns, k_columns < K_WIDTH, other=0.0).to(tl.float32)
    tl.store(mean_squares + 2 * token, tl.sum(q * q) / Q_WIDTH)
    tl.store(mean_squares + 2 * token + 1, tl.sum(k * k) / K_WIDTH)


@kernel(aligned="qkv q_norm_weight k_norm_weight out token_stride")
def norm_across_heads(
    qkv: tl.tensor,  # [token, WIDTH], as `out` is
    mean_squares: tl.tensor,  # [token, q/k]
    q_norm_weight: tl.tensor,  # [Q_WIDTH]
    k_norm_weight: tl.tensor,  # [K_WIDTH]
    out: tl.tensor,
    q_eps: float,
    k_eps: float,
    token_stride: int,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program writes BLOCK columns of one token. Those of V are only copied."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_q = columns < Q_WIDTH
    is_k = (columns >= Q_WIDTH) & (columns < Q_WIDTH + K_WIDTH)
    q_weights = tl.load(q_norm_weight + columns, is_q, other=0.0).to(tl.float32)
    k_weights = tl.load(k_norm_weight + (columns - Q_WIDTH), is_k, other=0.0).to(tl.float32)
    q_factors = q_weights * tl.rsqrt(tl.load(mean_squares + 2 * token) + q_eps)
    k_factors = k_weights * tl.rsqrt(tl.load(mean_squares + 2 * token + 1) + k_eps)
    factors = tl.where(is_q, q_factors, tl.where(is_k, k_factors, 1.0))

    mask = columns < WIDTH
    values = tl.load(qkv + token * token_stride + columns, mask, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, (values * factors).to(out.dtype.element_ty), mask)
