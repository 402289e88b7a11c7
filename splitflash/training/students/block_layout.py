"""This module says where in a hidden state a block student's circuits keep each thing.

Each thing gets directions that are orthogonal to the others', so that one head can write it and a
later one read it back. The context's fused states have one layout, and a draft block's residual
stream has another. `block_codes.py` says what a code is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.training.students.layers import DecoderConfig


class Layout(NamedTuple):
    """Each field has one direction a row. `x @ field.T` reads it, and `value @ field` writes it.

    All come from one orthonormal basis. `fetched` may take in `second_code`, if room is short.
    """

    # A fused state is positive along this direction, and an embedding is negative.
    constant: Tensor  # [hidden_size]
    # The mask's embedding lies in the span of this and `constant`, and so disturbs nothing else.
    mask: Tensor  # [hidden_size]
    # A fused state has `Codes.one_back` here. A draft block has the code of the token that the
    # first layer has copied.
    first_code: Tensor  # [code_size, hidden_size]
    # A fused state has `Codes.two_back` here. A draft block does not use it.
    second_code: Tensor  # [code_size, hidden_size]
    # This is a token's vector: its code, then a random projection of its embedding. A fused state
    # has its own token's, and a draft block has the anchor's.
    token: Tensor  # [2 * code_size, hidden_size]
    # The state heads carry this part of the latest fused state into the draft block.
    fetched: Tensor  # [fetched_size, hidden_size]
    # These are the last rows of `fetched`, and hold `Codes.state`.
    state_code: Tensor  # [code_size, hidden_size]


def choose_code_size(config: DecoderConfig) -> int:
    """Return a size at which two codes fit in a head, and four in half of a hidden state."""
    return min(config.head_dim // 2, config.hidden_size // 8)


def choose_layout(
    config: DecoderConfig, constant: Tensor, mask_embedding: Tensor, state_code_span: Tensor
) -> Layout:
    """Return a layout whose other directions are random.

    `state_code_span` is `[code_size, hidden_size]`. `state_code` gets the span of its rows, less
    what they have along `constant` and `mask_embedding`.
    """
    hidden_size = config.hidden_size
    code_size = choose_code_size(config)
    directions = torch.randn(hidden_size, hidden_size)
    directions[0] = constant
    directions[1] = mask_embedding
    directions[2 : 2 + code_size] = state_code_span
    # This is Gram-Schmidt, which makes each row orthogonal to those before it.
    q, r = torch.linalg.qr(directions.T)
    basis = (q * r.diagonal().sign()).T
    basis[2:] = basis[2:].roll(-code_size, dims=0)  # this moves `state_code_span` to the end

    # All KV heads of the first layer but the last are state heads.
    total_value_size = (config.num_kv_heads - 1) * config.head_dim
    fetched_size = min(total_value_size, hidden_size - 2 - 3 * code_size)
    return Layout(
        constant=basis[0],
        mask=basis[1],
        first_code=basis[2 : 2 + code_size],
        second_code=basis[2 + 3 * code_size : 2 + 4 * code_size],
        token=basis[2 + code_size : 2 + 3 * code_size],
        fetched=basis[-fetched_size:],
        state_code=basis[-code_size:],
    )
