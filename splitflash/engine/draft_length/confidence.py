"""Ends each request's drafts where the drafter's confidence says that one more would not pay."""

from collections import defaultdict

from splitflash.engine.draft_length.base import (
    STEP_DECAY,
    batch_size_bucket,
    mean_tokens_per_request,
)
from splitflash.engine.draft_length.block_length import BlockLength
from splitflash.engine.draft_length.costs import StepCosts
from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import DraftLength

_CALIBRATION_DRIFT = 0.05


class ConfidencePolicy:
    """Sets the thresholds for a drafter that gives each draft's probability of being accepted.

    They are the costs of a draft, in tokens. One that has been made costs only its verification.
    """

    def __init__(self, max_draft_tokens: int, *, shortens_block: bool = False) -> None:
        self._max_draft_tokens = max_draft_tokens
        self._shortens_block = shortens_block
        # These are by bucket of batch size.
        self._block_lengths: dict[int, BlockLength] = defaultdict(
            lambda: BlockLength(max_draft_tokens)
        )
        # The ratio of these two decaying sums calibrates the drafter's confidence.
        self._num_expected = 5.0
        self._num_accepted = 5.0
        self._costs = StepCosts()

    def choose(self, batch_size: int) -> DraftLength:
        overconfidence = self._num_expected / self._num_accepted
        costs = self._costs.at(batch_size)
        max_tokens = self._max_draft_tokens
        if self._shortens_block:
            # All of a block is computed before any confidence is known.
            block_length = self._block_lengths[batch_size_bucket(batch_size)]
            max_tokens = block_length.choose(batch_size, costs)
        return DraftLength(
            max_tokens=max_tokens,
            verify_threshold=costs.verify_cost_in_tokens() * overconfidence,
            continue_threshold=costs.pass_cost_in_tokens() * overconfidence,
        )

    def record(self, length: DraftLength, output: StepOutput, seconds: float | None) -> None:
        # Both sums drift towards equal, so that a drafter that has been shut out is tried again.
        self._num_expected *= STEP_DECAY
        self._num_expected += output.draft_stats.expected_accepted + _CALIBRATION_DRIFT
        self._num_accepted *= STEP_DECAY
        self._num_accepted += mean_tokens_per_request(output) - 1 + _CALIBRATION_DRIFT
        costs = self._costs.at(length.batch_size)
        if seconds is not None:
            costs.record(output, seconds)
        if self._shortens_block:
            block_length = self._block_lengths[batch_size_bucket(length.batch_size)]
            block_length.record(length.max_tokens, output, costs)
