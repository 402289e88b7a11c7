"""Samples draft tokens, and verifies them. A first token is the verification of no drafts.

Randomness is a function of the request's seed and the token's position. So no result depends on
the batch, or on which worker runs the step.
"""

import copy
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from splitflash.drafters.base import Proposal
from splitflash.engine.outputs import DraftStats
from splitflash.engine.plan import DraftLength
from splitflash.engine.sampling.acceptance import AcceptanceEstimate
from splitflash.engine.sampling.grammar_masks import GrammarMasks
from splitflash.engine.sampling.logits_processor import LogitsProcessor
from splitflash.engine.sampling.tensors import SamplingTensors
from splitflash.kernels.interface import SamplingOps, SlotState
from splitflash.kernels.noise import NUM_NOISE_STREAMS, NoiseStream


class Drafts(NamedTuple):
    token_ids: Tensor  # [sequence, draft position]
    # These are the scores that the drafts were sampled from. Only rejection sampling needs them.
    # Lookups have none: they are certain, and rejection sampling then keeps just the equal ones.
    scores: Tensor | None = None  # [sequence, draft position, vocab]
    stats: DraftStats = DraftStats()
    # Where the drafter's confidence decides, this says how many of each request's are verified.
    lengths: list[int] | None = None


class SamplerOutput(NamedTuple):
    token_ids: Tensor  # [sequence, drafts + 1], of which only the first `num_tokens` count
    num_tokens: Tensor  # [sequence]: the accepted drafts, and the target's own token after them


class Sampler:
    """Samples for one batch of sequences in one step."""

    def __init__(
        self,
        kernels: SamplingOps,
        options: SamplingTensors,
        processors: Sequence[LogitsProcessor | None],
        positions: Tensor,
        masks: GrammarMasks | None = None,
    ) -> None:
        """`positions` says where each sequence's first new token goes."""
        self._kernels = kernels
        self._options = options
        self._masks = masks
        self._processors = {
            index: processor for index, processor in enumerate(processors) if processor
        }
        # Each position has several streams of noise. These counters select the target's.
        self._counters = positions * NUM_NOISE_STREAMS

    def select(self, indices: list[int]) -> Self:
        """Return a sampler that goes on with only these sequences."""
        rows = self._counters.new_tensor(indices)
        selected = copy.copy(self)
        selected._options = self._options.select(rows)
        selected._counters = self._counters[rows]
        selected._masks = self._masks.select(indices) if self._masks else None
        selected._processors = {
            new_index: self._processors[index]
            for new_index, index in enumerate(indices)
            if index in self._processors
        }
        return selected

    def no_drafts(self) -> Drafts:
        return Drafts(self._counters.new_empty(len(self._counters), 0))

    def draft(self, proposal: Proposal, length: DraftLength, num_requests: int) -> Drafts:
        """Sample drafts from the drafter's logits. Sequences after `num_requests` are padding.

        Whether a position is drafted never rests on its own token, which would bias the result.
        """
        started_at = time.perf_counter()
        # Coupled drafts share the target's noise. Rejection sampling needs them independent of it.
        counters = self._counters
        uses_rejection = self._options.uses_rejection
        if uses_rejection is not None:
            counters = counters + uses_rejection * NoiseStream.DRAFT

        token_ids = [self.no_drafts().token_ids]
        kept_scores: list[Tensor] = []
        acceptance = AcceptanceEstimate(length, num_requests)
        uses_confidence = False
        num_drafted = 0
        logits, confidence = next(proposal)
        num_passes = 1
        first_pass_ended_at = time.perf_counter()
        while True:
            if length.verify_threshold and confidence is not None:
                uses_confidence = True
                if not acceptance.add_draft(confidence):
                    break

            # Drafts obey the constraints that the target will. Those depend on the drafts before,
            # so the positions of a draft block are then sampled one by one.
            parts = logits.split(1, dim=1) if self._processors else [logits]
            for part in parts:
                if self._processors:
                    self._apply_processors(part[:, 0], torch.cat(token_ids, dim=1))
                scores = self._to_scores(part.contiguous())
                token_ids.append(self._sample(scores, counters, num_drafted))
                num_drafted += scores.shape[1]
                if uses_rejection is not None:
                    # The drafter's next pass may overwrite its logits.
                    is_last = num_drafted == length.max_tokens
                    kept_scores.append(scores if is_last else scores.clone())

            if num_drafted >= length.max_tokens or not acceptance.is_another_pass_worthwhile:
                break
            logits, confidence = proposal.send(token_ids[-1][:, -1].contiguous())
            num_passes += 1

        ended_at = time.perf_counter()
        stats = DraftStats(
            expected_accepted=acceptance.expected_accepted,
            num_passes=num_passes,
            seconds=ended_at - started_at,
            later_passes_s=ended_at - first_pass_ended_at if num_passes > 1 else 0.0,
        )
        return Drafts(
            token_ids=torch.cat(token_ids, dim=1),
            scores=_concat_positions(kept_scores) if kept_scores else None,
            stats=stats,
            lengths=acceptance.draft_lengths if uses_confidence else None,
        )

    def verify(
        self, logits: Tensor, drafts: Drafts, slot_state: SlotState | None = None
    ) -> SamplerOutput:
        """Decide which drafts are accepted, and sample the token after them.

        `logits` is the target's, `[sequence, drafts + 1, vocab]`, and is overwritten. If there is
        a `slot_state`, the kernel that counts the accepted tokens also advances it.
        """
        if self._processors:
            for position in range(logits.shape[1]):
                self._apply_processors(logits[:, position], drafts.token_ids[:, :position])
        scores = self._to_scores(logits)
        token_ids = self._sample(scores, self._counters)

        options = self._options
        if options.uses_rejection is not None and drafts.scores is not None:
            self._kernels.rejection_sample(
                token_ids,
                scores,
                drafts.token_ids,
                drafts.scores,
                options.seeds,
                self._counters,
                options.uses_rejection,
            )
        counted_drafts = drafts.token_ids
        if self._masks:
            counted_drafts = self._masks.cut_drafts(counted_drafts)
        num_tokens = self._kernels.count_new_tokens(token_ids, counted_drafts, slot_state)
        return SamplerOutput(token_ids, num_tokens)

    def _apply_processors(self, logits: Tensor, draft_token_ids: Tensor) -> None:
        # The host waits for the drafts here, so such a step can be neither a graph nor overlapped.
        earlier_drafts = draft_token_ids.tolist()
        forbidden = self._masks.forbidden_after(earlier_drafts) if self._masks else {}
        for index, processor in self._processors.items():
            processor.apply(logits[index], earlier_drafts[index], forbidden.get(index))

    def _to_scores(self, logits: Tensor) -> Tensor:
        """Apply temperature, min-p, top-k and top-p in place.

        The results are called scores: they are log-probabilities, up to a constant.
        """
        options = self._options
        if options.temperatures is not None:
            self._kernels.apply_temperature(logits, options.temperatures, options.log_min_p)
        if options.top_k is not None and options.top_p is not None:
            num_positions = logits.shape[1]
            top_k = options.top_k.repeat_interleave(num_positions)
            top_p = options.top_p.repeat_interleave(num_positions)
            self._kernels.apply_top_k_top_p(logits.flatten(0, 1), top_k, top_p)
        return logits

    def _sample(self, scores: Tensor, counters: Tensor, first_draft_position: int = 0) -> Tensor:
        options = self._options
        return self._kernels.sample(
            scores, options.seeds, counters, options.is_random, first_draft_position
        )


def _concat_positions(parts: list[Tensor]) -> Tensor:
    """Join `[sequence, position, vocab]` tensors. A single one is large, so it is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
