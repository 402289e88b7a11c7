"""The ops that can be composed from torch and a back end's other ops.

The `reference` and `cpu` back ends share these. The `triton` back end has a kernel for each.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from splitflash.kernels.interface import (
    AttentionMetadata,
    Norm,
    Rotary,
    SlotState,
)
from splitflash.kernels.noise import NUM_NOISE_STREAMS, NoiseStream, counters_by_position, uniform


class ComposedLinearOps(ABC):
    """Composes `add_norm` from `norm`."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        total = residual + x
        return total, self.norm(total, norm)


class ComposedAttentionOps(ABC):
    """Composes `store_kv_all_layers` from `rope_store`."""

    @abstractmethod
    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, metadata: AttentionMetadata
    ) -> Tensor: ...

    def store_kv_all_layers(
        self, kv: Tensor, rotary: Rotary, cache: Tensor, metadata: AttentionMetadata
    ) -> None:
        num_layers = cache.shape[2]
        for layer, layer_kv in enumerate(kv.chunk(num_layers, dim=1)):
            k_norm = None
            if rotary.k_norm:
                k_norm = replace(rotary.k_norm, weight=rotary.k_norm.weight[layer])
            self.rope_store(layer_kv, replace(rotary, k_norm=k_norm), cache, layer, metadata)


class ComposedSamplingOps(ABC):
    """Composes temperature, rejection sampling and the commit of a step around `sample`."""

    @abstractmethod
    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor: ...

    def apply_temperature(
        self, scores: Tensor, temperatures: Tensor, log_min_p: Tensor | None
    ) -> None:
        peaks = scores.amax(dim=2, keepdim=True)
        temperatures = temperatures[:, None, None]
        # A low temperature makes scores so large that noise is rounded away. So the peak becomes 0.
        scores.sub_(peaks * (temperatures != 1)).div_(temperatures)
        if log_min_p is not None:
            new_peaks = peaks * (temperatures == 1)
            scores.masked_fill_(scores < new_peaks + log_min_p[:, None, None], -torch.inf)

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
        num_seqs, num_draft_tokens = draft_ids.shape
        device = draft_ids.device
        target_probs = scores[:, :num_draft_tokens].softmax(dim=-1)
        draft_probs = draft_scores.softmax(dim=-1)

        # Accept each draft with probability p / q, up to the first that is rejected.
        p_of_draft = target_probs.gather(2, draft_ids[..., None])[..., 0]
        q_of_draft = draft_probs.gather(2, draft_ids[..., None])[..., 0]
        accept_counters = counters_by_position(counters + NoiseStream.ACCEPT, 0, num_draft_tokens)
        thresholds = uniform(seeds[:, None], accept_counters)
        num_accepted = _count_leading_true(thresholds * q_of_draft < p_of_draft)

        # Sample a replacement from max(p - q, 0). Where p equals q that is all zeros, so a trace
        # of p stands in. The clamp avoids the logarithm of zero, which is slow.
        rejected_position = num_accepted.clamp(max=num_draft_tokens - 1)
        sequences = torch.arange(num_seqs, device=device)
        p = target_probs[sequences, rejected_position]
        q = draft_probs[sequences, rejected_position]
        residual_scores = torch.maximum(p - q, p * 1e-12).clamp_(min=1e-37).log_()
        replacement_ids = self.sample(
            residual_scores[:, None],
            seeds,
            counters + rejected_position * NUM_NOISE_STREAMS,
            use_rejection,
        )

        # The offset is negative at accepted drafts, and 0 at the rejected one.
        offsets = torch.arange(num_draft_tokens, device=device) - num_accepted[:, None]
        new_ids = torch.where(offsets < 0, draft_ids, replacement_ids)
        overwritten = use_rejection[:, None] & (offsets <= 0)
        old_ids = sampled_ids[:, :num_draft_tokens]
        sampled_ids[:, :num_draft_tokens] = torch.where(overwritten, new_ids, old_ids)

    def count_new_tokens(
        self, sampled_ids: Tensor, draft_ids: Tensor, slot_state: SlotState | None = None
    ) -> Tensor:
        num_new_tokens = _count_leading_true(sampled_ids[:, :-1] == draft_ids) + 1
        if slot_state:
            self.advance_slots(slot_state, num_new_tokens, sampled_ids)
        return num_new_tokens

    def advance_slots(
        self, slot_state: SlotState, num_new_tokens: Tensor, sampled_ids: Tensor | None = None
    ) -> None:
        slot_state.num_computed_tokens.index_add_(0, slot_state.request_slots, num_new_tokens)
        slot_state.num_computed_tokens[-1].zero_()  # the padding slot
        if sampled_ids is not None:
            last_ids = sampled_ids.gather(1, num_new_tokens[:, None] - 1)[:, 0]
            slot_state.anchors[slot_state.request_slots] = last_ids


def _count_leading_true(flags: Tensor) -> Tensor:
    """Return how many of each row's flags are true before the first that is false."""
    return flags.cumprod(dim=1).sum(dim=1)
