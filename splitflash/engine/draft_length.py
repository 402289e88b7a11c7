"""Chooses how many drafts a step verifies.

The choice rests on earlier steps and on the drafts before a slot, never on that slot's own draft.
So it cannot bias sampling.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import median, median_low

from splitflash.engine.plan import DraftLength, Sampled

_TIMINGS_KEPT = 7
_EXPLORE_EVERY = 24  # steps
_MEMORY = 0.998  # what is left of an observed acceptance after one more
_STEP_MEMORY = 0.99  # and of a step's time
_USUAL_TOKENS = 1.5  # of a block with one draft
_USUAL_CONFIDENCE = 0.7  # of a guess that follows a likely draft
_TRIAL_COST = 0.005  # the share of time that may be lost on trying the choice that seems worse


def _size(blocks: int) -> int:
    """Batches that are within a fifth of each other share their timings."""
    return round(4 * math.log2(blocks))


def _usual_draft_cost(blocks: int) -> float:
    """As a share of a step, until steps of several widths have shown it."""
    return blocks / (blocks + 12)


class WidthOrNone:
    """Leaves the drafter out while plain steps yield more, and now and then tries the other way."""

    def __init__(self, policy: "ClimbingWidth | ConfidentWidth") -> None:
        self._policy = policy
        self._contests: dict[int, _Contest] = {}

    def choose(self, blocks: int) -> DraftLength:
        width = self._policy.choose(blocks) if self._contest(blocks).drafts() else DraftLength(0)
        return replace(width, chosen_for=blocks)

    def record(self, width: DraftLength, blocks: Sequence[Sampled], seconds: float | None) -> None:
        """`seconds` is None for a step that also did other work."""
        if width.most:
            self._policy.record(width.chosen_for, blocks, seconds)
        if seconds is not None:
            tokens = sum(len(block.tokens) for block in blocks) / len(blocks)
            contest = self._contest(width.chosen_for)
            contest.add(tokens if width.most else None, seconds / len(blocks))

    def _contest(self, blocks: int) -> "_Contest":
        usual_gain = _USUAL_TOKENS / (1 + _usual_draft_cost(blocks))
        return self._contests.setdefault(_size(blocks), _Contest(usual_gain))


class _Contest:
    """Costs are counted in recent plain steps, so that a machine's slow spells cancel out."""

    def __init__(self, gain: float) -> None:
        self._plain: deque[float] = deque(maxlen=3)
        self._steps, self._tokens, self._cost = 1.0, 1.5 * gain, 1.5  # of steps with drafts
        self._since_trial = math.inf

    def drafts(self) -> bool:
        gain = self._tokens / self._cost
        loss = 1 - min(gain, 1 / gain) if self._plain else 0
        self._since_trial += 1
        is_trial = self._since_trial > 3 + loss / _TRIAL_COST
        if is_trial:
            self._since_trial = 0
        return (gain >= 1) != is_trial

    def add(self, tokens: float | None, seconds: float) -> None:
        if tokens is None:
            self._plain.append(seconds)
        elif self._plain:
            most = 2 * self._cost / self._steps  # more than this is a hiccup
            self._cost += min(max(seconds / median_low(self._plain), 1), most)
            self._tokens += tokens
            self._steps += 1
        self._steps *= _STEP_MEMORY
        self._tokens *= _STEP_MEMORY
        self._cost *= _STEP_MEMORY


class ClimbingWidth:
    """Climbs to the width with the most tokens a second, for each size of batch."""

    def __init__(self, max_draft_tokens: int) -> None:
        self._max_drafts, self._steps = max_draft_tokens, 0
        # By slot of the block: how often it was reached, and how often then accepted.
        self._reached, self._accepted = [2.0] * max_draft_tokens, [1.0] * max_draft_tokens
        # Seconds for each block, by bucket of batch size and then by width.
        self._timings: defaultdict[int, dict[int, deque[float]]] = defaultdict(dict)

    def choose(self, blocks: int) -> DraftLength:
        timings = self._timings[_size(blocks)]
        if not timings:
            return DraftLength(min(2, self._max_drafts))
        best = max(timings, key=lambda width: self._expected_tokens(width) / median(timings[width]))
        neighbours = [width for width in (best + 1, best - 1) if 1 <= width <= self._max_drafts]
        if untried := [width for width in neighbours if width not in timings]:
            return DraftLength(untried[0])
        self._steps += 1
        turn, phase = divmod(self._steps, _EXPLORE_EVERY)
        return DraftLength(
            neighbours[turn % len(neighbours)] if neighbours and phase == 0 else best
        )

    def record(self, chosen_for: int, blocks: Sequence[Sampled], seconds: float | None) -> None:
        width = blocks[0].drafts
        for accepted in (len(block.tokens) - 1 for block in blocks):
            for slot in range(min(accepted + 1, width)):
                self._reached[slot] = self._reached[slot] * _MEMORY + 1
                self._accepted[slot] = self._accepted[slot] * _MEMORY + (slot < accepted)
        if seconds is not None:
            timings = self._timings[_size(chosen_for)]
            timings.setdefault(width, deque(maxlen=_TIMINGS_KEPT)).append(seconds / len(blocks))

    def _expected_tokens(self, width: int) -> float:
        expected = survival = 1.0
        for slot in range(width):
            survival *= self._accepted[slot] / self._reached[slot]
            expected += survival
        return expected


class ConfidentWidth:
    """For a drafter that knows each slot's chance. A block ends where one more would not pay.

    It pays if its chance is above the tokens that its time would yield in a further step. A guess
    that has been made costs only its verification.
    """

    def __init__(self, max_draft_tokens: int) -> None:
        self._max_drafts = max_draft_tokens
        self._promised = self._kept = 5.0  # their ratio corrects the drafter's view of itself
        self._steps: dict[int, _RecentSteps] = {}

    def choose(self, blocks: int) -> DraftLength:
        boast = self._promised / self._kept
        verifying, guessing = self._steps_of(blocks).costs_in_tokens()
        next_draft = (verifying + guessing) / _USUAL_CONFIDENCE
        return DraftLength(self._max_drafts, verifying * boast, min(next_draft * boast, 1))

    def record(self, chosen_for: int, blocks: Sequence[Sampled], seconds: float | None) -> None:
        tokens = sum(len(block.tokens) for block in blocks) / len(blocks)
        # Both drift back to equal, so that a drafter that has been shut out is tried again.
        self._promised = self._promised * _STEP_MEMORY + blocks[0].drafting.promised + 0.05
        self._kept = self._kept * _STEP_MEMORY + tokens - 1 + 0.05
        if seconds is not None:
            drafting, count = blocks[0].drafting, len(blocks)
            steps = self._steps_of(chosen_for)
            steps.add(blocks[0].drafts, tokens, (seconds - drafting.seconds) / count)
            steps.add_drafting(drafting.guesses, drafting.seconds / count)

    def _steps_of(self, blocks: int) -> "_RecentSteps":
        return self._steps.setdefault(_size(blocks), _RecentSteps(_usual_draft_cost(blocks)))


class _RecentSteps:
    """Running means for one block, and the line through the target's time against width."""

    def __init__(self, usual_cost: float) -> None:
        self._usual_cost = usual_cost
        self._count = self._width = self._tokens = self._seconds = 0.0
        self._variance = self._covariance = self._guesses = self._drafting_s = 0.0

    def add(self, width: int, tokens: float, seconds: float) -> None:
        if self._count:  # a hiccup says nothing about widths
            seconds = min(
                seconds, 2 * (self._seconds + self._slope() * max(width - self._width, 0))
            )
        self._count = self._count * _STEP_MEMORY + 1
        share, wider, longer = 1 / self._count, width - self._width, seconds - self._seconds
        self._variance = (1 - share) * (self._variance + share * wider * wider)
        self._covariance = (1 - share) * (self._covariance + share * wider * longer)
        self._width += share * wider
        self._seconds += share * longer
        self._tokens += share * (tokens - self._tokens)

    def add_drafting(self, guesses: int, seconds: float) -> None:
        self._guesses += (guesses - self._guesses) / self._count
        self._drafting_s += (seconds - self._drafting_s) / self._count

    def costs_in_tokens(self) -> tuple[float, float]:
        """What the time to verify one more draft yields at the present rate, and to guess one."""
        if not self._count:
            return self._usual_cost, 0
        rate = self._tokens / (self._seconds + self._drafting_s)
        return self._slope() * rate, self._drafting_s / self._guesses * rate

    def _slope(self) -> float:
        evidence = self._count / 20  # the usual cost weighs as much as 20 steps a width apart
        usual = self._usual_cost * self._seconds
        slope = (evidence * self._covariance + usual) / (evidence * self._variance + 1)
        return max(slope, usual / 20)
