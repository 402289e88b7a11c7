"""An accelerator on the CPU, which fails wherever a real one would silently go wrong or wait."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from splitflash.engine.runner.device import CpuDevice

T = TypeVar("T")

_READS = {"tolist", "numpy", "item", "cpu", "__array__", "__bool__", "__int__", "__index__"}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ReplayError(Exception):
    """A step did what a graph cannot."""


class Replayer(CpuDevice):
    """A replay runs the step again. Every op must have the arguments that it had at capture."""

    is_asynchronous = True

    def __init__(self) -> None:
        self._unjoined: set[object] = set()

    def upload(self, *arguments: Any, **options: Any) -> Tensor:
        if _Trace.taping:
            raise ReplayError("an upload would be replayed from a buffer that has been reused")
        with _unwatched():
            return super().upload(*arguments, **options)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        if self._unjoined:
            raise ReplayError("the step ends without waiting for its side stream")
        with _unwatched():
            return super().download(tensors)

    def run_on_side_stream(self, work: Callable[[], object]) -> Callable[[], object]:
        """As early as it may run. The plain path has it as late."""
        work()
        self._unjoined.add(work)
        return lambda: self._unjoined.discard(work)

    def capture(self, steps: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        return [_Graph(step) for step in steps]


@contextmanager
def never_waiting(tape: "_Tape | None" = None) -> Iterator[None]:
    """Fails on any read by the host, and on any tensor that is made of the host's numbers."""
    _Trace.taping += tape is not None
    try:
        with _Calls(tape), _Trace(tape):
            yield
    finally:
        _Trace.taping -= tape is not None


@contextmanager
def _unwatched() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _Tape:
    """Holds every op's results, so that each replay has them at the same addresses."""

    def __init__(self) -> None:
        self._ops: list[tuple[object, Any]] = []
        self._next: int | None = None  # while capturing

    def rewind(self) -> None:
        self._next = 0

    def end(self) -> None:
        if self._next != len(self._ops):
            raise ReplayError("the step ends sooner than it did at capture")

    def play(self, name: object, arguments: object, run: Callable[[], Any]) -> Any:
        call = name, tree_map(_identity, arguments)
        if self._next is None:
            self._ops.append((call, (arguments, result := run())))
            return result
        captured, (_, kept) = self._ops[self._next] if self._next < len(self._ops) else (0, (0, 0))
        if call != captured:
            raise ReplayError(f"the step does {call}, but its graph does {captured}")
        self._next += 1
        for old, new in zip(tree_leaves(kept), tree_leaves(result := run()), strict=True):
            if isinstance(old, Tensor) and _identity(old) != _identity(new):
                old.copy_(new)
                result = kept
        return result


def _identity(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    address = value.data_ptr() if value.numel() else 0
    return f"{value.dtype}{list(value.shape)} at {address:#x} by {list(value.stride())}"


class _Graph:
    def __init__(self, step: Callable[[], Any]) -> None:
        self._step, self._tape = step, _Tape()
        step()
        with never_waiting(self._tape):
            self._result = step()

    def __call__(self) -> Any:
        self._tape.rewind()
        with never_waiting(self._tape):
            self._step()
        self._tape.end()
        return self._result


class _Calls(TorchFunctionMode):
    """Sees what never reaches torch's dispatcher: some reads, and launches of our kernels."""

    def __init__(self, tape: _Tape | None) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _READS:
            raise ReplayError(f"the host reads a tensor, by {name}")
        if name != "launch":
            return func(*args, **kwargs)
        with _unwatched():
            if self._tape is None:
                return func(*args, **kwargs)
            return self._tape.play(name, (args, kwargs), lambda: func(*args, **kwargs))


class _Trace(TorchDispatchMode):
    taping = 0

    def __init__(self, tape: _Tape | None) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aten = kwargs or {}, torch.ops.aten
        if func.overloadpacket in (aten.index, aten.index_put_):  # only a mask makes them wait
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = func is aten.lift_fresh.default or not _WAITS.isdisjoint(func.tags)
        if waits:
            raise ReplayError(f"the host waits for the device, in {func}")
        # Under inference mode, an op that is made of others comes here whole, and may hide a wait.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if self._tape is None or func is aten.detach.default:  # which comes and goes
            return func(*args, **kwargs)
        return self._tape.play(func, (args, kwargs), lambda: func(*args, **kwargs))
