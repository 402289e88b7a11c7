"""Draws drafts and verifies them. A first token is the verification of no drafts.

Randomness is a function of the request's seed and the token's position, so no result depends on
the batch, or on which worker runs the step.
"""

import time
from collections.abc import Sequence
from enum import IntEnum
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import Proposal
from splitflash.engine.plan import Drafting, Width
from splitflash.engine.steering import Steering
from splitflash.kernels.base import Kernels
from splitflash.kernels.noise import STREAMS, by_slot, uniform
from splitflash.messages import Sampling


class _Stream(IntEnum):
    """Independent noise for each use at a position."""

    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


class Drafts(NamedTuple):
    tokens: Tensor  # [sequence, width]
    scores: Tensor | None  # [sequence, width, vocab]: what they were drawn from, for rejection
    drafting: Drafting = Drafting()


class Verdict(NamedTuple):
    tokens: Tensor  # [sequence, width + 1], of which the first `counts` stand
    counts: Tensor  # [sequence]: the accepted drafts, and the target's own token after them
    last: Tensor  # [sequence]: that token


class Sampler:
    """For one step of some sequences. `positions` is where each one's first new token goes."""

    def __init__(
        self,
        kernels: Kernels,
        options: Sequence[Sampling],
        steering: Sequence[Steering | None],
        positions: Tensor,
    ) -> None:
        def column(values: Sequence[float], dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=positions.device)

        noisy = [option.temperature > 0 for option in options]
        rejecting = [hot and not option.coupled for hot, option in zip(noisy, options, strict=True)]
        self._kernels, self._counters = kernels, positions * STREAMS  # of the target's stream
        self._steered = [(index, own) for index, own in enumerate(steering) if own]
        self._seeds = column([option.seed for option in options], torch.int64)
        self._noisy = column(noisy, torch.bool)
        # Each of these stays None, and costs nothing, unless some sequence asks for it.
        self._rejecting = column(rejecting, torch.bool) if any(rejecting) else None
        # Coupled drafts share the target's noise. Rejection needs them independent of it.
        self._draft_counters = self._counters
        if self._rejecting is not None:
            self._draft_counters = self._counters + self._rejecting * _Stream.DRAFT
        self._temperatures = self._floors = self._cuts = None
        if any(option.temperature not in (0, 1) or option.min_p for option in options):
            self._temperatures = column([o.temperature or 1 for o in options], torch.float32)
        if any(option.min_p for option in options):
            self._floors = column([option.min_p for option in options], torch.float32).log()
        if any(option.top_k or option.top_p < 1 for option in options):
            top_k = column([option.top_k for option in options], torch.int64)
            self._cuts = top_k, column([option.top_p for option in options], torch.float32)

    def draft(self, proposal: Proposal, width: Width, requests: int) -> Drafts:
        """Whether a slot is drafted never rests on its own token, which would bias rejection.

        The sequences after the first `requests` are padding.
        """
        tokens, scores = [self._counters.new_empty(len(self._seeds), 0)], list[Tensor]()
        chances, chance, promised = [1.0] * requests, 1.0, 0.0
        started, guesses, drawn = time.perf_counter(), 0, 0
        while drawn < width.most and chance >= width.bar_to_go_on:
            guess = proposal.send(tokens[-1][:, -1].contiguous()) if drawn else next(proposal)
            guesses += 1
            if width.bar and guess.confidence is not None:
                chances = list(map(mul, chances, guess.confidence.tolist()))
                if not (chance := sum(chances) / requests) >= width.bar:  # or is NaN
                    break
                promised += chance
            # Steered drafts are drawn in turn, and so obey the rules that the target will.
            for logits in guess.logits.split(1, dim=1) if self._steered else [guess.logits]:
                if self._steered:
                    self._steer(logits[:, 0], torch.cat(tokens, dim=1))
                own = self._scores(logits.contiguous())
                tokens.append(self._draw(own, self._draft_counters, drawn))
                scores += [] if self._rejecting is None else [own.clone()]
                drawn += own.shape[1]
        drafting = Drafting(promised, guesses, time.perf_counter() - started)
        return Drafts(torch.cat(tokens, dim=1), torch.cat(scores, 1) if scores else None, drafting)

    def verify(self, logits: Tensor, drafts: Drafts) -> Verdict:
        """`logits` is `[sequence, width + 1, vocab]`, and is overwritten."""
        for slot in range(logits.shape[1]) if self._steered else ():
            self._steer(logits[:, slot], drafts.tokens[:, :slot])
        scores = self._scores(logits)
        picks = self._draw(scores, self._counters)
        accepted = _leading(picks[:, :-1] == drafts.tokens)
        last = picks.gather(1, accepted[:, None])[:, 0]
        if self._rejecting is None or drafts.scores is None:
            return Verdict(picks, accepted + 1, last)
        kept, replacement = self._reject(scores, drafts.tokens, drafts.scores)
        accepted = torch.where(self._rejecting, kept, accepted)
        last = torch.where(self._rejecting, replacement, last)
        tokens = F.pad(drafts.tokens, (0, 1)).scatter_(1, accepted[:, None], last[:, None])
        return Verdict(tokens, accepted + 1, last)

    def _reject(
        self, scores: Tensor, drafts: Tensor, draft_scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Keep draft x with probability p(x) / q(x). Draw the next token from max(p - q, 0)."""
        width = drafts.shape[1]
        p, q = scores.softmax(dim=-1), draft_scores.softmax(dim=-1)
        p_draft, q_draft = (probs.gather(2, drafts[..., None])[..., 0] for probs in (p, q))
        counters = by_slot(self._counters + _Stream.ACCEPT, 0, width)
        kept = _leading(uniform(self._seeds[:, None], counters) * q_draft < p_draft)

        # A trace of p stands in if the two are equal, and the floor spares a slow log of zero.
        p, q = _at(p, kept), _at(q, kept.clamp(max=width - 1)) * (kept < width)[:, None]
        excess = torch.maximum(p - q, p * 1e-12).clamp_(min=1e-37)
        replacement = self._draw(excess.log_()[:, None], self._counters + kept * STREAMS)
        return kept, replacement[:, 0]

    def _steer(self, logits: Tensor, drafts: Tensor) -> None:
        """The host waits for the drafts here, in batches that have a steered request."""
        before = drafts.tolist()
        for index, steering in self._steered:
            steering.apply(logits[index], before[index])

    def _scores(self, logits: Tensor) -> Tensor:
        """Log-probabilities up to a constant, after temperature, min-p, top-k and top-p."""
        if self._temperatures is not None:
            # Noise would drown in huge scores. Rows at temperature 1 keep their exact bits.
            peaks, temperatures = (
                logits.amax(dim=2, keepdim=True),
                self._temperatures[:, None, None],
            )
            logits.sub_(peaks * (temperatures != 1)).div_(temperatures)
            if self._floors is not None:
                floors = peaks * (temperatures == 1) + self._floors[:, None, None]
                logits.masked_fill_(logits < floors, -torch.inf)
        if self._cuts is not None:
            top_k, top_p = (cut.repeat_interleave(logits.shape[1]) for cut in self._cuts)
            self._kernels.truncate(logits.flatten(0, 1), top_k, top_p)
        return logits

    def _draw(self, scores: Tensor, counters: Tensor, first_slot: int = 0) -> Tensor:
        return self._kernels.draw(scores, self._seeds, counters, self._noisy, first_slot)


def _leading(flags: Tensor) -> Tensor:
    """How many of each row's flags hold before the first that does not."""
    return flags.cumprod(dim=1).sum(dim=1)


def _at(values: Tensor, index: Tensor) -> Tensor:
    """`values[s, index[s]]` for each sequence s."""
    return values[torch.arange(len(index), device=index.device), index]
