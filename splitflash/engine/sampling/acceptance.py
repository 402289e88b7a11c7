"""Follows the drafter's confidence through a step, to give each request its own draft length."""

from torch import Tensor

from splitflash.engine.plan import DraftLength

_PRIOR_CONFIDENCE = 0.7  # of a draft that has yet to be made


class AcceptanceEstimate:
    """Tracks, for each request, the probability that all its drafts so far are accepted."""

    def __init__(self, length: DraftLength, num_requests: int) -> None:
        self._length = length
        self._probabilities = [1.0] * num_requests  # 0 for a request whose drafts have ended
        self.draft_lengths = [0] * num_requests  # how many of each one's drafts are verified
        self.expected_accepted = 0.0  # drafts, as a mean over the requests

    def add_draft(self, confidence: Tensor) -> bool:
        """Take the confidence in each sequence's next draft, and return whether any is verified."""
        num_requests = len(self._probabilities)
        # The padding's confidence comes last, and is left out.
        for index, next_draft in enumerate(confidence.tolist()[:num_requests]):
            probability = self._probabilities[index] * next_draft
            if probability >= self._length.verify_threshold:  # NaN ends the drafts too
                self._probabilities[index] = probability
                self.draft_lengths[index] += 1
            else:
                self._probabilities[index] = 0.0
        self.expected_accepted += sum(self._probabilities) / num_requests
        return any(self._probabilities)

    @property
    def is_another_pass_worthwhile(self) -> bool:
        """Whether the drafter should run again. It runs for all requests, though few may gain."""
        gains = [
            max(probability * _PRIOR_CONFIDENCE - self._length.verify_threshold, 0)
            for probability in self._probabilities
        ]
        return sum(gains) >= self._length.continue_threshold * len(gains)
