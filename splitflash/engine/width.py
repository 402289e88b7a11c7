"""Chooses how many drafts a step verifies.

The choice rests on earlier steps alone, never on this step's drafts, so it cannot bias sampling.
"""

from collections import defaultdict, deque
from statistics import median

_TIMINGS_KEPT = 7
_EXPLORE_EVERY = 24  # steps
_MEMORY = 0.998  # what is left of an observed acceptance after one more


class AdaptiveWidth:
    """Climbs to the width with the most tokens a second, for each size of batch."""

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts, self._steps = max_drafts, 0
        # By slot of the block: how often it was reached, and how often then accepted.
        self._reached, self._accepted = [2.0] * max_drafts, [1.0] * max_drafts
        # Seconds for each block, by bucket of batch size and then by width.
        self._timings: defaultdict[int, dict[int, deque[float]]] = defaultdict(dict)

    def choose(self, blocks: int) -> int:
        timings = self._timings[blocks.bit_length()]
        if not timings:
            return min(2, self._max_drafts)
        best = max(timings, key=lambda width: self._expected_tokens(width) / median(timings[width]))
        neighbours = [width for width in (best + 1, best - 1) if 1 <= width <= self._max_drafts]
        if untried := [width for width in neighbours if width not in timings]:
            return untried[0]
        self._steps += 1
        turn, phase = divmod(self._steps, _EXPLORE_EVERY)
        return neighbours[turn % len(neighbours)] if neighbours and phase == 0 else best

    def record_acceptance(self, width: int, accepted: int) -> None:
        for slot in range(min(accepted + 1, width)):
            self._reached[slot] = self._reached[slot] * _MEMORY + 1
            self._accepted[slot] = self._accepted[slot] * _MEMORY + (slot < accepted)

    def record_time(self, width: int, blocks: int, seconds: float) -> None:
        timings = self._timings[blocks.bit_length()]
        timings.setdefault(width, deque(maxlen=_TIMINGS_KEPT)).append(seconds / blocks)

    def _expected_tokens(self, width: int) -> float:
        expected = survival = 1.0
        for slot in range(width):
            survival *= self._accepted[slot] / self._reached[slot]
            expected += survival
        return expected
