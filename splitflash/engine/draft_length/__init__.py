"""Chooses how many draft tokens a step verifies, which is `speculative.adaptive`.

The choice rests on earlier steps and on the drafts before a position, never on that position's own
draft. So it cannot bias sampling.
"""

from splitflash.engine.draft_length.base import DraftLengthPolicy, FixedPolicy
from splitflash.engine.draft_length.confidence import ConfidencePolicy
from splitflash.engine.draft_length.hill_climbing import HillClimbingPolicy
from splitflash.engine.draft_length.pausing import PausingPolicy
from splitflash.engine.spec import EngineSpec


def make_draft_length_policy(spec: EngineSpec) -> DraftLengthPolicy:
    max_draft_tokens = spec.limits.max_draft_tokens
    if spec.drafter is None or not spec.adaptive or max_draft_tokens == 0:
        return FixedPolicy(max_draft_tokens)
    if spec.allows_draft_shortcuts:
        shortens_block = spec.drafter.can_shorten_block
        return PausingPolicy(ConfidencePolicy(max_draft_tokens, shortens_block=shortens_block))
    return PausingPolicy(HillClimbingPolicy(max_draft_tokens))
