"""Records a forward pass's native calls once, and replays them on later inputs of the same shape.

This is to the CPU what a CUDA graph is to a GPU. Each product pushes the Python interpreter out of
the processor's caches, so a small step would spend a tenth of its time between its ops.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splitflash.kernels.cpu.fields import NATIVE_DTYPES, address, native
from splitflash.kernels.cpu.replay_guard import ReplayGuard
from splitflash.kernels.interface import AttentionMetadata, Caches, CacheView, Forward

_MAX_TOKENS = 32  # A larger pass gains little, and its intermediate results are large to keep.
_MAX_TAPES = 128
_MAX_TAPE_BYTES = 256 << 20

# These tensors of `AttentionMetadata` are new in each step, so a replay copies them in. The block
# table is changed in place, so a tape reads it where it is.
_PER_STEP_FIELDS = (
    "query_start_loc",
    "seq_lens",
    "first_visible",
    "request_slots",
    "positions",
    "slot_mapping",
    "has_drafts",
)


@dataclass(frozen=True)
class _Tape:
    """One recorded pass. Its native calls hold bare addresses, so it keeps those tensors alive."""

    native_calls: object
    inputs: list[Tensor]  # A replay copies its own inputs over these.
    outputs: list[Tensor]
    caches: Caches
    intermediates: list[Tensor]
    num_bytes: int  # of the intermediates


class Recorder(threading.local):
    """Launches native ops, and records them inside `run`. Each thread has its own tapes."""

    def __init__(self, runtime: object) -> None:
        self._runtime = runtime
        self._tapes: OrderedDict[Hashable, _Tape] = OrderedDict()  # the last used is last
        self._recorded_calls: object | None = None  # None unless a pass is being recorded

    def launch(self, op: Callable[..., None], dtype: torch.dtype, *fields: Any) -> None:
        """Run a native op on the fields of its struct in native/ops.h."""
        op(self._runtime, self._recorded_calls, NATIVE_DTYPES[dtype], *fields)

    @property
    def is_recording(self) -> bool:
        return self._recorded_calls is not None

    def run(self, forward: Forward, caches: Caches, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return `forward(caches, *inputs)`, from a tape if there is one for these shapes."""
        distinct_metadata = _distinct_metadata(caches)
        num_tokens = distinct_metadata[0].positions.numel()
        # A pass inside a pass that is being recorded becomes a part of that one's tape.
        if num_tokens > _MAX_TOKENS or self.is_recording:
            return forward(caches, *inputs)

        num_seqs = distinct_metadata[0].request_slots.numel()
        key = (forward, num_tokens, num_seqs, _cache_identity(caches))
        tape = self._tapes.get(key)
        if tape is None:
            tape = self._record(forward, caches, inputs)
            self._remember(key, tape)
            return tape.outputs

        self._tapes.move_to_end(key)
        copies: list[int] = []
        new_inputs = _all_inputs(inputs, distinct_metadata)
        for recorded, new in zip(tape.inputs, new_inputs, strict=True):
            source = address(new, recorded.dtype, *recorded.shape)
            copies += (recorded.data_ptr(), source, recorded.nbytes)
        native.replay(self._runtime, tape.native_calls, *copies)
        return tape.outputs

    def _record(self, forward: Forward, caches: Caches, inputs: Sequence[Tensor]) -> _Tape:
        """Run the pass on copies of its inputs, which replays will overwrite, and record it."""
        inputs = [tensor.clone() for tensor in inputs]
        caches = _with_copied_metadata(caches)
        native_calls = native.new_tape()
        guard = ReplayGuard()
        self._recorded_calls = native_calls
        try:
            with guard:
                outputs = forward(caches, *inputs)
        finally:
            self._recorded_calls = None
        return _Tape(
            native_calls=native_calls,
            inputs=_all_inputs(inputs, _distinct_metadata(caches)),
            outputs=outputs,
            caches=caches,
            intermediates=guard.allocations,
            num_bytes=sum(tensor.nbytes for tensor in guard.allocations),
        )

    def _remember(self, key: Hashable, tape: _Tape) -> None:
        """Keep a tape, and drop those that were used longest ago until the limits hold."""
        self._tapes[key] = tape
        num_bytes = sum(kept.num_bytes for kept in self._tapes.values())
        while len(self._tapes) > _MAX_TAPES or num_bytes > _MAX_TAPE_BYTES:
            _, dropped = self._tapes.popitem(last=False)
            num_bytes -= dropped.num_bytes


def _distinct_metadata(caches: Caches) -> list[AttentionMetadata]:
    """Return the groups' metadata in order, and only once where groups share it."""
    by_id = {id(view.metadata): view.metadata for view in caches.values()}
    return list(by_id.values())


def _cache_identity(caches: Caches) -> Hashable:
    """Return what a tape fixes of the groups: their tensors, and which of them share metadata.

    The ids cannot be reused while a tape exists, because the tape keeps the tensors.
    """
    first_user: dict[int, str] = {}
    identity = []
    for name, (pages, metadata) in caches.items():
        shares_with = first_user.setdefault(id(metadata), name)
        identity.append((name, id(pages), id(metadata.block_table), shares_with))
    return tuple(identity)


def _with_copied_metadata(caches: Caches) -> Caches:
    """Return the same groups with copies of their per-step tensors. Sharing is preserved."""
    copies = {}
    for metadata in _distinct_metadata(caches):
        tensors = {name: tensor.clone() for name, tensor in _per_step_tensors(metadata).items()}
        copies[id(metadata)] = replace(metadata, **tensors)
    return {name: CacheView(view.pages, copies[id(view.metadata)]) for name, view in caches.items()}


def _all_inputs(
    inputs: Sequence[Tensor], distinct_metadata: list[AttentionMetadata]
) -> list[Tensor]:
    """Return every tensor that is new in each step, in a fixed order."""
    tensors = list(inputs)
    for metadata in distinct_metadata:
        tensors += _per_step_tensors(metadata).values()
    return tensors


def _per_step_tensors(metadata: AttentionMetadata) -> dict[str, Any]:
    fields = {name: getattr(metadata, name) for name in _PER_STEP_FIELDS}
    return {name: tensor for name, tensor in fields.items() if tensor is not None}
