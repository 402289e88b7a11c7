"""The ops that sample tokens, verify drafts, and advance the requests by the accepted tokens.

Scores are float32 logits, `[sequence, draft position, vocab]`, which these ops process in place.
A sequence with K drafts has K + 1 draft positions: one for each draft, and one for the bonus token
after them.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

NO_GRAMMAR = -1  # as a number of masks
NO_LOGPROBS = -1  # as a number of top logprobs


@dataclass(frozen=True, slots=True)
class SlotState:
    """The device state of all request slots, and the slots that this step's sequences use.

    The last request slot belongs to no request. The padding of a batch uses it.
    """

    num_computed_tokens: Tensor  # [request slot]: the positions with target KV and draft KV
    anchors: Tensor  # [request slot]: the last sampled token, which has no KV yet
    request_slots: Tensor  # [sequence]: each sequence's request slot


class TokenState(IntEnum):
    """What a request knows of one token of the vocabulary is a sum of these."""

    IN_PROMPT = 1
    IS_STOP = 2
    COUNT_UNIT = 4  # once for each time that the answer has the token


@dataclass(frozen=True, slots=True)
class ConstraintState:
    """The constraints of all request slots. Only those of a slot that `is_constrained` are read."""

    is_constrained: Tensor  # [request slot] bool
    token_states: Tensor  # [request slot, vocab] int32
    penalties: Tensor  # [request slot, 3] float32: repetition, frequency and presence
    has_bias: Tensor  # [request slot] bool
    biases: Tensor  # [request slot, vocab] float32
    min_lengths: Tensor  # [request slot]: no stop token may be at a position below this
    num_masks: Tensor  # [request slot]: so many of this step's first draft positions have a mask
    masks: Tensor  # [request slot, draft position, word] int32: a bit is set if its token may come


class TokenLogprobs(NamedTuple):
    """Holds the logprobs of sampled tokens, and the likeliest tokens at their positions."""

    values: Tensor  # [sequence, draft position] float32
    ranks: Tensor  # [sequence, draft position]: one more than the number of likelier tokens
    top_ids: Tensor  # [sequence, draft position, top]
    top_values: Tensor  # [sequence, draft position, top] float32

    @classmethod
    def empty(cls, token_ids: Tensor, max_top: int) -> Self:
        top_shape = (*token_ids.shape, max_top)
        return cls(
            values=token_ids.new_empty(token_ids.shape, dtype=torch.float32),
            ranks=token_ids.new_empty(token_ids.shape),
            top_ids=token_ids.new_empty(top_shape),
            top_values=token_ids.new_empty(top_shape, dtype=torch.float32),
        )


class SamplingOps(Protocol):
    def apply_constraints(
        self,
        logits: Tensor,
        state: ConstraintState,
        request_slots: Tensor,
        first_positions: Tensor,
        draft_ids: Tensor,
    ) -> None:
        """Apply bias, penalties, a grammar's mask and `min_tokens`, in that order and in place.

        A sequence's last row of logits follows all its `draft_ids`, the row before it all but the
        last, and so on. The drafts before a row count as part of the answer. `first_positions` has
        the position of each sequence's first draft.

        The repetition penalty counts the prompt too, and the other two only the answer. A mask
        that allows nothing but stop tokens prevails over `min_tokens`.
        """

    def gather_logprobs(
        self, logits: Tensor, token_ids: Tensor, num_tokens: Tensor, num_top: Tensor, max_top: int
    ) -> TokenLogprobs:
        """Return the logprobs of each sequence's first `num_tokens` of `token_ids`.

        Each lists its sequence's `num_top` likeliest tokens, `max_top` at most, and of equal ones
        the lowest id first. All else in the result is undefined, and so is the whole of a sequence
        whose `num_top` is `NO_LOGPROBS`.
        """

    def apply_temperature(
        self, scores: Tensor, temperatures: Tensor, log_min_p: Tensor | None
    ) -> None:
        """Divide the scores by each sequence's temperature, and then apply min-p, in place.

        A row may also be shifted by a constant. Scores that end up more than `-log_min_p` below
        their row's peak become -inf. At temperature 1, the other scores keep their bits.
        """

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """Set to -inf the scores, here `[row, vocab]`, that top-k and then top-p leave out.

        Each row has its own `top_k`, where 0 keeps all, and float32 `top_p`. Scores that tie with
        the last one kept stay too.
        """

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        """Return the first argmax of each row, as `[sequence, draft position]`.

        Sequences that are `noisy` (bool) get Gumbel noise first, which makes the argmax a sample
        from the softmax. `seeds` and `counters` are per sequence too, and a counter is that of
        draft position 0. The scores start at `first_draft_position`.
        """

    def rejection_sample(
        self,
        sampled_ids: Tensor,
        scores: Tensor,
        draft_ids: Tensor,
        draft_scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        use_rejection: Tensor,
    ) -> None:
        """Redo by rejection sampling the `sampled_ids` of the sequences that `use_rejection`.

        With p the softmax of `scores` and q that of `draft_scores`, a draft x is accepted with
        probability p(x) / q(x), and is then written to `sampled_ids`. At the first rejection, a
        token from max(p - q, 0) is written instead, and the later ids mean nothing.
        """

    def count_new_tokens(
        self, sampled_ids: Tensor, draft_ids: Tensor, slot_state: SlotState | None = None
    ) -> Tensor:
        """Return how many tokens each sequence gains: its accepted drafts, and one more.

        Drafts are accepted up to the first that differs from its sampled id. Given `slot_state`,
        the op also does `advance_slots`.
        """

    def advance_slots(
        self, slot_state: SlotState, num_new_tokens: Tensor, sampled_ids: Tensor | None = None
    ) -> None:
        """Add to each sequence's length. Given `sampled_ids`, its last new token is its anchor.

        The padding slot keeps a length of 0, since it would otherwise outgrow its block table.
        """
