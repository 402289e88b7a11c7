"""Constraints, top-k, top-p, sampling and logprobs in plain torch."""

import torch
from torch import Tensor

from splitflash.kernels.composed import ComposedSamplingOps
from splitflash.kernels.interface import ConstraintState, TokenLogprobs, TokenState
from splitflash.kernels.noise import counters_by_position, gumbel


class ReferenceSamplingOps(ComposedSamplingOps):
    def apply_constraints(
        self,
        logits: Tensor,
        state: ConstraintState,
        request_slots: Tensor,
        first_positions: Tensor,
        draft_ids: Tensor,
    ) -> None:
        first_draft_position = draft_ids.shape[1] + 1 - logits.shape[1]
        is_constrained = state.is_constrained[request_slots, None]
        for index, rows in enumerate(logits.unbind(dim=1)):
            earlier_drafts = draft_ids[:, : first_draft_position + index]
            changed = _constrain(rows, state, request_slots, first_positions, earlier_drafts)
            rows.copy_(torch.where(is_constrained, changed, rows))

    def gather_logprobs(
        self, logits: Tensor, token_ids: Tensor, num_tokens: Tensor, num_top: Tensor, max_top: int
    ) -> TokenLogprobs:
        logprobs = logits.log_softmax(dim=2)
        chosen = token_ids[..., None]
        top_ids = logits.argsort(dim=2, descending=True, stable=True)[..., :max_top].contiguous()
        return TokenLogprobs(
            values=logprobs.gather(2, chosen)[..., 0],
            ranks=(logits > logits.gather(2, chosen)).sum(dim=2) + 1,
            top_ids=top_ids,
            top_values=logprobs.gather(2, top_ids),
        )

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        vocab_size = scores.shape[1]
        ranked = scores.sort(dim=1, descending=True).values

        # Each of the two gives the rank of the last score that it keeps, as [row, 1].
        top_k_rank = torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size)[:, None] - 1
        outside_top_k = ranked < ranked.gather(1, top_k_rank)
        probs = ranked.masked_fill(outside_top_k, -torch.inf).softmax(dim=1)
        top_p_rank = (probs.cumsum(dim=1) < top_p[:, None]).sum(dim=1, keepdim=True)

        last_rank = torch.where(top_p[:, None] < 1, top_k_rank.minimum(top_p_rank), top_k_rank)
        scores.masked_fill_(scores < ranked.gather(1, last_rank), -torch.inf)

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        # A greedy batch needs no noise. On a GPU, finding that out would make the host wait.
        if scores.is_cuda or noisy.any():
            _, num_positions, vocab_size = scores.shape
            row_seeds = seeds.repeat_interleave(num_positions)
            row_counters = counters_by_position(counters, first_draft_position, num_positions)
            noise = gumbel(row_seeds, row_counters.flatten(), vocab_size)
            scores = scores + noise.view_as(scores) * noisy[:, None, None]
        return scores.argmax(dim=2)


def _constrain(
    logits: Tensor, state: ConstraintState, slots: Tensor, first_positions: Tensor, drafts: Tensor
) -> Tensor:
    """Return the `[sequence, vocab]` logits of the token after these drafts, with constraints."""
    num_drafts = drafts.shape[1]
    logits = logits + torch.where(state.has_bias[slots, None], state.biases[slots], 0)

    states = state.token_states[slots]
    counts = states // TokenState.COUNT_UNIT
    counts.scatter_add_(1, drafts, counts.new_ones(drafts.shape))
    is_seen = (counts > 0) | (states & TokenState.IN_PROMPT != 0)
    repetition, frequency, presence = state.penalties[slots].split(1, dim=1)
    penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(is_seen, penalized, logits)
    logits -= torch.where(counts > 0, counts * frequency + presence, 0)

    token_ids = torch.arange(logits.shape[1], device=logits.device)
    words = state.masks[:, num_drafts][slots][:, token_ids // 32]
    has_mask = num_drafts < state.num_masks[slots, None]
    is_forbidden = has_mask & ((words >> token_ids % 32) & 1 == 0)
    is_stop = states & TokenState.IS_STOP != 0
    is_too_short = first_positions + num_drafts < state.min_lengths[slots]
    can_go_on = (~is_forbidden & ~is_stop).any(dim=1)
    is_forbidden |= is_stop & (is_too_short & can_go_on)[:, None]
    return logits.masked_fill(is_forbidden, -torch.inf)
