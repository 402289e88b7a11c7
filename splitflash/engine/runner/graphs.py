"""CUDA graphs. A step without prefill chunks is one graph: draft, forward, verify and commit."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from splitflash.engine.runner.device import Accelerator
from splitflash.engine.sampling.tensors import SamplingTensors
from splitflash.engine.spec import EngineSpec
from splitflash.messages import SamplingOptions

T = TypeVar("T")


class GraphShape(NamedTuple):
    batch_size: int  # padding included
    num_draft_tokens: int

    @property
    def num_tokens(self) -> int:
        return self.batch_size * (self.num_draft_tokens + 1)


class GraphKind(Enum):
    """A batch in which some request has constraints or logprobs has graphs of its own.

    Its step is in two parts, so that grammars can give the masks for its drafts in between.
    """

    PLAIN_STEP = auto()
    CONSTRAINED_DRAFT = auto()  # a step without drafts has none
    CONSTRAINED_TARGET = auto()  # forward, verify and commit


def graph_shapes(spec: EngineSpec) -> list[GraphShape]:
    """Return every shape that the scheduler can plan, the largest first."""
    limits = spec.limits
    min_draft_tokens = 0 if spec.adaptive else limits.max_draft_tokens
    shapes = []
    for num_draft_tokens in range(min_draft_tokens, limits.max_draft_tokens + 1):
        max_batch_size = limits.padded_batch_size(limits.max_decodes(num_draft_tokens))
        for batch_size in limits.padded_batch_sizes:
            if batch_size <= max_batch_size:
                shapes.append(GraphShape(batch_size, num_draft_tokens))
    return sorted(shapes, key=lambda shape: shape.num_tokens, reverse=True)


class DecodeGraphs(Generic[T]):
    """Holds a graph of each kind for each shape. All read their inputs from one set of tensors."""

    def __init__(
        self,
        device: Accelerator,
        run_step: Callable[[GraphKind, Tensor, SamplingTensors, int], T],
        shapes: Sequence[GraphShape],
        padding_slot: int,
    ) -> None:
        """Capture `run_step(kind, slots, options, num_draft_tokens)` on padding alone."""
        self._device = device
        max_batch_size = max(shape.batch_size for shape in shapes)
        self._slots = [padding_slot] * max_batch_size
        self._options = [SamplingOptions()] * max_batch_size
        self._inputs = self._upload_inputs()
        steps = {}
        for shape in shapes:
            slots, *options = (tensor[: shape.batch_size] for tensor in self._inputs)
            inputs = (slots, SamplingTensors(*options), shape.num_draft_tokens)
            # A target's graph reads the results of the draft's graph that is captured just before.
            for kind in GraphKind:
                if shape.num_draft_tokens or kind is not GraphKind.CONSTRAINED_DRAFT:
                    steps[kind, shape] = partial(run_step, kind, *inputs)
        self._replays = dict(zip(steps, device.capture(list(steps.values())), strict=True))

    def replay(
        self,
        kind: GraphKind,
        slots: list[int],
        options: list[SamplingOptions],
        num_draft_tokens: int,
    ) -> T:
        # Most steps have the batch of the step before, and then nothing is uploaded.
        if slots != self._slots or options != self._options:
            self._slots = slots
            self._options = options
            # The copies are in stream order, so the step in flight has read its inputs by then.
            for graph_input, values in zip(self._inputs, self._upload_inputs(), strict=True):
                graph_input[: len(slots)].copy_(values)
        return self._replays[kind, GraphShape(len(slots), num_draft_tokens)]()

    def _upload_inputs(self) -> list[Tensor]:
        options = SamplingTensors.upload(self._options, self._device)
        return [self._device.upload(self._slots), *(x for x in options if x is not None)]
