"""This module initializes an EAGLE-3 layer with a copying circuit, known as an induction head.

Much of what a drafter gets right is repeated text: after "A B ... A" comes "B". Gradient descent
would spend most of a short run on discovering that, so the circuit is written into the initial
weights. They are only a start, and are trained like all others.

The attention's input at row t is the whitened embedding of token t, joined with the fused state of
row t - 1. `fc` is set up so that this state carries three things, each in a subspace of its own:

- a signature of token t - 1, which is a random projection of its embedding;
- a code for the context that ends at t - 1;
- a code for the context that ends one token earlier, at t - 2.

A row's value is a slice of its token's embedding. Each KV head has two query heads:

- The self head attends to its own row. The layer's residual stream starts from the state alone, so
  this is the only way for the row's token to enter it.
- The copy head at row t attends to a row s if token s - 1 is token t, and if the contexts before
  those two tokens are similar. It writes token s in the direction that raises its logit. Where no
  row matches, it attends to its own row. The self head subtracts what it would write then, so the
  two cancel.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.training.minibatch import Minibatch
from splitflash.training.students.attention import Attention
from splitflash.training.students.fitting import fit_logit_directions, subtract_sample_means
from splitflash.training.students.layers import rms_normalize
from splitflash.training.students.whitening import AuxProjection, whitening_matrix
from splitflash.training.teacher import Teacher

# These index the two query heads of a KV head, the two halves of the attention's input, and the
# first two inputs of `fc`.
_SELF_HEAD = 0
_COPY_HEAD = 1
_EMBEDDING_HALF = 0
_STATE_HALF = 1
_EMBEDDING_INPUT = 0
_MIDDLE_LAYER_INPUT = 1

# The random initial weights are scaled down, so that they do not drown the circuit.
_RANDOM_ATTENTION_SCALE = 0.1
_RANDOM_FC_SCALE = 0.5
_SUBSPACE_CLEARING = 0.9  # the part of `fc`'s random output that is removed from the subspaces

_QUERY_NORM_WEIGHT = 2.0  # sets how sharp the attention is, at a head size of 128
# This weighs the copy head's match with its own row. At this value its own row beats one that
# matches the token but not the context.
_OWN_ROW_PREFERENCE = 2.3
_COPIED_TOKEN_GAIN = 0.7
_OWN_TOKEN_GAIN = 0.5


class _Subspaces(NamedTuple):
    """These are orthonormal directions in the fused state of a row, one direction a matrix row."""

    token: Tensor  # [2 * code_size, hidden_size], for the signature of the row's token
    context: Tensor  # [code_size, hidden_size], for the context that ends at the row
    earlier_context: Tensor  # [code_size, hidden_size], for the context that ends one row earlier


@torch.no_grad()
def init_copying_circuit(
    fc: AuxProjection, attention: Attention, teacher: Teacher, batch: Minibatch, fc_inputs: Tensor
) -> None:
    """Write the circuit into the weights of a new `fc` and a new attention, in place.

    `fc_inputs` has what `fc` reads for each row of `batch`, as `[num_rows, num_inputs,
    hidden_size]`. The first input must be the token's embedding, and the second a middle layer's
    state.
    """
    hidden_size = attention.config.hidden_size
    code_size = min(attention.config.head_dim // 4, hidden_size // 16)

    is_seen = teacher.token_counts > 0
    embedding_whitening = fc.whitenings[_EMBEDDING_INPUT]
    embeddings = F.linear(rms_normalize(teacher.embedding[is_seen]), embedding_whitening)
    # The softmax ignores what all logits have in common, so the LM head's mean row is removed.
    lm_head = teacher.lm_head[is_seen] - teacher.lm_head[is_seen].mean(dim=0)

    # The subspaces take the directions to which the LM head is least sensitive, so that what they
    # carry disturbs the logits little. `eigh` returns the smallest eigenvalues first.
    directions = torch.linalg.eigh(lm_head.T @ lm_head).eigenvectors.T[: 4 * code_size]
    subspaces = _Subspaces(*directions.split([2 * code_size, code_size, code_size]))
    signature_map = _random_rotation(hidden_size)[: 2 * code_size]
    whitened_inputs = torch.einsum("rtc,tdc->rtd", fc_inputs[:, :2], fc.whitenings[:2])
    context_map, earlier_context_map = _fit_context_codes(whitened_inputs, batch, code_size)

    # `fc` writes the signature and the two codes into their subspaces.
    fc.weight -= directions.T @ directions @ fc.weight * _SUBSPACE_CLEARING
    fc.weight *= _RANDOM_FC_SCALE
    fc_weight = fc.weight.view(hidden_size, -1, hidden_size)  # [output, input, channel]
    fc_weight[:, _EMBEDDING_INPUT] += subspaces.token.T @ signature_map
    fc_weight[:, :2] += (subspaces.context.T @ context_map).view(hidden_size, 2, hidden_size)
    fc_weight[:, _MIDDLE_LAYER_INPUT] += subspaces.earlier_context.T @ earlier_context_map

    _init_queries_and_keys(attention, subspaces, signature_map)
    _init_values_and_output(
        attention,
        token_to_context_code=subspaces.context.T @ context_map[:, :hidden_size],
        token_to_logit_direction=fit_logit_directions(embeddings, lm_head),
    )


def _init_queries_and_keys(
    attention: Attention, subspaces: _Subspaces, signature_map: Tensor
) -> None:
    """Make the self head find its own row, and the copy head the rows that it should copy."""
    hidden_size = attention.config.hidden_size
    num_kv_heads = attention.config.num_kv_heads
    head_dim = attention.config.head_dim
    code_size = len(subspaces.context)

    # RoPE pairs dimension i with i + head_dim / 2, and rotates the first pairs fastest. A match in
    # the fast dimensions holds only at distance 0. One in the slow ones holds at any distance.
    fastest_first = (torch.arange(head_dim) % (head_dim // 2)).argsort(stable=True)
    own_row_dims = fastest_first[: head_dim // 4]
    token_dims = fastest_first[-3 * code_size : -code_size]
    context_dims = fastest_first[-code_size:]

    attention.q_proj.weight *= _RANDOM_ATTENTION_SCALE
    attention.k_proj.weight *= _RANDOM_ATTENTION_SCALE
    # The last two axes of both views are the half of the input, and the channel in that half.
    q_weight = attention.q_proj.weight.view(num_kv_heads, 2, head_dim, 2, hidden_size)
    k_weight = attention.k_proj.weight.view(num_kv_heads, head_dim, 2, hidden_size)

    # Both heads match their own row, by the same projection of its token as the key has.
    own_row_map = _random_rotation(hidden_size)[: num_kv_heads * len(own_row_dims)]
    own_row_map = own_row_map.view(num_kv_heads, len(own_row_dims), hidden_size)
    q_weight[:, _SELF_HEAD, own_row_dims, _EMBEDDING_HALF] += own_row_map
    q_weight[:, _COPY_HEAD, own_row_dims, _EMBEDDING_HALF] += _OWN_ROW_PREFERENCE * own_row_map
    k_weight[:, own_row_dims, _EMBEDDING_HALF] += own_row_map

    # The copy head at row t matches token t with token s - 1 of the key at row s.
    q_weight[:, _COPY_HEAD, token_dims, _EMBEDDING_HALF] += signature_map
    k_weight[:, token_dims, _STATE_HALF] += subspaces.token

    # It also matches the context that ends at t - 1 with the one that ends at s - 2.
    q_weight[:, _COPY_HEAD, context_dims, _STATE_HALF] += subspaces.context
    k_weight[:, context_dims, _STATE_HALF] += subspaces.earlier_context

    # Queries and keys are normalized, so the size of these weights changes no result. But the
    # optimizer's steps disturb larger weights less.
    q_weight *= 2
    k_weight *= 2
    attention.q_norm.weight.fill_(_QUERY_NORM_WEIGHT * (128 / head_dim) ** 0.5)


def _init_values_and_output(
    attention: Attention, token_to_context_code: Tensor, token_to_logit_direction: Tensor
) -> None:
    """Make the values carry each row's token, and each head write the token that it has read.

    Both maps are `[hidden_size, hidden_size]`, and take a whitened embedding to a state. The first
    is applied as `map @ embedding`, and the second as `embedding @ map`.
    """
    hidden_size = attention.config.hidden_size
    num_kv_heads = attention.config.num_kv_heads
    head_dim = attention.config.head_dim
    per_head_shape = (hidden_size, num_kv_heads, head_dim)

    # The rows of `value_map` are orthonormal, so its transpose takes values back to an embedding.
    value_map = _random_rotation(hidden_size)[: num_kv_heads * head_dim]
    attention.v_proj.weight *= _RANDOM_ATTENTION_SCALE
    v_weight = attention.v_proj.weight.view(-1, 2, hidden_size)
    v_weight[:, _EMBEDDING_HALF] += value_map

    # The next draft reads this layer's output in place of a fused state. So the self head adds its
    # token to the context code, as `fc` does. It also writes a random rotation of the whole token.
    o_weight = attention.o_proj.weight.view(hidden_size, num_kv_heads, 2, head_dim)
    own_token_map = token_to_context_code + _OWN_TOKEN_GAIN * _random_rotation(hidden_size)
    o_weight[:, :, _SELF_HEAD] += (own_token_map @ value_map.T).view(per_head_shape)

    value_to_logit_direction = (value_map @ token_to_logit_direction).T.reshape(per_head_shape)
    copy_weight = _COPIED_TOKEN_GAIN * value_to_logit_direction
    o_weight[:, :, _COPY_HEAD] += copy_weight
    o_weight[:, :, _SELF_HEAD] -= copy_weight


def _fit_context_codes(inputs: Tensor, batch: Minibatch, code_size: int) -> tuple[Tensor, Tensor]:
    """Return two linear maps that give nearly the same code for the context that ends at a row.

    `inputs` has each row's whitened embedding and middle-layer state: `[num_rows, 2, hidden_size]`.
    The first map, `[code_size, 2 * hidden_size]`, reads both inputs of the row itself. The second,
    `[code_size, hidden_size]`, reads the middle-layer state of the row after it.

    This is canonical correlation analysis: once both sides are whitened, the leading singular
    vectors of their cross-covariance are the directions in which they agree most.
    """
    # A sample's first row is in no pair, because a first token's state is unlike any other.
    next_rows = (batch.offsets > 1).nonzero()[:, 0]
    sample_indices = batch.sample_indices[next_rows]
    own_inputs = inputs[next_rows - 1].flatten(1)
    next_inputs = inputs[next_rows, _MIDDLE_LAYER_INPUT]

    own_whitening = whitening_matrix(own_inputs)
    next_whitening = whitening_matrix(next_inputs)
    # What all rows of a sample have in common cannot tell them apart, so it is removed.
    own_centered = subtract_sample_means(own_inputs, sample_indices)
    next_centered = subtract_sample_means(next_inputs, sample_indices)
    own_side = F.linear(own_centered, own_whitening)
    next_side = F.linear(next_centered, next_whitening)

    left, _, right = torch.linalg.svd(own_side.T @ next_side, full_matrices=False)
    return left.T[:code_size] @ own_whitening, right[:code_size] @ next_whitening


def _random_rotation(size: int) -> Tensor:
    """Return a random orthogonal matrix."""
    return torch.linalg.qr(torch.randn(size, size)).Q
