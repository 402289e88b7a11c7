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
from splitflash.engine.runner.device import Device
from splitflash.engine.sampling.acceptance import AcceptanceEstimate
from splitflash.engine.sampling.constraints import ConstraintSlots
from splitflash.engine.sampling.grammar_masks import GrammarMasks
from splitflash.engine.sampling.tensors import SamplingTensors
from splitflash.kernels.interface import NO_GRAMMAR, SamplingOps, SlotState, TokenLogprobs
from splitflash.kernels.noise import NUM_NOISE_STREAMS, NoiseStream
from splitflash.messages import Job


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
    # These are the model's own, from before any constraint or temperature. They have a row for
    # each of the `logprob_rows` in the sampler's needs, and for no other sequence.
    logprobs: TokenLogprobs | None = None


class SamplerNeeds(NamedTuple):
    """Says which of the sampler's optional parts a batch runs."""

    constraints: bool = False  # some sequence has them, and the kernel skips the others
    logprob_rows: tuple[int, ...] = ()  # the indices of the sequences that want logprobs
    max_top_logprobs: int = 0

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> Self:
        return cls(
            constraints=any(job.constraints for job in jobs),
            logprob_rows=tuple(row for row, job in enumerate(jobs) if job.logprobs is not None),
            max_top_logprobs=max((job.logprobs or 0 for job in jobs), default=0),
        )

    def select(self, indices: list[int]) -> Self:
        """Return the needs of a batch that goes on with only these sequences."""
        old_rows = set(self.logprob_rows)
        new_rows = tuple(row for row, index in enumerate(indices) if index in old_rows)
        return self._replace(logprob_rows=new_rows)


class Sampler:
    """Samples for one batch of sequences in one step."""

    def __init__(
        self,
        kernels: SamplingOps,
        constraints: ConstraintSlots,
        device: Device,
        *,
        slots: Tensor,
        positions: Tensor,
        options: SamplingTensors,
        needs: SamplerNeeds,
        masks: GrammarMasks | None = None,
    ) -> None:
        """`positions` says where each sequence's first new token goes.

        Without `masks`, the sampler takes the grammars' masks as it finds them in the slots.
        """
        self.needs = needs
        self._kernels = kernels
        self._constraints = constraints
        self._device = device
        self._slots = slots
        self._positions = positions
        self._options = options
        self._masks = masks
        # Each position has several streams of noise. These counters select the target's.
        self._counters = positions * NUM_NOISE_STREAMS

    def select(self, indices: list[int]) -> Self:
        """Return a sampler that goes on with only these sequences."""
        rows = self._counters.new_tensor(indices)
        selected = copy.copy(self)
        selected.needs = self.needs.select(indices)
        selected._slots = self._slots[rows]
        selected._positions = self._positions[rows]
        selected._options = self._options.select(rows)
        selected._counters = self._counters[rows]
        selected._masks = self._masks.select(indices) if self._masks else None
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
            parts = logits.split(1, dim=1) if self.needs.constraints else [logits]
            for part in map(Tensor.contiguous, parts):
                if self.needs.constraints:
                    self._apply_constraints(part, torch.cat(token_ids, dim=1))
                scores = self._to_scores(part)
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

    def prepare_to_verify(self, drafts: Drafts) -> None:
        """Call this before the target's pass, so that grammars can make masks while that runs."""
        if self._masks and drafts.token_ids.shape[1]:
            self._masks.start_download(drafts.token_ids)

    def verify(
        self, logits: Tensor, drafts: Drafts, slot_state: SlotState | None = None
    ) -> SamplerOutput:
        """Decide which drafts are accepted, and sample the token after them.

        `logits` is the target's, `[sequence, drafts + 1, vocab]`, and is overwritten. If there is
        a `slot_state`, the kernel that counts the accepted tokens also advances it.
        """
        raw_logits, logprob_rows = self._copy_logits_for_logprobs(logits)
        if self.needs.constraints:
            self._apply_constraints(logits, drafts.token_ids)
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
        if self.needs.constraints and counted_drafts.shape[1]:
            counted_drafts = self._cut_at_missing_masks(counted_drafts)
        num_tokens = self._kernels.count_new_tokens(token_ids, counted_drafts, slot_state)
        if raw_logits is None:
            return SamplerOutput(token_ids, num_tokens)

        logprobs = self._kernels.gather_logprobs(
            raw_logits,
            token_ids[logprob_rows],
            num_tokens[logprob_rows],
            num_top=self._constraints.num_top_logprobs[self._slots[logprob_rows]],
            max_top=min(self.needs.max_top_logprobs, logits.shape[2]),
        )
        return SamplerOutput(token_ids, num_tokens, logprobs)

    def _copy_logits_for_logprobs(self, logits: Tensor) -> tuple[Tensor | None, Tensor | slice]:
        """Return a copy of the logits that logprobs come from, and the index that selects them."""
        if not self.needs.logprob_rows:
            return None, slice(0)
        if len(self.needs.logprob_rows) == len(logits):
            return logits.clone(), slice(None)  # a graph, which cannot upload, always has all rows
        rows = self._device.upload(self.needs.logprob_rows)
        return logits.index_select(0, rows), rows

    def _apply_constraints(self, logits: Tensor, draft_token_ids: Tensor) -> None:
        """Treat each position as if the drafts before it were already part of the answer.

        Wherever that position's token is kept, they are. So drafts change no option's meaning.
        """
        if self._masks:
            self._masks.write_up_to(draft_token_ids)
        self._kernels.apply_constraints(
            logits, self._constraints.state, self._slots, self._positions, draft_token_ids
        )

    def _cut_at_missing_masks(self, draft_token_ids: Tensor) -> Tensor:
        """Return drafts for counting, in which one that has no mask after it matches no token.

        The token at that draft's position is sound, accepted or not, and is then the last. Only a
        grammar that has failed lacks its first mask, and the scheduler ends its request.
        """
        num_masks = self._constraints.state.num_masks[self._slots][:, None]
        next_positions = torch.arange(1, draft_token_ids.shape[1] + 1, device=num_masks.device)
        is_cut = (num_masks != NO_GRAMMAR) & (next_positions >= num_masks)
        return draft_token_ids.masked_fill(is_cut, -1)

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
