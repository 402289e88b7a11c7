"""Shortens a causal draft block to the positions that pay for their part of the drafter's pass."""

from splitflash.engine.draft_length.base import STEP_DECAY
from splitflash.engine.draft_length.costs import CostModel
from splitflash.engine.outputs import StepOutput

# A position that is not drafted is taken to gain this share of what the one before it does.
_GAIN_RATIO = 0.7
# The gains start as if so many steps had shown this much for the first position.
_PRIOR_STEPS = 4
_PRIOR_GAIN = 0.3
# Reading the drafter's weights takes about as long as computing so many rows with them.
_FIXED_COST_IN_ROWS = 12


class BlockLength:
    """Learns, at one batch size, what each draft position gains once its verification is paid."""

    def __init__(self, max_draft_tokens: int) -> None:
        # These are in tokens, for one request in one step.
        self._gains = [_PRIOR_GAIN * _GAIN_RATIO**index for index in range(max_draft_tokens)]
        self._weight = float(_PRIOR_STEPS)  # of the steps so far
        self._num_draft_tokens = max_draft_tokens

    def choose(self, batch_size: int, costs: CostModel) -> int:
        """Return how many positions the drafter should compute after each anchor."""
        num_rows = batch_size * (self._num_draft_tokens + 1) + _FIXED_COST_IN_ROWS
        position_cost = costs.first_pass_cost_in_tokens() * batch_size / num_rows
        num_paying = 1
        while num_paying < len(self._gains) and self._gains[num_paying] >= position_cost:
            num_paying += 1
        self._num_draft_tokens = num_paying
        return num_paying

    def record(self, num_drafted: int, output: StepOutput, costs: CostModel) -> None:
        """Learn from a step in which the drafter computed `num_drafted` positions."""
        verify_cost = costs.verify_cost_in_tokens()
        decodes = output.decodes
        self._weight = self._weight * STEP_DECAY + 1
        for index in range(len(self._gains)):
            if index < num_drafted:
                num_accepted = sum(len(sampled.token_ids) - 1 > index for sampled in decodes)
                num_verified = sum(sampled.num_draft_tokens > index for sampled in decodes)
                gain = (num_accepted - verify_cost * num_verified) / len(decodes)
            else:
                gain = self._gains[index - 1] * _GAIN_RATIO
            self._gains[index] += (gain - self._gains[index]) / self._weight
