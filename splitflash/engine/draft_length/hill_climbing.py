"""Finds the best draft length by trying its neighbours. It works for any drafter and device."""

from collections import defaultdict, deque
from statistics import median

from splitflash.engine.draft_length.base import batch_size_bucket
from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import DraftLength

_NUM_TIMINGS_KEPT = 7
_STEPS_BETWEEN_EXPLORATIONS = 24
_ACCEPTANCE_DECAY = 0.998  # what is left of an observation's weight after one more


class HillClimbingPolicy:
    """Climbs to the draft length with the most tokens a second, for each size of batch."""

    def __init__(self, max_draft_tokens: int) -> None:
        self._max_draft_tokens = max_draft_tokens
        self._num_steps = 0
        # For each draft position: how often all drafts before it were accepted, and how often it
        # was then accepted too. They start at an acceptance rate of one half.
        self._num_reached = [2.0] * max_draft_tokens
        self._num_accepted = [1.0] * max_draft_tokens
        # Recent seconds for each request, by bucket of batch size and then by draft length.
        self._timings: defaultdict[int, dict[int, deque[float]]] = defaultdict(dict)

    def choose(self, batch_size: int) -> DraftLength:
        timings = self._timings[batch_size_bucket(batch_size)]
        if not timings:
            return DraftLength(min(2, self._max_draft_tokens))

        best = max(timings, key=lambda k: self._expected_tokens(k) / median(timings[k]))
        neighbours = [k for k in (best + 1, best - 1) if 1 <= k <= self._max_draft_tokens]
        for neighbour in neighbours:
            if neighbour not in timings:
                return DraftLength(neighbour)

        self._num_steps += 1
        num_explorations, steps_since = divmod(self._num_steps, _STEPS_BETWEEN_EXPLORATIONS)
        if neighbours and steps_since == 0:
            return DraftLength(neighbours[num_explorations % len(neighbours)])
        return DraftLength(best)

    def record(self, length: DraftLength, output: StepOutput, seconds: float | None) -> None:
        num_draft_tokens = output.decodes[0].num_draft_tokens
        for sampled in output.decodes:
            num_accepted = len(sampled.token_ids) - 1
            for position in range(min(num_accepted + 1, num_draft_tokens)):
                self._num_reached[position] *= _ACCEPTANCE_DECAY
                self._num_reached[position] += 1
                self._num_accepted[position] *= _ACCEPTANCE_DECAY
                if position < num_accepted:
                    self._num_accepted[position] += 1
        if seconds is not None:
            timings = self._timings[batch_size_bucket(length.batch_size)]
            recent = timings.setdefault(num_draft_tokens, deque(maxlen=_NUM_TIMINGS_KEPT))
            recent.append(seconds / len(output.decodes))

    def _expected_tokens(self, num_draft_tokens: int) -> float:
        expected = 1.0  # the target's own token
        all_accepted = 1.0  # the probability that every draft so far is accepted
        for position in range(num_draft_tokens):
            all_accepted *= self._num_accepted[position] / self._num_reached[position]
            expected += all_accepted
        return expected
