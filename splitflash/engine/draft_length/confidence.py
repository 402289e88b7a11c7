"""Ends each step's drafts where the drafter's own confidence says that one more would not pay."""

from splitflash.engine.draft_length.base import (
    STEP_DECAY,
    batch_size_bucket,
    mean_tokens_per_request,
    prior_draft_cost,
)
from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import DraftLength

_PRIOR_CONFIDENCE = 0.7  # of a draft that follows a likely one
_CALIBRATION_DRIFT = 0.05


class ConfidencePolicy:
    """Sets the thresholds for a drafter that gives each draft's probability of being accepted.

    A draft pays if that probability is above the tokens that its time would yield in a further
    step. A draft that has been made already costs only its verification.
    """

    def __init__(self, max_draft_tokens: int) -> None:
        self._max_draft_tokens = max_draft_tokens
        # The ratio of these two decaying sums calibrates the drafter's confidence.
        self._num_expected = 5.0
        self._num_accepted = 5.0
        self._cost_models: dict[int, _CostModel] = {}  # by bucket of batch size

    def choose(self, batch_size: int) -> DraftLength:
        overconfidence = self._num_expected / self._num_accepted
        verify_cost, drafting_cost = self._cost_model_at(batch_size).costs_in_tokens()
        next_draft_cost = (verify_cost + drafting_cost) / _PRIOR_CONFIDENCE
        return DraftLength(
            max_tokens=self._max_draft_tokens,
            verify_threshold=verify_cost * overconfidence,
            continue_threshold=min(next_draft_cost * overconfidence, 1),
        )

    def record(self, length: DraftLength, output: StepOutput, seconds: float | None) -> None:
        stats = output.draft_stats
        num_tokens = mean_tokens_per_request(output)
        # Both sums drift towards equal, so that a drafter that has been shut out is tried again.
        self._num_expected *= STEP_DECAY
        self._num_expected += stats.expected_accepted + _CALIBRATION_DRIFT
        self._num_accepted *= STEP_DECAY
        self._num_accepted += num_tokens - 1 + _CALIBRATION_DRIFT
        if seconds is None:
            return
        num_requests = len(output.decodes)
        self._cost_model_at(length.batch_size).record(
            num_drafts=output.decodes[0].num_draft_tokens,
            num_tokens=num_tokens,
            target_s=(seconds - stats.seconds) / num_requests,
            num_passes=stats.num_passes,
            drafter_s=stats.seconds / num_requests,
        )

    def _cost_model_at(self, batch_size: int) -> "_CostModel":
        bucket = batch_size_bucket(batch_size)
        if bucket not in self._cost_models:
            self._cost_models[bucket] = _CostModel(prior_draft_cost(batch_size))
        return self._cost_models[bucket]


class _CostModel:
    """Keeps running means for one request, and fits the target's time against the draft length."""

    def __init__(self, prior_cost: float) -> None:
        self._prior_cost = prior_cost
        self._weight = 0.0  # of the steps so far
        self._mean_drafts = 0.0
        self._mean_tokens = 0.0
        self._mean_target_s = 0.0
        self._mean_passes = 0.0
        self._mean_drafter_s = 0.0
        self._variance = 0.0  # of the number of drafts
        self._covariance = 0.0  # of that number and the target's time

    def record(
        self, num_drafts: int, num_tokens: float, target_s: float, num_passes: int, drafter_s: float
    ) -> None:
        extra_drafts = num_drafts - self._mean_drafts
        if self._weight:
            # More than twice the predicted time is a hiccup, which says nothing about drafts.
            predicted_s = self._mean_target_s + self._seconds_per_draft() * max(extra_drafts, 0)
            target_s = min(target_s, 2 * predicted_s)
        extra_s = target_s - self._mean_target_s

        self._weight = self._weight * STEP_DECAY + 1
        share = 1 / self._weight
        self._variance = (1 - share) * (self._variance + share * extra_drafts * extra_drafts)
        self._covariance = (1 - share) * (self._covariance + share * extra_drafts * extra_s)
        self._mean_drafts += share * extra_drafts
        self._mean_target_s += share * extra_s
        self._mean_tokens += share * (num_tokens - self._mean_tokens)
        self._mean_passes += share * (num_passes - self._mean_passes)
        self._mean_drafter_s += share * (drafter_s - self._mean_drafter_s)

    def costs_in_tokens(self) -> tuple[float, float]:
        """Return the time to verify one more draft, and to make one, as tokens at today's rate."""
        if not self._weight:
            return self._prior_cost, 0
        tokens_per_s = self._mean_tokens / (self._mean_target_s + self._mean_drafter_s)
        seconds_per_pass = self._mean_drafter_s / self._mean_passes
        return self._seconds_per_draft() * tokens_per_s, seconds_per_pass * tokens_per_s

    def _seconds_per_draft(self) -> float:
        """Return the fitted slope. The prior weighs as much as 20 steps that are a draft apart."""
        evidence = self._weight / 20
        prior = self._prior_cost * self._mean_target_s
        slope = (evidence * self._covariance + prior) / (evidence * self._variance + 1)
        return max(slope, prior / 20)
