"""Top-k, top-p and sampling in plain torch."""

import torch
from torch import Tensor

from splitflash.kernels.composed import ComposedSamplingOps
from splitflash.kernels.noise import counters_by_position, gumbel


class ReferenceSamplingOps(ComposedSamplingOps):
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
