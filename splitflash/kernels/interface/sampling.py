"""The ops that sample tokens, verify drafts, and advance the requests by the accepted tokens.

Scores are float32 logits, `[sequence, draft position, vocab]`, which these ops process in place.
A sequence with K drafts has K + 1 draft positions: one for each draft, and one for the bonus token
after them.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, slots=True)
class SlotState:
    """The device state of all request slots, and the slots that this step's sequences use.

    The last request slot belongs to no request. The padding of a batch uses it.
    """

    num_computed_tokens: Tensor  # [request slot]: the positions with target KV and draft KV
    anchors: Tensor  # [request slot]: the last sampled token, which has no KV yet
    request_slots: Tensor  # [sequence]: each sequence's request slot


class SamplingOps(Protocol):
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
