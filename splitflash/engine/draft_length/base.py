"""The interface of a draft-length policy, and what the adaptive ones share."""

import math
from typing import Protocol

from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import DraftLength

STEP_DECAY = 0.99  # what is left of a measurement's weight after one more step


class DraftLengthPolicy(Protocol):
    def choose(self, batch_size: int) -> DraftLength:
        """Return the draft length for a step in which so many requests are ready to decode."""

    def record(self, length: DraftLength, output: StepOutput, seconds: float | None) -> None:
        """Learn from a step that had decodes. `seconds` is None if it also had prefill chunks."""


class FixedPolicy:
    """Always verifies K drafts."""

    def __init__(self, num_draft_tokens: int) -> None:
        self._length = DraftLength(num_draft_tokens)

    def choose(self, batch_size: int) -> DraftLength:
        return self._length

    def record(self, length: DraftLength, output: StepOutput, seconds: float | None) -> None:
        """Do nothing, since there is nothing to learn."""


def batch_size_bucket(batch_size: int) -> int:
    """Return a key that is the same for batch sizes within about a fifth of each other."""
    return round(4 * math.log2(batch_size))


def prior_draft_cost(batch_size: int) -> float:
    """Estimate the share of a step's time that one more draft costs, before any is measured."""
    return batch_size / (batch_size + 12)


def mean_tokens_per_request(output: StepOutput) -> float:
    return sum(len(sampled.token_ids) for sampled in output.decodes) / len(output.decodes)
