"""An accelerator on the CPU, which raises wherever a real one would silently go wrong or wait.

A CUDA graph repeats the ops of its capture, on the same addresses and with the same numbers. A
fake graph runs the step's Python again, and checks op by op that it does exactly that. This module
imports only torch and the engine, since the GPU check's rehearsal runs on bare machines too.
"""

from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from splitflash.engine.runner.device import CpuDevice

aten = torch.ops.aten

# These methods of a tensor bring its values to the host.
HOST_READS = {"tolist", "numpy", "item", "cpu", "__array__", "__bool__", "__int__", "__index__"}
# The host cannot go on from an op with such a tag until the device has its result.
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class AcceleratorMisuseError(Exception):
    """A step did something that waits on a GPU, or that a CUDA graph would get wrong."""


class FakeAccelerator(CpuDevice):
    is_asynchronous = True

    def __init__(self):
        self._unjoined_work = set()

    def upload(self, *args, **kwargs):
        if FakeGraph.num_running:
            raise AcceleratorMisuseError(
                "an upload would be replayed from a buffer that has been reused"
            )
        with _unchecked():
            return super().upload(*args, **kwargs)

    def download(self, tensors):
        if self._unjoined_work:
            raise AcceleratorMisuseError("the step ends without waiting for its side stream")
        with _unchecked():
            return super().download(tensors)

    def run_on_side_stream(self, work):
        """Run the work at the earliest moment allowed. The plain path runs it at the latest."""
        work()
        self._unjoined_work.add(work)
        return lambda: self._unjoined_work.discard(work)

    def capture(self, steps):
        return [FakeGraph(step) for step in steps]


@contextmanager
def forbid_host_waits():
    """Raise if the host reads a tensor, or makes one from its own numbers without an upload."""
    with _intercept_ops(_run_op):
        yield


class CapturedOp(NamedTuple):
    signature: Any  # the op, and its arguments with each tensor described by its address
    # The graph holds on to these two, so that no other tensor can get their addresses.
    arguments: Any
    result: Any


class FakeGraph:
    """Captures a step when it is made, and replays it when it is called."""

    num_running = 0  # so many graphs are being captured or replayed right now

    def __init__(self, step):
        self._step = step
        self._ops = []
        self._num_replayed_ops = 0
        step()  # a real capture also follows one eager run
        self._result = self._run_step(self._capture_op)

    def __call__(self):
        self._num_replayed_ops = 0
        self._run_step(self._replay_op)
        if self._num_replayed_ops < len(self._ops):
            raise AcceleratorMisuseError("the step ends sooner than it did at capture")
        return self._result

    def _run_step(self, run_op):
        FakeGraph.num_running += 1
        try:
            with _intercept_ops(run_op):
                return self._step()
        finally:
            FakeGraph.num_running -= 1

    def _capture_op(self, op, args, kwargs):
        signature = _signature(op, args, kwargs)
        result = op(*args, **kwargs)
        self._ops.append(CapturedOp(signature, (args, kwargs), result))
        return result

    def _replay_op(self, op, args, kwargs):
        """Run the op, and leave its result at the address that it had at capture."""
        signature = _signature(op, args, kwargs)
        if self._num_replayed_ops == len(self._ops):
            raise AcceleratorMisuseError(f"the step does {signature} after the end of its graph")
        captured = self._ops[self._num_replayed_ops]
        if signature != captured.signature:
            raise AcceleratorMisuseError(
                f"the step does {signature}, but its graph does {captured.signature}"
            )
        self._num_replayed_ops += 1

        result = op(*args, **kwargs)
        # A view, or the result of an op in place, is at the old address already.
        for old, new in zip(tree_leaves(captured.result), tree_leaves(result), strict=True):
            if isinstance(old, torch.Tensor) and _describe(old) != _describe(new):
                old.copy_(new)
                result = captured.result
        return result


def _signature(op, args, kwargs):
    return op, tree_map(_describe, (args, kwargs))


def _describe(value):
    """Return what a graph fixes of an argument: a number's value, or where a tensor lies."""
    if not isinstance(value, torch.Tensor):
        return value
    address = value.data_ptr() if value.numel() else 0
    return f"{value.dtype}{list(value.shape)} at {address:#x} by {list(value.stride())}"


def _run_op(op, args, kwargs):
    return op(*args, **kwargs)


@contextmanager
def _intercept_ops(run_op):
    """Refuse whatever waits, and pass every other op and kernel launch to `run_op`."""
    with _PythonCallInterceptor(run_op), _AtenOpInterceptor(run_op):
        yield


@contextmanager
def _unchecked():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _PythonCallInterceptor(TorchFunctionMode):
    """Sees what never reaches torch's dispatcher: some reads, and the launches of our kernels."""

    def __init__(self, run_op):
        super().__init__()
        self._run_op = run_op

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in HOST_READS:
            raise AcceleratorMisuseError(f"the host reads a tensor, by {name}")
        if name != "launch":
            return func(*args, **kwargs)
        # A kernel is one op. Whatever stands in for it on the CPU may read its tensors.
        with _unchecked():
            return self._run_op(func, args, kwargs)


class _AtenOpInterceptor(TorchDispatchMode):
    """Sees each of torch's own ops."""

    def __init__(self, run_op):
        super().__init__()
        self._run_op = run_op

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _makes_host_wait(func, args):
            raise AcceleratorMisuseError(f"the host waits for the device, in {func}")
        # Under inference mode, an op that is made of others comes here whole, and may hide a wait.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
            with self:
                return func._op_dk(composite, *args, **kwargs)
        if func is aten.detach.default:  # torch inserts this in some runs and not in others
            return func(*args, **kwargs)
        return self._run_op(func, args, kwargs)


def _makes_host_wait(op, args):
    if op.overloadpacket in (aten.index, aten.index_put_):
        # These are tagged as waiting, but do so only for a mask.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_copy_from_host = op is aten.lift_fresh.default  # as in `torch.tensor([1])`
    return is_copy_from_host or not WAITING_TAGS.isdisjoint(op.tags)
