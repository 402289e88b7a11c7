"""Draws drafts and verifies them. A first token is the verification of no drafts.

Randomness is a function of the request's seed and the token's position, so no result depends on
the batch, or on which worker runs the step.
"""

import math
import time
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitflash.drafters.base import Proposal
from splitflash.engine.plan import Drafting, DraftLength
from splitflash.engine.runner.device import Device
from splitflash.engine.sampling.logits_processor import Steering
from splitflash.kernels.base import Kernels, SlotState
from splitflash.kernels.noise import STREAMS, NoiseStream
from splitflash.messages import SamplingOptions


class Options(NamedTuple):
    """Each `[sequence]`. On the host, one that no sequence asks for is None, and costs nothing."""

    seeds: Tensor
    noisy: Tensor
    rejecting: Tensor | None
    temperatures: Tensor | None
    floors: Tensor | None  # the log of min-p
    top_k: Tensor | None
    top_p: Tensor | None

    @classmethod
    def of(cls, options: Sequence[SamplingOptions], device: Device) -> "Options":
        def column(values: Sequence[float], dtype: type, wanted: bool) -> Tensor | None:
            return device.upload(values, dtype) if wanted or device.asynchronous else None

        rejecting = [o.temperature > 0 and not o.coupled for o in options]
        temperatures = [o.temperature or 1 for o in options]
        floors = [math.log(o.min_p) if o.min_p else -math.inf for o in options]
        floored, cut = any(o.min_p for o in options), any(o.top_k or o.top_p < 1 for o in options)
        return cls(
            seeds=device.upload([o.seed for o in options]),
            noisy=device.upload([o.temperature > 0 for o in options], bool),
            rejecting=column(rejecting, bool, any(rejecting)),
            temperatures=column(temperatures, np.float32, floored or set(temperatures) != {1}),
            floors=column(floors, np.float32, floored),
            top_k=column([o.top_k for o in options], np.int64, cut),
            top_p=column([o.top_p for o in options], np.float32, cut),
        )


class Drafts(NamedTuple):
    tokens: Tensor  # [sequence, width]
    scores: Tensor | None = None  # [sequence, width, vocab]: what rejection needs of their draw
    drafting: Drafting = Drafting()


class Verdict(NamedTuple):
    tokens: Tensor  # [sequence, width + 1], of which the first `counts` stand
    counts: Tensor  # [sequence]: the accepted drafts, and the target's own token after them


class Sampler:
    """For one step of some sequences. `positions` is where each one's first new token goes."""

    def __init__(
        self,
        kernels: Kernels,
        options: Options,
        steering: Sequence[Steering | None],
        positions: Tensor,
    ) -> None:
        self._kernels, self._options = kernels, options
        self._steered = [(index, own) for index, own in enumerate(steering) if own]
        self._counters = positions * STREAMS  # of the target's stream

    def no_drafts(self) -> Drafts:
        return Drafts(self._counters.new_empty(len(self._counters), 0))

    def draft(self, proposal: Proposal, width: DraftLength, requests: int) -> Drafts:
        """Whether a slot is drafted never rests on its own token, which would bias rejection.

        The sequences after the first `requests` are padding.
        """
        # Coupled drafts share the target's noise. Rejection needs them independent of it.
        counters, rejecting = self._counters, self._options.rejecting
        if rejecting is not None:
            counters = counters + rejecting * NoiseStream.DRAFT
        tokens, scores = [self.no_drafts().tokens], list[Tensor]()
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
                tokens.append(self._draw(own, counters, drawn))
                drawn += own.shape[1]
                if rejecting is not None:  # the next guess may overwrite them
                    scores.append(own if drawn == width.most else own.clone())
        kept = torch.cat(scores, dim=1) if len(scores) > 1 else next(iter(scores), None)
        drafting = Drafting(promised, guesses, time.perf_counter() - started)
        return Drafts(torch.cat(tokens, dim=1), kept, drafting)

    def verify(
        self, logits: Tensor, drafts: Drafts, slot_state: SlotState | None = None
    ) -> Verdict:
        """`logits` is `[sequence, width + 1, vocab]`, and is overwritten. A ledger is advanced."""
        for slot in range(logits.shape[1]) if self._steered else ():
            self._steer(logits[:, slot], drafts.tokens[:, :slot])
        scores, (seeds, _, rejecting, *_) = self._scores(logits), self._options
        picks = self._draw(scores, self._counters)
        if rejecting is not None and drafts.scores is not None:
            self._kernels.reject(
                picks, scores, drafts.tokens, drafts.scores, seeds, self._counters, rejecting
            )
        return Verdict(picks, self._kernels.accept(picks, drafts.tokens, slot_state))

    def _steer(self, logits: Tensor, drafts: Tensor) -> None:
        """The host waits for the drafts here, in batches that have a steered request."""
        before = drafts.tolist()
        for index, steering in self._steered:
            steering.apply(logits[index], before[index])

    def _scores(self, logits: Tensor) -> Tensor:
        """Log-probabilities up to a constant, after temperature, min-p, top-k and top-p."""
        options, width = self._options, logits.shape[1]
        if options.temperatures is not None:
            self._kernels.apply_temperature(logits, options.temperatures, options.floors)
        if options.top_k is not None and options.top_p is not None:
            top_k, top_p = (cut.repeat_interleave(width) for cut in (options.top_k, options.top_p))
            self._kernels.truncate(logits.flatten(0, 1), top_k, top_p)
        return logits

    def _draw(self, scores: Tensor, counters: Tensor, first_draft_position: int = 0) -> Tensor:
        options = self._options
        return self._kernels.draw(
            scores, options.seeds, counters, options.noisy, first_draft_position
        )
