"""Records a function's native calls once, and replays them on later inputs of the same shape.

Between two products, the weights have pushed Python out of the caches. A small step would spend a
tenth of its time getting from one op to the next.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from splitflash.kernels.base import Batch, Forward

_MAX_TOKENS = 32  # beyond this the gain is slight, and the intermediate results kept are large
_MAX_TAPES = 32
_BATCH_INPUTS = ("query_starts", "lengths", "first_visible", "slots", "positions", "rows")


@dataclass
class _Tape:
    """The calls hold bare addresses, so the tape keeps every tensor that they name."""

    x: Tensor
    cache: Tensor
    batch: Batch
    calls: list[tuple[Callable[..., None], tuple[Any, ...], Tensor]] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


class Recorder(threading.local):
    def __init__(self) -> None:
        self._tapes: OrderedDict[Hashable, _Tape] = OrderedDict()
        self._recording: _Tape | None = None

    def launch(self, op: Callable[..., None], out: Tensor, *arguments: Any) -> Tensor:
        op(*arguments)
        if self._recording:
            self._recording.calls.append((op, arguments, out))
        return out

    def run(self, forward: Forward, x: Tensor, cache: Tensor, batch: Batch) -> list[Tensor]:
        if len(x) > _MAX_TOKENS:
            return forward(x, cache, batch)
        key = (forward, x.shape, len(batch.slots), id(cache), id(batch.table))
        if (tape := self._tapes.get(key)) is None:
            return self._record(key, forward, x, cache, batch)
        self._tapes.move_to_end(key)
        tape.x.copy_(x)
        for name in _BATCH_INPUTS:
            getattr(tape.batch, name).copy_(getattr(batch, name))
        for op, arguments, _ in tape.calls:
            op(*arguments)
        return tape.outputs

    def _record(
        self, key: Hashable, forward: Forward, x: Tensor, cache: Tensor, batch: Batch
    ) -> list[Tensor]:
        own = replace(batch, **{name: getattr(batch, name).clone() for name in _BATCH_INPUTS})
        tape = self._recording = _Tape(x.clone(), cache, own)
        try:
            tape.outputs = forward(tape.x, cache, own)
        finally:
            self._recording = None
        self._tapes[key] = tape
        if len(self._tapes) > _MAX_TAPES:
            self._tapes.popitem(last=False)
        return tape.outputs
