"""Steps of blocks alone, each as one graph: draft, verify, accept and commit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from torch import Tensor

from splitflash.engine.runner.device import Accelerator
from splitflash.engine.sampling.sampler import Options
from splitflash.engine.spec import EngineSpec
from splitflash.messages import SamplingOptions

T = TypeVar("T")
Shape = tuple[int, int]
"""Blocks, padding included, and the drafts of each."""


def graph_shapes(spec: EngineSpec) -> list[Shape]:
    """All that the scheduler can plan, the largest first."""
    limits = spec.limits
    shapes = [
        (bucket, width)
        for width in range(
            0 if spec.adaptive else limits.max_draft_tokens, limits.max_draft_tokens + 1
        )
        for bucket in limits.buckets
        if bucket <= limits.bucket(limits.most_blocks(width))
    ]
    return sorted(shapes, key=lambda shape: shape[0] * (shape[1] + 1), reverse=True)


class Graphs(Generic[T]):
    """All read their slots and options from one set of tensors. They are captured on padding."""

    def __init__(
        self,
        device: Accelerator,
        step: Callable[[Tensor, Options, int], T],
        shapes: Sequence[Shape],
        padding_slot: int,
    ) -> None:
        most, self._device = max(blocks for blocks, _ in shapes), device
        self._batch: tuple[list[int], list[SamplingOptions]] = (
            [padding_slot] * most,
            [SamplingOptions()] * most,
        )
        self._inputs = self._upload()
        steps = []
        for blocks, width in shapes:
            slots, *options = (tensor[:blocks] for tensor in self._inputs)
            steps.append(partial(step, slots, Options(*options), width))
        self._replays = dict(zip(shapes, device.capture(steps), strict=True))

    def __len__(self) -> int:
        return len(self._replays)

    def replay(self, slots: list[int], samplings: list[SamplingOptions], width: int) -> T:
        if (slots, samplings) != self._batch:  # most steps have the batch of the one before
            self._batch = slots, samplings
            # In the stream's order, so the step in flight has read them by then.
            for fixed, new in zip(self._inputs, self._upload(), strict=True):
                fixed[: len(slots)].copy_(new)
        return self._replays[len(slots), width]()

    def _upload(self) -> list[Tensor]:
        slots, samplings = self._batch
        options = Options.of(samplings, self._device)
        return [self._device.upload(slots), *(column for column in options if column is not None)]
