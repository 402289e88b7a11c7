"""Pauses drafting while plain decoding yields more tokens a second."""

import math
from collections import deque
from dataclasses import replace
from statistics import median_low

from splitflash.engine.draft_length.base import (
    STEP_DECAY,
    DraftLengthPolicy,
    batch_size_bucket,
    mean_tokens_per_request,
    prior_draft_cost,
)
from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import DraftLength

_PRIOR_TOKENS = 1.5  # that a step with one draft yields for a request
_EXPLORATION_COST = 0.005  # the share of time that may be lost on trying the way that seems worse


class PausingPolicy:
    """Follows another policy while drafts pay, and now and then tries the other way."""

    def __init__(self, policy: DraftLengthPolicy) -> None:
        self._policy = policy
        self._speedups: dict[int, _SpeedupEstimate] = {}  # by bucket of batch size

    def choose(self, batch_size: int) -> DraftLength:
        length = DraftLength(0)
        if self._speedup_at(batch_size).should_draft():
            length = self._policy.choose(batch_size)
        return replace(length, batch_size=batch_size)

    def record(self, length: DraftLength, output: StepOutput, seconds: float | None) -> None:
        if length.max_tokens:
            self._policy.record(length, output, seconds)
        if seconds is None:
            return
        speedup = self._speedup_at(length.batch_size)
        seconds_per_request = seconds / len(output.decodes)
        if length.max_tokens:
            speedup.record_drafted(mean_tokens_per_request(output), seconds_per_request)
        else:
            speedup.record_plain(seconds_per_request)

    def _speedup_at(self, batch_size: int) -> "_SpeedupEstimate":
        bucket = batch_size_bucket(batch_size)
        if bucket not in self._speedups:
            prior_speedup = _PRIOR_TOKENS / (1 + prior_draft_cost(batch_size))
            self._speedups[bucket] = _SpeedupEstimate(prior_speedup)
        return self._speedups[bucket]


class _SpeedupEstimate:
    """Estimates the speed of steps with drafts over that of plain steps, at one batch size.

    Costs are counted in recent plain steps, so that a machine's slow spells cancel out.
    """

    def __init__(self, prior_speedup: float) -> None:
        self._plain_seconds: deque[float] = deque(maxlen=3)
        # These are decaying sums over the steps with drafts. They start with one imagined step.
        self._num_steps = 1.0
        self._cost = 1.5
        self._num_tokens = self._cost * prior_speedup
        self._steps_since_exploring = math.inf

    def should_draft(self) -> bool:
        speedup = self._num_tokens / self._cost
        # The more one step of the worse way would lose, the more rarely it is tried.
        loss = 0.0
        if self._plain_seconds:
            loss = 1 - min(speedup, 1 / speedup)
        self._steps_since_exploring += 1
        drafts_pay = speedup >= 1
        if self._steps_since_exploring > 3 + loss / _EXPLORATION_COST:
            self._steps_since_exploring = 0
            return not drafts_pay
        return drafts_pay

    def record_plain(self, seconds: float) -> None:
        self._plain_seconds.append(seconds)
        self._decay()

    def record_drafted(self, num_tokens: float, seconds: float) -> None:
        if self._plain_seconds:
            cost = max(seconds / median_low(self._plain_seconds), 1)
            # More than twice the mean cost is a hiccup of the machine, and not the drafts' doing.
            self._cost += min(cost, 2 * self._cost / self._num_steps)
            self._num_tokens += num_tokens
            self._num_steps += 1
        self._decay()

    def _decay(self) -> None:
        self._num_steps *= STEP_DECAY
        self._num_tokens *= STEP_DECAY
        self._cost *= STEP_DECAY
