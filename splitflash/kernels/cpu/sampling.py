"""Constraints, top-k, top-p, sampling and logprobs on the CPU. Each has a header in native/."""

import torch
from torch import Tensor

from splitflash.kernels.composed import ComposedSamplingOps
from splitflash.kernels.cpu.fields import address, native
from splitflash.kernels.cpu.runtime import CpuRuntime, not_recordable
from splitflash.kernels.interface import ConstraintState, TokenLogprobs


class CpuSamplingOps(CpuRuntime, ComposedSamplingOps):
    # These are torch code, which a replay would skip.
    apply_temperature = not_recordable(ComposedSamplingOps.apply_temperature)
    rejection_sample = not_recordable(ComposedSamplingOps.rejection_sample)
    count_new_tokens = not_recordable(ComposedSamplingOps.count_new_tokens)
    advance_slots = not_recordable(ComposedSamplingOps.advance_slots)

    def apply_constraints(
        self,
        logits: Tensor,
        state: ConstraintState,
        request_slots: Tensor,
        first_positions: Tensor,
        draft_ids: Tensor,
    ) -> None:
        num_seqs, num_positions, vocab_size = logits.shape
        num_slots, max_masks, _ = state.masks.shape
        num_drafts = draft_ids.shape[1]
        self._recorder.launch(
            native.apply_constraints,
            torch.float32,
            num_slots,
            max_masks,
            address(state.is_constrained, torch.bool, num_slots),
            address(state.token_states, torch.int32, num_slots, vocab_size),
            address(state.penalties, torch.float32, num_slots, 3),
            address(state.has_bias, torch.bool, num_slots),
            address(state.biases, torch.float32, num_slots, vocab_size),
            address(state.min_lengths, torch.int64, num_slots),
            address(state.num_masks, torch.int64, num_slots),
            address(state.masks, torch.int32, num_slots, max_masks, -(-vocab_size // 32)),
            address(logits, torch.float32, num_seqs, num_positions, vocab_size),
            num_seqs,
            num_positions,
            vocab_size,
            address(request_slots, torch.int64, num_seqs),
            address(first_positions, torch.int64, num_seqs),
            address(draft_ids, torch.int64, num_seqs, num_drafts),
            num_drafts,
        )

    def gather_logprobs(
        self, logits: Tensor, token_ids: Tensor, num_tokens: Tensor, num_top: Tensor, max_top: int
    ) -> TokenLogprobs:
        num_seqs, num_positions, vocab_size = logits.shape
        out = TokenLogprobs.empty(token_ids, max_top)
        self._recorder.launch(
            native.gather_logprobs,
            torch.float32,
            address(logits, torch.float32, num_seqs, num_positions, vocab_size),
            num_seqs,
            num_positions,
            vocab_size,
            address(token_ids, torch.int64, num_seqs, num_positions),
            address(num_tokens, torch.int64, num_seqs),
            address(num_top, torch.int64, num_seqs),
            max_top,
            *(tensor.data_ptr() for tensor in out),
        )
        return out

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
