"""The ops on a paged KV cache: RoPE, storing K and V, and attention.

A KV cache is one tensor, `[page, kv_head, layer, k/v, token, dim]`. A page is what vLLM calls a
block. Position `p` of a sequence lies in the cache slot

    block_table[request_slot, p // page_size] * page_size + p % page_size
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from splitflash.kernels.interface.linear import Norm


@dataclass(frozen=True, slots=True)
class Rotary:
    """Says what happens to queries and keys between their projection and attention."""

    # [position, rotary_dim] float32: the cosines, and then the sines. The first `rotary_dim`
    # dimensions of a head are rotated, and the others pass through unchanged.
    cos_sin: Tensor
    # These apply to each head, before the rotation. With query heads, give both or neither.
    q_norm: Norm | None
    k_norm: Norm | None
    v_norm: Norm | None = None  # it applies to each head of V, which is not rotated


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    """Says which keys a query sees, and how it weights them."""

    causal: bool = True
    window: int | None = None  # a query sees only the keys that are less than this far away
    scale: float | None = None  # It is positive, and multiplies q·k. The default is head_dim**-0.5.
    # [head] float32: a logit that joins the softmax's denominator, and has no value. `scale` does
    # not apply to it.
    sinks: Tensor | None = None


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Says where the sequences of a ragged batch lie in one cache.

    The batch's tokens are the queries. A sequence's queries are its last positions.
    """

    query_start_loc: Tensor  # [sequence + 1]: where each sequence's queries start among the tokens
    seq_lens: Tensor  # [sequence], the queries included
    # [sequence]: no query sees a position before this one. It is at most the first query's.
    first_visible: Tensor
    request_slots: Tensor  # [sequence]: each sequence's row of `block_table`
    block_table: Tensor  # [request slot, page index] -> page
    positions: Tensor  # [token]
    slot_mapping: Tensor  # [token]: the cache slot in which each token's K and V are stored
    # This is kept on the host, so that a launch reads nothing from the device. In a padded pass of
    # the target, it is only an upper bound.
    max_query_len: int
    # Only recurrent state has this, since it cannot take back a token that is then rejected.
    has_drafts: Tensor | None = None  # [sequence] bool


class AttentionOps(Protocol):
    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
        """Return float32 `[token, 2]`: the mean square of a token's Q, and that of its K.

        This is the first half of an RMSNorm across heads. Ranks average its result.
        """

    def norm_qk(self, qkv: Tensor, mean_squares: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        """Return a copy of `qkv` in which Q and K are normed, given their mean squares.

        The norms are plain ones, whose weights are as wide as Q and K.
        """

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        """Apply `rotary`, store K and V at `metadata.slot_mapping`, and return Q.

        `qkv` is `[token, (num_heads + 2 * num_kv_heads) * head_dim]`, and may be a slice of the
        columns of a wider tensor. Q is `[token, num_heads, head_dim]`. `num_heads` may be 0, as it
        is when a drafter stores the KV of its context. `layer` is an index into the cache.
        """

    def store_kv_all_layers(
        self, kv: Tensor, rotary: Rotary, cache: Tensor, metadata: AttentionMetadata
    ) -> None:
        """Do `rope_store`, without queries, for every layer of the cache.

        `kv` holds each layer's K and V in turn. The weight of `rotary.k_norm` is `[layer, dim]`.
        All layers share `rotary.v_norm`.
        """

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        metadata: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        """Return paged grouped-query attention, as `[token, num_heads * head_dim]`.

        A query sees the keys from `first_visible` to the end of its sequence, or to its own
        position if attention is causal. A window narrows that further.

        Cache slots that no query of the sequence sees may hold anything, NaN included. The result
        depends neither on the page size nor on where the pages lie.
        """
