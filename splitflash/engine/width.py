"""Chooses how many drafts a step verifies.

The choice rests on earlier steps and on the drafts before a slot, never on that slot's own draft.
So it cannot bias sampling.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median

from splitflash.engine.plan import Sampled, Width

_TIMINGS_KEPT = 7
_EXPLORE_EVERY = 24  # steps
_MEMORY = 0.998  # what is left of an observed acceptance after one more
_STEP_MEMORY = 0.99  # and of a step's time
_USUAL_DRAFT_COST = 0.15  # as a share of a step, until steps of several widths have shown it


class AdaptiveWidth:
    """Climbs to the width with the most tokens a second, for each size of batch."""

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts, self._steps = max_drafts, 0
        # By slot of the block: how often it was reached, and how often then accepted.
        self._reached, self._accepted = [2.0] * max_drafts, [1.0] * max_drafts
        # Seconds for each block, by bucket of batch size and then by width.
        self._timings: defaultdict[int, dict[int, deque[float]]] = defaultdict(dict)

    def choose(self, blocks: int) -> Width:
        timings = self._timings[blocks.bit_length()]
        if not timings:
            return Width(min(2, self._max_drafts))
        best = max(timings, key=lambda width: self._expected_tokens(width) / median(timings[width]))
        neighbours = [width for width in (best + 1, best - 1) if 1 <= width <= self._max_drafts]
        if untried := [width for width in neighbours if width not in timings]:
            return Width(untried[0])
        self._steps += 1
        turn, phase = divmod(self._steps, _EXPLORE_EVERY)
        return Width(neighbours[turn % len(neighbours)] if neighbours and phase == 0 else best)

    def record(self, blocks: Sequence[Sampled], seconds: float | None) -> None:
        """`seconds` is None for a step that also did other work."""
        width = blocks[0].drafts
        for accepted in (len(block.tokens) - 1 for block in blocks):
            for slot in range(min(accepted + 1, width)):
                self._reached[slot] = self._reached[slot] * _MEMORY + 1
                self._accepted[slot] = self._accepted[slot] * _MEMORY + (slot < accepted)
        if seconds is not None:
            timings = self._timings[len(blocks).bit_length()]
            timings.setdefault(width, deque(maxlen=_TIMINGS_KEPT)).append(seconds / len(blocks))

    def _expected_tokens(self, width: int) -> float:
        expected = survival = 1.0
        for slot in range(width):
            survival *= self._accepted[slot] / self._reached[slot]
            expected += survival
        return expected


class ConfidentWidth:
    """For a drafter that knows each slot's chance. A block ends where one more would not pay.

    It pays if its chance is above the tokens that its time would yield in a further step.
    """

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self._promised = self._kept = 5.0  # their ratio corrects the drafter's view of itself
        self._steps: defaultdict[int, _RecentSteps] = defaultdict(_RecentSteps)

    def choose(self, blocks: int) -> Width:
        steps = self._steps[blocks.bit_length()]
        return Width(self._max_drafts, steps.tokens_per_draft() * self._promised / self._kept)

    def record(self, blocks: Sequence[Sampled], seconds: float | None) -> None:
        tokens = sum(len(block.tokens) for block in blocks) / len(blocks)
        # Both drift back to equal, so that a drafter that has been shut out is tried again.
        self._promised = self._promised * _STEP_MEMORY + blocks[0].promised + 0.05
        self._kept = self._kept * _STEP_MEMORY + tokens - 1 + 0.05
        if seconds is not None:
            steps = self._steps[len(blocks).bit_length()]
            steps.add(blocks[0].drafts, tokens, seconds / len(blocks))


class _RecentSteps:
    """Running means for one block, and the line through time against width."""

    def __init__(self) -> None:
        self._count = self._width = self._tokens = self._seconds = 0.0
        self._variance = self._covariance = 0.0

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

    def tokens_per_draft(self) -> float:
        """What the time of one more draft yields at the present rate."""
        return self._slope() * self._tokens / self._seconds if self._count else _USUAL_DRAFT_COST

    def _slope(self) -> float:
        evidence = self._count / 20  # the usual cost weighs as much as 20 steps a width apart
        usual = _USUAL_DRAFT_COST * self._seconds
        slope = (evidence * self._covariance + usual) / (evidence * self._variance + 1)
        return max(slope, usual / 20)
