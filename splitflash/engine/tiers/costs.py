"""Says whether loading pages is faster than computing them, by the rates measured so far."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from splitflash.engine.plan import StepPlan
from splitflash.messages import TierName

_DECAY = 0.8  # of the earlier measurements' weight, with each new one
# A tier that is not used is not measured either. So it gets another try after this long.
_LOAD_RATE_LIFETIME_S = 30.0


@dataclass
class _Cost:
    """Averages seconds for each unit of work. Large measurements count for more than small."""

    seconds: float = 0.0
    num_units: float = 0.0

    def record(self, num_units: int, seconds: float) -> None:
        self.seconds = self.seconds * _DECAY + seconds
        self.num_units = self.num_units * _DECAY + num_units

    def seconds_for(self, num_units: int) -> float:
        return num_units * self.seconds / self.num_units


class TierCosts:
    """Favours loading until both ways are measured, as is the case after a restart."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._per_token = _Cost()
        self._per_byte: dict[TierName, _Cost] = {}
        self._measured_at: dict[TierName, float] = {}

    def record_step(self, plan: StepPlan, seconds: float) -> None:
        """Learn from a step that has computed prompts."""
        num_tokens = sum(len(chunk.token_ids) for chunk in plan.chunks)
        num_tokens += len(plan.decodes) * (1 + plan.draft_length.max_tokens)
        self._per_token.record(num_tokens, seconds)

    def record_load(self, tier: TierName, num_bytes: int, seconds: float) -> None:
        if not self._is_measured(tier):
            self._per_byte[tier] = _Cost()
        self._per_byte[tier].record(num_bytes, seconds)
        self._measured_at[tier] = self._clock()

    def is_worth_loading(self, num_bytes: Mapping[TierName, int], num_saved_tokens: int) -> bool:
        if not self._per_token.num_units:
            return True
        measured_tiers = filter(self._is_measured, num_bytes)
        load_s = sum(self._per_byte[tier].seconds_for(num_bytes[tier]) for tier in measured_tiers)
        return load_s < self._per_token.seconds_for(num_saved_tokens)

    def _is_measured(self, tier: TierName) -> bool:
        measured_at = self._measured_at.get(tier)
        return measured_at is not None and self._clock() - measured_at < _LOAD_RATE_LIFETIME_S
