"""This module writes circuits into the first two layers of a new block student.

A draft block starts with almost nothing: the anchor's embedding in its first row, and masks. All
else has to come through attention, and gradient descent would spend most of a short run on finding
out how. So some heads get weights that already do a job. They are only a start, and are trained
like all other weights. `eagle3_circuit.py` does the same for EAGLE-3, and is the simpler case.

The anchor is token t. The context has a fused state, the output of `fc`, for each token before it.
Each KV head has two query heads:

    Layer  KV head           Query head 0                         Query head 1
    0      all but the last  State head: the state of t - 1       Anchor head: token t
    0      the last          Copy head: token t + 1, by token t   Distance head: the row's offset
    1      0                 Copy head: token t + 1               Copy head: token t + 2, by t + 1
    1      1                 Copy head: token t + 2               The same rows as query head 0
    1      2, if it exists   Copy head: the state of t + 1        Copy head: the state of t + 2

- A state head goes by position, and finds the nearest row of the context. With the anchor heads,
  this gives every row of the block what EAGLE-3 gets as its input.
- An anchor head finds the block's row that is no mask.
- A copy head, or induction head, looks for an earlier place where the text ended as it does now,
  and brings what came next there. Where nothing matches, it attends to the block instead. Layer 0
  can match only token t. Layer 1 also knows the state, and the token that layer 0 has copied.

The context's and the block's keys come from the same weights. Heads tell them apart by the constant
direction, along which a fused state is positive and an embedding is negative. Below, `fused` is the
layout of a fused state, and `block` that of the draft block's residual stream.

A head's query and key are normalized, so the plain factors below matter mostly as ratios: they say
how much each of the things that a head looks for counts in its score.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.training.minibatch import Minibatch
from splitflash.training.students.attention import Attention
from splitflash.training.students.block_codes import (
    BlockReaders,
    Codes,
    fit_block_readers,
    fit_codes,
)
from splitflash.training.students.block_layout import Layout, choose_code_size, choose_layout
from splitflash.training.students.fitting import fit_linear_map, fit_logit_directions
from splitflash.training.students.layers import DecoderConfig, rms_normalize
from splitflash.training.students.whitening import AuxProjection, whitening_matrix
from splitflash.training.teacher import Teacher

# These index the two query heads of the first layer's KV heads.
_STATE_HEAD = 0
_ANCHOR_HEAD = 1
_COPY_HEAD = 0
_DISTANCE_HEAD = 1

# The random initial weights are scaled down, so that they do not drown the circuits.
_RANDOM_ATTENTION_SCALE = 0.1
_CONSTANT_SIZE = 4.0  # of a fused state along the constant direction. Its other channels have 1.
_CIRCUIT_SIZE = 20.0  # of a query or key before its norm. Steps disturb a large one less.
_FETCH_GAIN = 0.7  # the size at which the first layer writes to the residual stream
_SHARED_ANCHOR_GAIN = 0.6  # of the anchor against the state, in the directions that they share
_COPIED_TOKEN_GAIN = 1.5  # the size at which the second layer raises a copied token's logit

# These set how sharp attention is, by position and by content, at a head size of 128.
_POSITION_NORM_WEIGHT = 6.0
_CONTENT_NORM_WEIGHT = 2.6
# A state head's score falls in a straight line with the distance, over this many positions.
_RECENCY_SPAN = 13
_MAX_FITTED_DISTANCE = 2048
# This sets how good a match must be for a copy head to prefer it to the block.
_BLOCK_PREFERENCE = 0.4


class _Heads:
    """This gives views of an attention's weights by KV head, each of which has two query heads.

    It also gives each dimension of a head its role, and sets the query norm's weights to match.

    Attributes:
        q: `[num_kv_heads, 2, head_dim, hidden_size]`.
        k, v: `[num_kv_heads, head_dim, hidden_size]`.
        o: `[hidden_size, num_kv_heads, 2, head_dim]`.
    """

    def __init__(self, attention: Attention) -> None:
        config = attention.config
        hidden_size = config.hidden_size
        self.q = attention.q_proj.weight.view(-1, 2, config.head_dim, hidden_size)
        self.k = attention.k_proj.weight.view(-1, config.head_dim, hidden_size)
        self.v = attention.v_proj.weight.view(-1, config.head_dim, hidden_size)
        self.o = attention.o_proj.weight.view(hidden_size, -1, 2, config.head_dim)

        # RoPE pairs dimension i with i + head_dim / 2, and rotates the first pairs fastest. The
        # fast dimensions tell distances apart. A match in the slow ones holds at any distance.
        pair_of_dim = torch.arange(config.head_dim) % (config.head_dim // 2)
        fastest_first = pair_of_dim.argsort(stable=True)
        self.position_dims = fastest_first[: config.head_dim // 8 * 2]
        code_size = choose_code_size(config)
        self.code_dims = fastest_first[-code_size:]
        self.constant_dim = fastest_first[-code_size - 1]
        self.mask_dim = fastest_first[-code_size - 2]

        sharpness = (128 / config.head_dim) ** 0.5
        attention.q_norm.weight.fill_(_CONTENT_NORM_WEIGHT * sharpness)
        attention.q_norm.weight[self.position_dims] = _POSITION_NORM_WEIGHT * sharpness

    def clear(self, kv_head: int) -> None:
        """Make room for a circuit in a KV head and its two query heads."""
        for weight in (self.q, self.k, self.v, self.o.transpose(0, 1)):
            weight[kv_head] *= _RANDOM_ATTENTION_SCALE

    def set_copy_key(self, kv_head: int, code_map: Tensor, layout: Layout) -> None:
        """Key each row by the code that `code_map` reads, and by whether it is the context's."""
        self.k[kv_head, self.code_dims] += 2 * code_map
        self.k[kv_head, self.constant_dim] += 2 * _BLOCK_PREFERENCE * layout.constant

    def set_copy_query(self, kv_head: int, q_head: int, code_map: Tensor, layout: Layout) -> None:
        """Make a query head look for the code that `code_map` reads, or else for the block."""
        self.q[kv_head, q_head, self.code_dims] += 2 * code_map
        self.q[kv_head, q_head, self.constant_dim] += 2 * _BLOCK_PREFERENCE * layout.constant


@torch.no_grad()
def init_block_circuits(
    fc: AuxProjection,
    attentions: Sequence[Attention],
    teacher: Teacher,
    mask_token: Tensor,
    batch: Minibatch,
    fc_inputs: Tensor,
) -> None:
    """Write the circuits into the weights of a new `fc` and of two new attentions, in place.

    `fc_inputs` has what `fc` reads for each row of `batch`, as `[num_rows, num_inputs,
    hidden_size]`. The first input must be the token's embedding, and the second a middle layer's
    state.
    """
    config = attentions[0].config
    hidden_size = config.hidden_size
    code_size = choose_code_size(config)
    is_seen = teacher.token_counts > 0
    embeddings = teacher.embed_seen_tokens()

    whitened_inputs = torch.einsum("rtc,tdc->rtd", fc_inputs[:, :2], fc.whitenings[:2]).flatten(1)
    codes = fit_codes(whitened_inputs, batch, code_size)
    # A token's vector is its code and as many random channels, which help to tell tokens apart.
    token_map = torch.cat([codes.token, torch.randn(code_size, hidden_size) * hidden_size**-0.5])
    token_vectors = embeddings @ (token_map @ fc.whitenings[0]).T  # [num_tokens, 2 * code_size]

    readers = fit_block_readers(teacher, mask_token, token_vectors)
    mask_embedding = teacher.embedding[mask_token]
    # Anchor heads share the state heads' values, so what those carry must hold a token's code.
    fused = choose_layout(config, readers.constant, mask_embedding, readers.token_code)
    block = choose_layout(config, readers.constant, mask_embedding, torch.randn_like(codes.token))
    _init_fc(fc, fused, codes, token_map, whitened_inputs)

    first_layer = _Heads(attentions[0])
    _init_state_heads(first_layer, config, fused, block, readers)
    _init_anchor_heads(first_layer, fused, block, readers, rms_normalize(embeddings), token_vectors)
    _init_token_copy_head(first_layer, fused, block, readers)
    _init_distance_head(first_layer, block, readers)

    # The softmax ignores what all logits have in common, so the LM head's mean row is removed.
    lm_head = teacher.lm_head[is_seen] - teacher.lm_head[is_seen].mean(dim=0)
    token_to_logits = rms_normalize(fit_logit_directions(token_vectors, lm_head).flatten())
    token_to_logits = token_to_logits.view(2 * code_size, hidden_size) * (2 * code_size) ** -0.5
    _init_context_copy_heads(_Heads(attentions[1]), fused, block, token_to_logits)


def _init_fc(
    fc: AuxProjection, fused: Layout, codes: Codes, token_map: Tensor, whitened_inputs: Tensor
) -> None:
    """Make `fc` write the constant, the token and the codes. Its other outputs stay random."""
    # `fc` has no bias, so the constant is a linear map that is about the same for every row.
    ones = torch.ones(len(whitened_inputs), 1)
    constant_map = _CONSTANT_SIZE * fit_linear_map(whitened_inputs, ones)
    for directions, input_map in (
        (fused.constant[None], constant_map),
        (fused.mask[None], torch.zeros_like(constant_map)),
        (fused.token, token_map),
        (fused.first_code, codes.one_back),
        (fused.second_code, codes.two_back),
        (fused.state_code, codes.state),
    ):
        fc.weight -= directions.T @ directions @ fc.weight  # removes the random weights there
        fc.weight[:, : input_map.shape[1]] += directions.T @ input_map


def _init_state_heads(
    heads: _Heads, config: DecoderConfig, fused: Layout, block: Layout, readers: BlockReaders
) -> None:
    """Make the first query head of all but the last KV head carry a part of the latest state."""
    num_pairs = len(heads.position_dims) // 2
    query = _fit_recency_query(config, num_pairs)
    for kv_head in range(config.num_kv_heads - 1):
        heads.clear(kv_head)
        # A key of the context is (1, 0) in each RoPE pair. One of the block has the other sign.
        heads.k[kv_head, heads.position_dims[::2]] += 5 * num_pairs**-0.5 * fused.constant
        # The reader gives -1 for every token, so each row of the block gets the same query.
        heads.q[kv_head, _STATE_HEAD, heads.position_dims] -= query[:, None] * readers.constant
    heads.v[:-1].flatten(0, 1)[: len(fused.fetched)] += fused.fetched
    _add_outputs(heads.o[:, :-1, _STATE_HEAD], _FETCH_GAIN * block.fetched.T)


def _fit_recency_query(config: DecoderConfig, num_pairs: int) -> Tensor:
    """Return a query, `[2 * num_pairs]`, for which RoPE alone scores the nearest key highest."""
    frequencies = config.rope_theta ** -(torch.arange(num_pairs) * 2 / config.head_dim)
    distances = torch.arange(1, _MAX_FITTED_DISTANCE)
    angles = distances[:, None] * frequencies
    # Against a key of (1, 0), a query of (a, b) scores a * cos - b * sin of the pair's angle.
    waves = torch.stack([angles.cos(), -angles.sin()], dim=2).flatten(1)
    scores = (_RECENCY_SPAN - distances[:, None]).clamp(min=0).float()
    importance = distances[:, None] ** -0.5
    query = fit_linear_map(waves * importance, scores * importance, damping=0.05)[0]
    query *= _CIRCUIT_SIZE / query.norm()
    return query


def _init_anchor_heads(
    heads: _Heads,
    fused: Layout,
    block: Layout,
    readers: BlockReaders,
    block_inputs: Tensor,
    token_vectors: Tensor,
) -> None:
    """Make the second query head beside each state head bring the anchor's token vector.

    `block_inputs` and `token_vectors` have each token's normalized embedding, and its vector.
    """
    heads.k[:-1, heads.constant_dim] += 2.5 * fused.constant
    heads.k[:-1, heads.mask_dim] += 2 * _CIRCUIT_SIZE * readers.is_mask
    # The query is negative in both dimensions. So it prefers the block's keys, which are negative
    # in the first, and avoids masks, which are positive in the second.
    heads.q[:-1, _ANCHOR_HEAD, heads.constant_dim] += 0.8 * _CIRCUIT_SIZE * readers.constant
    heads.q[:-1, _ANCHOR_HEAD, heads.mask_dim] += 0.6 * _CIRCUIT_SIZE * readers.constant
    # The values are the state heads' too, so the token's vector has to be recovered from them.
    value_to_token = fit_linear_map(block_inputs @ fused.fetched.T, token_vectors)
    _add_outputs(heads.o[:, :-1, _ANCHOR_HEAD], _FETCH_GAIN * block.token.T @ value_to_token)

    # The MLPs need more of the anchor than its vector, and no directions are left. So the values
    # are added to the fetched state, except where that has its code.
    num_shared = len(block.fetched) - len(block.state_code)
    value_whitening = whitening_matrix(block_inputs @ fused.fetched.T)[:num_shared]
    shared_outputs = block.fetched[:num_shared].T @ value_whitening
    _add_outputs(heads.o[:, :-1, _ANCHOR_HEAD], _SHARED_ANCHOR_GAIN * _FETCH_GAIN * shared_outputs)


def _init_token_copy_head(
    heads: _Heads, fused: Layout, block: Layout, readers: BlockReaders
) -> None:
    """Make the last KV head copy the code of the token that followed the anchor before."""
    code_size = len(fused.first_code)
    heads.clear(-1)
    heads.set_copy_key(-1, fused.first_code, fused)
    heads.set_copy_query(-1, _COPY_HEAD, 2 * readers.token_code, block)
    heads.v[-1, : 2 * code_size] += fused.token
    heads.o[:, -1, _COPY_HEAD, :code_size] += 2 * _FETCH_GAIN * block.first_code.T


def _init_distance_head(heads: _Heads, block: Layout, readers: BlockReaders) -> None:
    """Tell each row of the block how far it is from the anchor, since all masks look the same.

    With no code to look for, the head averages the block's rows so far. The later the row, the
    more of those are masks.
    """
    heads.set_copy_query(-1, _DISTANCE_HEAD, torch.zeros_like(readers.token_code), block)
    heads.v[-1, -2:] = torch.stack([readers.constant, readers.is_mask]) * _CONSTANT_SIZE
    heads.o[:, -1, _DISTANCE_HEAD, -2:] += _FETCH_GAIN * torch.stack([block.constant, block.mask]).T


def _init_context_copy_heads(
    heads: _Heads, fused: Layout, block: Layout, token_to_logits: Tensor
) -> None:
    """Make the second layer copy the next two tokens, by the code of the text up to the anchor.

    Only two heads start with an output. The others find their rows, and training finds their use.
    """
    code_size = len(fused.first_code)
    text_code = block.token[:code_size] + block.state_code
    for kv_head, key_code in enumerate([fused.first_code, fused.second_code]):
        heads.clear(kv_head)
        heads.set_copy_key(kv_head, key_code, fused)
        heads.set_copy_query(kv_head, 0, text_code, block)
        heads.v[kv_head, : 2 * code_size] += fused.token
    heads.o[:, 0, 0, : 2 * code_size] += _COPIED_TOKEN_GAIN * token_to_logits.T
    heads.o[:, 1, 0, : 2 * code_size] += _COPIED_TOKEN_GAIN / 3 * token_to_logits.T

    # This head goes on from the token that the first layer has copied.
    heads.set_copy_query(0, 1, block.first_code, block)
    heads.set_copy_query(1, 1, text_code, block)

    # A third KV head brings the rest of the matching row's state, which foresees what followed it.
    if len(heads.k) > 2:
        heads.clear(2)
        heads.set_copy_key(2, fused.first_code, fused)
        heads.set_copy_query(2, 0, text_code, block)
        heads.set_copy_query(2, 1, block.first_code + block.state_code, block)
        heads.v[2] += fused.fetched[code_size : code_size + len(heads.v[2])]


def _add_outputs(o_weight: Tensor, columns: Tensor) -> None:
    """Add `[hidden_size, n]` to the first n columns of `[hidden_size, num_heads, head_dim]`."""
    for head, head_columns in enumerate(columns.split(o_weight.shape[2], dim=1)):
        o_weight[:, head, : head_columns.shape[1]] += head_columns
