"""The ops that only drafters need.

A per-token cache holds one vector for each token, such as a hidden state, cut into equal parts:
`[page, part, token, dim]`. Its cache slots are numbered as those of a KV cache are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from splitflash.kernels.interface.attention import AttentionMetadata
from splitflash.kernels.interface.linear import Matrix

# The logit of a token that a drafter does not score. It is finite, so that such a token can still
# be drafted when a grammar allows no other.
UNLISTED_LOGIT = -1000.0


@dataclass(frozen=True, slots=True)
class Shortlist:
    """The part of an LM head that a drafter scores: common tokens, and each request's own."""

    common: Matrix  # the head's rows for the lowest token ids
    ids: Tensor  # [request slot, entry]: each request's own tokens. A common id marks a free entry.
    rows: Tensor  # [request slot, entry, hidden]: the head's rows for those tokens
    vocab_size: int


class DraftingOps(Protocol):
    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate `[token, width]` tensors along the width. Unlike `torch.cat`, it replays."""

    def store_hidden_states(
        self, states: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Store `[token, width]` in a per-token cache, and return each token's previous state.

        That is the state of the position before the token, or zeros where that position lies
        before `first_visible`. Every sequence must have at least one token.
        """

    def load_hidden_states(self, width: int, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Return the previous state of each sequence's first token, as `[sequence, width]`."""

    def shortlist_logits(self, x: Tensor, shortlist: Shortlist, request_slots: Tensor) -> Tensor:
        """Return float32 `[row, vocab]`, with `UNLISTED_LOGIT` for the tokens off the list.

        The rows of `x` are divided equally, and in order, among the `request_slots`.
        """

    def peak_probability(self, scores: Tensor) -> Tensor:
        """Return the highest probability in the softmax of each float32 row."""

    def convolve_blocks(
        self, x: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Mix each position of `[block, position, hidden]` with those before it in its block.

        The weight for the position `offset` places back is the sum of `base_kernel`, which is
        `[offset, hidden]`, and `dynamic_kernel`, which is `[block * position, offset, group]`. Both
        are float32. A `residual`, of the same shape as `x`, is added to the result.
        """

    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each float32 row's highest logits and their token ids, the highest first."""
