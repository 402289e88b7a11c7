"""The ops of a gated delta net, which keeps a recurrent state in place of KV.

For each token, with S as one value head's `[key_dim, value_dim]` state, in float32:

    q, k, v = silu(a causal convolution, by channel, of the projected q, k and v)
    k = k / sqrt(sum(k^2) + 1e-6), and q likewise, then divided by sqrt(key_dim)
    S = S * exp(-decay_rate * softplus(a + dt_bias))
    u = sigmoid(b) * (v - S^T k)
    S = S + k u^T
    output = norm(S^T q) * silu(z)

Value head h uses key head `h // (num_value_heads / num_key_heads)`.

Every back end takes the tokens one by one, in this order. So a state has the same bits however its
tokens were divided among steps.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from splitflash.kernels.interface.attention import AttentionMetadata
from splitflash.kernels.interface.linear import Norm

L2_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """Holds one layer's parameters. Its channels are those of all q, then all k, then all v."""

    conv_weight: Tensor  # [tap, channel] float32. The last tap weighs the token itself.
    decay_rates: Tensor  # [value head] float32: exp(A_log)
    dt_bias: Tensor  # [value head] float32
    norm: Norm  # of each value head's output


class StateCaches(NamedTuple):
    """Holds the recurrent state of all layers, and says where a batch's sequences have theirs.

    A page is one whole state. A sequence works on the page `block_table[request_slot, 0]`. That
    counts as zeros, whatever it holds, if the sequence's first token is at position 0.

    A token's entry in `slot_mapping` is 0, or the page of a snapshot. Once such a token is applied,
    the state and the convolution's inputs are written to that page too.
    """

    states: Tensor  # [page, value head, layer, key_dim, value_dim] float32
    # These are the convolution's latest inputs, oldest first. A key head's channels are its q, its
    # k, and the v of each of its value heads, so that ranks can split a page by key heads.
    conv_inputs: Tensor  # [page, key head, layer, tap - 1, channel of the key head]
    # These are the inputs of tokens that have yet to be applied: q, k and v, and then b and a.
    pending_inputs: Tensor  # [request slot, layer, token, channel + 2 * value head]
    metadata: AttentionMetadata


class DeltaNetOps(Protocol):
    def gated_delta_rule(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> Tensor:
        """Return each token's output, as `[token, num_value_heads * value_dim]`.

        `qkvz` has the channels and then z. `ba` is `[token, 2 * num_value_heads]`, with b first.

        A sequence for which `metadata.has_drafts` is set leaves its pages as they are, and saves
        its tokens in `pending_inputs`. The tokens of any other are applied to its pages.
        """

    def apply_pending_inputs(
        self, num_tokens: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> None:
        """Apply the first `num_tokens` that `gated_delta_rule` saved under the same metadata.

        `num_tokens` is `[sequence]`, and a sequence without drafts is passed over.
        The pages get the bits that these tokens would have given them without drafts.
        """
