"""Ends each request's drafts where the drafter's confidence says that one more would not pay."""

from splitflash.engine.draft_length.base import STEP_DECAY, mean_tokens_per_request
from splitflash.engine.draft_length.costs import StepCosts
from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import DraftLength

_CALIBRATION_DRIFT = 0.05


class ConfidencePolicy:
    """Sets the thresholds for a drafter that gives each draft's probability of being accepted.

    They are the costs of a draft, in tokens. One that has been made costs only its verification.
    """

    def __init__(self, max_draft_tokens: int) -> None:
        self._max_draft_tokens = max_draft_tokens
        # The ratio of these two decaying sums calibrates the drafter's confidence.
        self._num_expected = 5.0
        self._num_accepted = 5.0
        self._costs = StepCosts()

    def choose(self, batch_size: int) -> DraftLength:
        overconfidence = self._num_expected / self._num_accepted
        costs = self._costs.at(batch_size)
        return DraftLength(
            max_tokens=self._max_draft_tokens,
            verify_threshold=costs.verify_cost_in_tokens() * overconfidence,
            continue_threshold=costs.pass_cost_in_tokens() * overconfidence,
        )

    def record(self, length: DraftLength, output: StepOutput, seconds: float | None) -> None:
        # Both sums drift towards equal, so that a drafter that has been shut out is tried again.
        self._num_expected *= STEP_DECAY
        self._num_expected += output.draft_stats.expected_accepted + _CALIBRATION_DRIFT
        self._num_accepted *= STEP_DECAY
        self._num_accepted += mean_tokens_per_request(output) - 1 + _CALIBRATION_DRIFT
        if seconds is not None:
            self._costs.at(length.batch_size).record(output, seconds)
