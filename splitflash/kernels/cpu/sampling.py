"""Top-k, top-p and sampling on the CPU (native/top_k_top_p.h and native/sample.h)."""

import torch
from torch import Tensor

from splitflash.kernels.composed import ComposedSamplingOps
from splitflash.kernels.cpu.fields import address, native
from splitflash.kernels.cpu.runtime import CpuRuntime, not_recordable


class CpuSamplingOps(CpuRuntime, ComposedSamplingOps):
    # These are torch code, which a replay would skip.
    apply_temperature = not_recordable(ComposedSamplingOps.apply_temperature)
    rejection_sample = not_recordable(ComposedSamplingOps.rejection_sample)
    count_new_tokens = not_recordable(ComposedSamplingOps.count_new_tokens)
    advance_slots = not_recordable(ComposedSamplingOps.advance_slots)

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        num_rows, vocab_size = scores.shape
        self._recorder.launch(
            native.apply_top_k_top_p,
            torch.float32,
            address(scores, torch.float32, num_rows, vocab_size),
            num_rows,
            vocab_size,
            address(top_k, torch.int64, num_rows),
            address(top_p, torch.float32, num_rows),
        )

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        num_seqs, num_positions, vocab_size = scores.shape
        if not vocab_size:
            raise ValueError("there is no token to sample")
        sampled_ids = torch.empty(num_seqs, num_positions, dtype=torch.int64)
        self._recorder.launch(
            native.sample,
            torch.float32,
            address(scores, torch.float32, num_seqs, num_positions, vocab_size),
            num_seqs,
            num_positions,
            vocab_size,
            address(seeds, torch.int64, num_seqs),
            address(counters, torch.int64, num_seqs),
            first_draft_position,
            address(noisy, torch.bool, num_seqs),
            sampled_ids.data_ptr(),
        )
        return sampled_ids
