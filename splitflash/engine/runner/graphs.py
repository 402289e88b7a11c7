"""CUDA graphs. A step without prefill chunks is one graph: draft, forward, verify and commit.

In a short step with chunks, a graph holds the target's pass and the store of draft KV. The rest of
that step depends on which prompts end, and takes few launches.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from enum import Enum, auto
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from splitflash.engine.plan import PassShape
from splitflash.engine.runner.device import Accelerator
from splitflash.engine.runner.slots import BatchLayout, RequestSlots
from splitflash.engine.sampling.tensors import SamplingTensors
from splitflash.engine.spec import EngineSpec
from splitflash.messages import SamplingOptions

K = TypeVar("K")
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
    """Return every shape of a decode step that the scheduler can plan, the largest first."""
    limits = spec.limits
    if not limits.max_decode_tokens:
        return []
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
        self._replays = _capture_and_replay(device, steps)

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


class PrefillGraphs(Generic[T]):
    """Holds a graph of the target's pass for each padded shape.

    A graph reads its whole layout from the device, so it serves any lengths that add up to it.
    """

    def __init__(
        self,
        device: Accelerator,
        run_pass: Callable[[Tensor, Tensor, BatchLayout], T],
        shapes: Sequence[PassShape],
        request_slots: RequestSlots,
    ) -> None:
        """Capture `run_pass(token_ids, slots, layout)` on padding alone."""
        self._inputs = {}
        passes = {}
        for shape in sorted(shapes, key=astuple, reverse=True):
            token_ids = device.upload([0] * shape.num_tokens)
            slots = device.upload([request_slots.padding_slot] * shape.num_seqs)
            # The slots may hand out their layout again, so the graph overwrites only a copy.
            shared_layout = request_slots.layout_of((), shape.padding_lens(()))
            layout = BatchLayout(*map(Tensor.clone, shared_layout))
            self._inputs[shape] = (token_ids, slots, *layout)
            passes[shape] = partial(run_pass, token_ids, slots, layout)
        self._replays = _capture_and_replay(device, passes)

    def replay(self, token_ids: Tensor, slots: Tensor, layout: BatchLayout) -> T:
        """Run a pass that has been padded to one of the shapes."""
        shape = PassShape(len(token_ids), len(slots))
        inputs = (token_ids, slots, *layout)
        for graph_input, values in zip(self._inputs[shape], inputs, strict=True):
            graph_input.copy_(values)
        return self._replays[shape]()


def _capture_and_replay(
    device: Accelerator, steps: Mapping[K, Callable[[], T]]
) -> dict[K, Callable[[], T]]:
    """Capture the steps, and replay each once, while its inputs are still all padding.

    A graph's first launch also uploads it to the GPU. If a request paid for that, the policy that
    chooses the number of drafts would take the time for that shape's usual cost.
    """
    replays = device.capture(list(steps.values()))
    for replay in replays:
        replay()
    return dict(zip(steps, replays, strict=True))
