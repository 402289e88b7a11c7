"""Learns from the steps so far what one more draft costs, to verify and to make."""

from splitflash.engine.draft_length.base import (
    STEP_DECAY,
    batch_size_bucket,
    mean_tokens_per_request,
    prior_draft_cost,
)
from splitflash.engine.outputs import StepOutput

_MIN_LATER_PASSES = 0.01  # in a mean step. With fewer, nothing is known of their cost.


class StepCosts:
    """Keeps a cost model for each size of batch."""

    def __init__(self) -> None:
        self._models: dict[int, CostModel] = {}  # by bucket of batch size

    def at(self, batch_size: int) -> "CostModel":
        bucket = batch_size_bucket(batch_size)
        if bucket not in self._models:
            self._models[bucket] = CostModel(prior_draft_cost(batch_size))
        return self._models[bucket]


class CostModel:
    """Keeps running means for one request, and fits the target's time against the draft length.

    A cost in tokens is what that time would yield in further steps, at today's rate. A draft pays
    if its probability of being accepted is above its cost.
    """

    def __init__(self, prior_cost: float) -> None:
        self._prior_cost = prior_cost
        self._weight = 0.0  # of the steps so far
        self._mean_drafts = 0.0
        self._mean_tokens = 0.0
        self._mean_target_s = 0.0
        self._mean_drafter_s = 0.0
        # The first pass runs in any case, and a block drafter does most of its work there.
        self._mean_later_passes = 0.0
        self._mean_later_passes_s = 0.0
        self._variance = 0.0  # of the number of drafts
        self._covariance = 0.0  # of that number and the target's time

    def record(self, output: StepOutput, seconds: float) -> None:
        """Learn from a step that had only decodes."""
        stats = output.draft_stats
        num_requests = len(output.decodes)
        num_drafts = sum(sampled.num_draft_tokens for sampled in output.decodes) / num_requests
        target_s = (seconds - stats.seconds) / num_requests
        if self._weight:
            # More than twice the predicted time is a hiccup, which says nothing about drafts.
            target_s = min(target_s, 2 * self.target_seconds(max(num_drafts, self._mean_drafts)))
        extra_drafts = num_drafts - self._mean_drafts
        extra_s = target_s - self._mean_target_s

        self._weight = self._weight * STEP_DECAY + 1
        share = 1 / self._weight
        self._variance = (1 - share) * (self._variance + share * extra_drafts * extra_drafts)
        self._covariance = (1 - share) * (self._covariance + share * extra_drafts * extra_s)
        self._mean_drafts += share * extra_drafts
        self._mean_target_s += share * extra_s
        self._mean_tokens += share * (mean_tokens_per_request(output) - self._mean_tokens)
        self._mean_drafter_s += share * (stats.seconds / num_requests - self._mean_drafter_s)

        num_later_passes = max(stats.num_passes - 1, 0)
        later_passes_s = stats.later_passes_s / num_requests
        self._mean_later_passes += share * (num_later_passes - self._mean_later_passes)
        self._mean_later_passes_s += share * (later_passes_s - self._mean_later_passes_s)

    def target_seconds(self, num_drafts: float) -> float:
        """Predict the target's time for a request with so many drafts."""
        seconds_per_draft = self._seconds_per_draft()
        predicted_s = self._mean_target_s + seconds_per_draft * (num_drafts - self._mean_drafts)
        return max(predicted_s, seconds_per_draft)

    def verify_cost_in_tokens(self) -> float:
        """Return what it costs to verify one more draft."""
        if not self._weight:
            return self._prior_cost
        return self._seconds_per_draft() * self._tokens_per_second()

    def first_pass_cost_in_tokens(self) -> float:
        """Return what the drafter's first pass costs each request."""
        if not self._weight:
            return 0.0
        return (self._mean_drafter_s - self._mean_later_passes_s) * self._tokens_per_second()

    def pass_cost_in_tokens(self) -> float:
        """Return what one more pass of the drafter costs each request."""
        if self._mean_later_passes < _MIN_LATER_PASSES:
            return 0.0
        return self._mean_later_passes_s / self._mean_later_passes * self._tokens_per_second()

    def _tokens_per_second(self) -> float:
        return self._mean_tokens / (self._mean_target_s + self._mean_drafter_s)

    def _seconds_per_draft(self) -> float:
        """Return the fitted slope. The prior weighs as much as 20 steps that are a draft apart."""
        evidence = self._weight / 20
        plain_step_s = self._mean_target_s / (1 + self._prior_cost * self._mean_drafts)
        prior = self._prior_cost * plain_step_s
        slope = (evidence * self._covariance + prior) / (evidence * self._variance + 1)
        return max(slope, prior / 20)
