"""Holds what was measured, as the costs that the simulation charges."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

_MIN_STEPS_PER_POINT = 3


class TimedPrompt(NamedTuple):
    """Records one prompt that had its workers to itself."""

    num_tokens: int
    prefill_s: float  # in steps
    delay_s: float  # the rest of its time to the first token: messages, and the hand-off's end
    transfer_s: float = 0.0  # with a read in flight, whether prefill hid it or not
    num_bytes: int = 0


class TimedStep(NamedTuple):
    """Records one step that had only decodes."""

    batch_size: int
    seconds: float
    num_draft_tokens: int  # of all requests together
    # What it yielded for each request. The last step of an answer is cut short, and is left out.
    token_counts: list[int]


@dataclass(frozen=True)
class PrefillCost:
    """Gives the time of a step with chunks: a fixed part, the matrices, and attention."""

    step_s: float
    token_s: float
    pair_s: float  # for each token, and each token that it attends to

    @classmethod
    def fit(cls, prompts: list[TimedPrompt], chunk_size: int) -> Self:
        """Return the costs with the least relative error, of those that have no negative part."""
        lengths = np.array([prompt.num_tokens for prompt in prompts], dtype=float)
        seconds = np.array([prompt.prefill_s for prompt in prompts])
        work = np.stack([np.ceil(lengths / chunk_size), lengths, lengths**2 / 2], axis=1)
        work /= seconds[:, None]  # a perfect fit now gives 1 for each prompt

        fits = []
        for is_used in itertools.product([1, 0], repeat=3):
            costs = np.linalg.lstsq(work * is_used, np.ones(len(work)), rcond=None)[0] * is_used
            if (costs >= 0).all():
                fits.append(costs)
        best = min(fits, key=lambda costs: np.square(work @ costs - 1).sum())
        return cls(*best.tolist())

    def chunk_s(self, start: int, num_tokens: int) -> float:
        """Return what a chunk adds to `step_s`."""
        return num_tokens * (self.token_s + self.pair_s * (start + num_tokens / 2))


@dataclass(frozen=True)
class PromptPath:
    """Gives the costs of one way to a first token: on an aggregated worker, or by a hand-off."""

    prefill: PrefillCost
    # The delay is interpolated between these prompt lengths.
    lengths: list[int]
    delays_s: list[float]
    transfer_s_per_token: float
    bytes_per_token: float

    @classmethod
    def fit(cls, prompts: list[TimedPrompt], chunk_size: int) -> Self:
        lengths = sorted({prompt.num_tokens for prompt in prompts})
        delays_s = [
            float(np.median([each.delay_s for each in prompts if each.num_tokens == length]))
            for length in lengths
        ]
        # A prompt whose first token is its last moves no page.
        num_moved = max(1, sum(prompt.num_tokens for prompt in prompts if prompt.num_bytes))
        return cls(
            prefill=PrefillCost.fit(prompts, chunk_size),
            lengths=lengths,
            delays_s=delays_s,
            transfer_s_per_token=sum(prompt.transfer_s for prompt in prompts) / num_moved,
            bytes_per_token=sum(prompt.num_bytes for prompt in prompts) / num_moved,
        )

    def delay_s(self, num_tokens: int) -> float:
        return float(np.interp(num_tokens, self.lengths, self.delays_s))


class DecodeStep(NamedTuple):
    """Describes the mean step at one batch size, with the workload's own contexts and drafts."""

    batch_size: float
    seconds: float
    tokens_per_request: float  # the acceptance length
    drafts_per_request: float


@dataclass(frozen=True)
class DecodeCost:
    """Gives the step at any batch size, from those that were measured."""

    points: list[DecodeStep]  # by batch size

    @classmethod
    def fit(cls, steps: list[TimedStep]) -> Self:
        """Average the steps whose batch sizes round up to the same power of two."""
        by_power = defaultdict(list)
        for step in steps:
            by_power[(step.batch_size - 1).bit_length()].append(step)
        groups = [by_power[power] for power in sorted(by_power)]
        large_groups = [group for group in groups if len(group) >= _MIN_STEPS_PER_POINT]
        return cls([_mean_step(group) for group in large_groups or groups])

    def at(self, batch_size: int) -> DecodeStep:
        """Interpolate. Past the largest batch, the time goes on growing at its mean slope."""
        sizes, *columns = zip(*self.points, strict=True)
        seconds, tokens, drafts = (float(np.interp(batch_size, sizes, each)) for each in columns)
        first, last = self.points[0], self.points[-1]
        if batch_size > last.batch_size:
            slope = last.seconds / last.batch_size
            if last is not first:
                slope = (last.seconds - first.seconds) / (last.batch_size - first.batch_size)
            seconds += max(slope, 0) * (batch_size - last.batch_size)
        return DecodeStep(batch_size, seconds, tokens, drafts)


def _mean_step(steps: list[TimedStep]) -> DecodeStep:
    num_items = sum(step.batch_size for step in steps)
    token_counts = [count for step in steps for count in step.token_counts]
    return DecodeStep(
        batch_size=num_items / len(steps),
        seconds=sum(step.seconds for step in steps) / len(steps),
        tokens_per_request=float(np.mean(token_counts or [1])),
        drafts_per_request=sum(step.num_draft_tokens for step in steps) / num_items,
    )


@dataclass(frozen=True)
class RouterCost:
    """Gives the router's processor time. It is one Python process, and so has about one core."""

    request_s: float  # which also delays the first token
    chunk_s: float


@dataclass(frozen=True)
class Traffic:
    """Gives the sizes of requests. A prompt's length and its answer's are drawn independently."""

    prompt_lens: list[int]
    answer_lens: list[int]
    num_cached_tokens: int  # a prompt's usual prefix hit, such as a shared system prompt

    @property
    def mean_total_len(self) -> int:
        return round(np.mean(self.prompt_lens) + np.mean(self.answer_lens))


@dataclass(frozen=True)
class Profile:
    """Holds all that was measured. The field names are also keys of the JSON file."""

    traffic: Traffic
    local: PromptPath
    handoff: PromptPath | None  # None if no prefill worker was measured
    decode: DecodeCost
    decode_after_handoff: DecodeCost  # it differs only if the prompt's draft KV stays behind
    router: RouterCost
