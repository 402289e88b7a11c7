"""The ops that can be made of torch and a back end's other ops. A back end may fuse them."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from splitflash.kernels.base import (
    AttentionMetadata,
    ExpertChoices,
    Matrix,
    Norm,
    Rotary,
    SlotState,
)
from splitflash.kernels.noise import STREAMS, NoiseStream, by_slot, uniform


class ComposedOps(ABC):
    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, batch: AttentionMetadata
    ) -> Tensor: ...

    @abstractmethod
    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor: ...

    @abstractmethod
    def grouped(self, x: Tensor, matrix: Matrix, ids: Tensor) -> Tensor:
        """`[token, choice, output]` by each choice's expert, and zeros where there is none.

        `x` has a row for each token, or for each choice of each.
        """

    def experts(
        self, x: Tensor, routing: ExpertChoices, gate_up: Matrix, down: Matrix, first: int
    ) -> Tensor:
        ids = routing.ids - first
        results = self.grouped(self.grouped(x, gate_up, ids).flatten(0, 1), down, ids)
        # One by one, since the order of torch's own sum depends on the number of tokens.
        return reduce(add, (results * routing.shares[..., None]).unbind(1)).to(x.dtype)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        total = residual + x
        return total, self.norm(total, norm)

    def store_layers(
        self, kv: Tensor, rotary: Rotary, cache: Tensor, batch: AttentionMetadata
    ) -> None:
        norms = rotary.k_norm
        for layer, own in enumerate(kv.chunk(cache.shape[2], dim=1)):
            norm = norms and Norm(norms.weight[layer], norms.eps)
            self.rope_store(own, replace(rotary, k_norm=norm), cache, layer, batch)

    def apply_temperature(
        self, scores: Tensor, temperatures: Tensor, floors: Tensor | None
    ) -> None:
        # Noise would drown in huge scores, so the peak becomes 0.
        peaks, temperatures = scores.amax(dim=2, keepdim=True), temperatures[:, None, None]
        scores.sub_(peaks * (temperatures != 1)).div_(temperatures)
        if floors is not None:
            floors = peaks * (temperatures == 1) + floors[:, None, None]
            scores.masked_fill_(scores < floors, -torch.inf)

    def rejection_sample(
        self,
        picks: Tensor,
        scores: Tensor,
        drafts: Tensor,
        draft_scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        rejecting: Tensor,
    ) -> None:
        width = drafts.shape[1]
        p, q = scores[:, :width].softmax(dim=-1), draft_scores.softmax(dim=-1)
        p_draft, q_draft = (probs.gather(2, drafts[..., None])[..., 0] for probs in (p, q))
        luck = uniform(seeds[:, None], by_slot(counters + NoiseStream.ACCEPT, 0, width))
        kept = _leading(luck * q_draft < p_draft)

        # A trace of p stands in if the two are equal, and the floor spares a slow log of zero.
        first = kept.clamp(max=width - 1)
        p, q = (probs[torch.arange(len(kept), device=kept.device), first] for probs in (p, q))
        excess = torch.maximum(p - q, p * 1e-12).clamp_(min=1e-37).log_()
        replacement = self.sample(excess[:, None], seeds, counters + first * STREAMS, rejecting)
        past = torch.arange(width, device=kept.device) - kept[:, None]
        decided = torch.where(past < 0, drafts, replacement)
        picks[:, :width] = torch.where(rejecting[:, None] & (past <= 0), decided, picks[:, :width])

    def count_accepted(
        self, picks: Tensor, drafts: Tensor, slot_state: SlotState | None = None
    ) -> Tensor:
        counts = _leading(picks[:, :-1] == drafts) + 1
        if slot_state:
            self.advance_slots(slot_state, counts, picks)
        return counts

    def advance_slots(
        self, slot_state: SlotState, counts: Tensor, picks: Tensor | None = None
    ) -> None:
        slot_state.lengths.index_add_(0, slot_state.slots, counts)
        slot_state.lengths[-1].zero_()
        if picks is not None:
            slot_state.anchors[slot_state.slots] = picks.gather(1, counts[:, None] - 1)[:, 0]


def _leading(flags: Tensor) -> Tensor:
    """How many of each row's flags hold before the first that does not."""
    return flags.cumprod(dim=1).sum(dim=1)
