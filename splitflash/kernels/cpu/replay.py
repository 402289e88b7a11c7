"""Records a function's native calls once, and replays them on later inputs of the same shape.

Between two products, the weights have pushed Python out of the caches. A small step would spend a
tenth of its time getting from one op to the next.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from torch import Tensor

from splitflash.kernels.base import AttentionMetadata, Caches, CacheView, Forward
from splitflash.kernels.cpu.fields import address, native

_MAX_TOKENS = 32  # beyond this the gain is slight, and the intermediate results kept are large
_MAX_TAPES, _MAX_BYTES = 128, 256 << 20
_BATCH_INPUTS = (
    "query_start_loc",
    "seq_lens",
    "first_visible",
    "request_slots",
    "positions",
    "slot_mapping",
)
_batch_inputs = attrgetter(*_BATCH_INPUTS)


@dataclass
class _Tape:
    """The ops hold bare addresses, so the tape keeps every tensor that they name."""

    inputs: list[Tensor]
    caches: Caches
    kept: list[Tensor] = field(default_factory=list)
    bytes: int = 0  # of those
    ops: object = field(default_factory=lambda: native.new_tape())
    outputs: list[Tensor] = field(default_factory=list)


class Recorder(threading.local):
    def __init__(self, runtime: object) -> None:
        self._runtime = runtime
        self._tapes: OrderedDict[Hashable, _Tape] = OrderedDict()
        self._recording: _Tape | None = None

    def launch(self, op: Callable[..., None], out: Tensor, *arguments: Any) -> Tensor:
        tape = self._recording
        op(self._runtime, tape and tape.ops, *arguments)
        if tape:
            tape.kept.append(out)
            tape.bytes += out.nbytes
        return out

    def run(self, forward: Forward, caches: Caches, inputs: Sequence[Tensor]) -> list[Tensor]:
        batches = _distinct_metadata(caches)
        tokens = batches[0].positions.numel()
        if tokens > _MAX_TOKENS or self._recording:
            return forward(caches, *inputs)
        addresses = [(id(view.pages), id(view.metadata.block_table)) for view in caches.values()]
        key = (forward, tokens, batches[0].request_slots.numel(), *addresses)
        if (tape := self._tapes.get(key)) is None:
            return self._record(key, forward, caches, inputs)
        self._tapes.move_to_end(key)
        copies: list[int] = []
        for own, given in zip(tape.inputs, _step_inputs(inputs, batches), strict=True):
            copies += own.data_ptr(), address(given, own.dtype, *own.shape), own.nbytes
        native.replay(self._runtime, tape.ops, *copies)
        return tape.outputs

    def _record(
        self, key: Hashable, forward: Forward, caches: Caches, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        inputs = [x.clone() for x in inputs]
        clones = {
            id(batch): replace(batch, **{n: getattr(batch, n).clone() for n in _BATCH_INPUTS})
            for batch in _distinct_metadata(caches)
        }
        caches = {
            name: CacheView(view.pages, clones[id(view.metadata)]) for name, view in caches.items()
        }
        tape = self._recording = _Tape(_step_inputs(inputs, [*clones.values()]), caches)
        try:
            tape.outputs = forward(caches, *inputs)
        finally:
            self._recording = None
        self._tapes[key] = tape
        tapes = self._tapes
        while len(tapes) > _MAX_TAPES or sum(t.bytes for t in tapes.values()) > _MAX_BYTES:
            tapes.popitem(last=False)
        return tape.outputs


def _distinct_metadata(caches: Caches) -> list[AttentionMetadata]:
    return list({id(view.metadata): view.metadata for view in caches.values()}.values())


def _step_inputs(inputs: Sequence[Tensor], batches: list[AttentionMetadata]) -> list[Tensor]:
    return [*inputs, *(tensor for batch in batches for tensor in _batch_inputs(batch))]
