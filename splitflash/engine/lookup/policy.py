"""Decides which requests get lookup drafts in a step, and how many."""

from collections.abc import Sequence
from dataclasses import replace

from splitflash.engine.draft_length.costs import StepCosts
from splitflash.engine.lookup.matcher import MAX_MATCH_LENGTH, ContextMatcher, Prediction
from splitflash.engine.outputs import StepOutput
from splitflash.engine.plan import DraftLength, StepPlan
from splitflash.engine.request import Request
from splitflash.engine.spec import EngineSpec

Lookups = dict[Request, tuple[int, ...]]
"""Holds the draft tokens of each request that gets lookups in a step."""

# After a shorter match than this, a trained drafter is right more often than a lookup.
_MIN_MATCH_BESIDE_DRAFTER = 8
_MIN_FIXED_MATCH = 2  # without `adaptive`, nothing else keeps poor drafts out

_PRIOR_WEIGHT = 8  # a hit rate starts as if it had been seen in so many predictions
_MAX_WEIGHT = 200  # and follows about so many of the latest


class LookupPolicy:
    """Gives each request as many lookups as pay, by the length of its match and the step's costs.

    Without `adaptive`, every match that is long enough gets the most lookups.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self._max_tokens = spec.limits.max_lookup_tokens
        self._is_adaptive = spec.adaptive
        # A step with lookups is no graph, and has no other step in flight beside it.
        self._loses_fast_paths = spec.fast_paths.graphs or spec.limits.steps_in_flight > 1
        self._costs = StepCosts()
        # A sampled answer strays from its match more often than a greedy one.
        self._greedy_hit_rates = _HitRates()
        self._sampled_hit_rates = _HitRates()

    def choose(self, requests: Sequence[Request], draft_length: DraftLength) -> Lookups:
        """Return the lookups of these requests. The others get `draft_length` from the drafter."""
        min_match_length = 1 if self._is_adaptive else _MIN_FIXED_MATCH
        if draft_length.max_tokens:
            min_match_length = _MIN_MATCH_BESIDE_DRAFTER
        threshold = self._costs.at(len(requests)).verify_cost_in_tokens()

        lookups = {}
        expected_accepted = 0.0
        for request in requests:
            matcher = self._catch_up(request)
            if matcher.match_length < min_match_length:
                continue
            num_tokens = self._max_tokens
            if self._is_adaptive:
                chances = self._hit_rates_of(request).chances(matcher.match_length, num_tokens)
                paying = [chance for chance in chances if chance >= threshold]
                num_tokens = len(paying)
                expected_accepted += sum(paying)
            if num_tokens:
                lookups[request] = matcher.continuation(num_tokens)

        if self._is_adaptive and self._loses_fast_paths:
            # The whole batch would pay for that, so the lookups have to double the step's yield.
            usual_yield = len(requests) * (1 + draft_length.max_tokens / 2)
            if expected_accepted < usual_yield:
                return {}
        return lookups

    def record(self, output: StepOutput, seconds: float | None) -> None:
        """Learn from a step that had decodes. `seconds` is None if it also had prefill chunks."""
        if seconds is not None:
            self._costs.at(len(output.decodes)).record(output, seconds)

    def without_lookups(
        self, plan: StepPlan, output: StepOutput, seconds: float | None
    ) -> tuple[StepOutput, float | None]:
        """Return the part of a recorded step that had no lookups, and its share of the time.

        The drafter's policy learns from that alone, or it would get the credit for the lookups.
        """
        items = zip(plan.decodes, output.decodes, strict=True)
        others = [sampled for item, sampled in items if not item.lookup_token_ids]
        if seconds is not None and len(others) < len(output.decodes):
            costs = self._costs.at(len(output.decodes))
            others_s = sum(costs.target_seconds(each.num_draft_tokens) for each in others)
            all_s = sum(costs.target_seconds(each.num_draft_tokens) for each in output.decodes)
            drafter_s = output.draft_stats.seconds
            seconds = drafter_s + (seconds - drafter_s) * others_s / all_s
        return replace(output, decodes=others), seconds

    def _catch_up(self, request: Request) -> ContextMatcher:
        """Bring a request's matcher up to date. Each new token teaches, drafted or not."""
        if request.matcher is None:
            request.matcher = ContextMatcher(request.token_ids)
        for prediction in request.matcher.catch_up(request.token_ids):
            self._hit_rates_of(request).record(prediction)
        return request.matcher

    def _hit_rates_of(self, request: Request) -> "_HitRates":
        is_sampled = request.job.sampling.temperature > 0
        return self._sampled_hit_rates if is_sampled else self._greedy_hit_rates


class _HitRates:
    """Keeps, for each length of a match, how often it has foretold the next token."""

    def __init__(self) -> None:
        # These start at a third for a match of two tokens, and at nine in ten for one of eight.
        self._rates = [length**2 / (length**2 + 8) for length in range(MAX_MATCH_LENGTH + 1)]
        self._weights = [_PRIOR_WEIGHT] * len(self._rates)

    def record(self, prediction: Prediction) -> None:
        length = prediction.match_length
        self._weights[length] = min(self._weights[length] + 1, _MAX_WEIGHT)
        self._rates[length] += (prediction.was_right - self._rates[length]) / self._weights[length]

    def chances(self, match_length: int, num_tokens: int) -> list[float]:
        """Return each draft's probability of being accepted. Each lengthens the match by one."""
        chances = []
        chance = 1.0
        for length in range(match_length, match_length + num_tokens):
            chance *= self._rates[min(length, MAX_MATCH_LENGTH)]
            chances.append(chance)
        return chances
