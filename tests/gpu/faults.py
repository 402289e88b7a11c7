"""Faults to plant in the GPU check's setup. They wrap back ends that need no interpreter.

The check starts processes, which import the functions at the end of this module by name. So it
imports little.
"""

import os
import signal
import threading
from dataclasses import replace
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from splitflash.bench.gpu.check_setup import CheckError
from splitflash.bench.gpu.checks import checks_by_name
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.select import select_kernels
from splitflash.models.tensor_parallel import TensorParallelGroup
from tests.gpu.rehearse import rehearsal_setup
from tests.support.fake_accelerator import FakeAccelerator


class WrappedKernels:
    """Acts as `kernels`, except that a call of one op becomes `wrapper(real_op, ...)`."""

    def __init__(self, kernels, op_name, wrapper):
        self._kernels = kernels
        setattr(self, op_name, partial(wrapper, getattr(kernels, op_name)))

    def __getattr__(self, name):
        return getattr(self._kernels, name)


def with_wrapped_op(setup, op_name, wrapper):
    return replace(setup, kernels=WrappedKernels(setup.kernels, op_name, wrapper))


def native_setup(dtype=torch.float32):
    """Return a rehearsal's setup on the CPU's own kernels, which are fast."""

    def without_recording(replay, forward, caches, *inputs):
        """The CPU's own replay would record a pass in the middle of a graph, and hide faults."""
        return forward(caches, *inputs)

    kernels = select_kernels("auto", "cpu", dtype, threads=1)
    return with_wrapped_op(rehearsal_setup(kernels, dtype), "replay", without_recording)


def failing_checks(part, setup):
    """Return the names of the checks that find a wrong result. Any other error is raised."""
    names = set()
    for name, check in checks_by_name(part, setup).items():
        try:
            check()
        except CheckError:
            names.add(name)
    return names


def slightly_too_large(op, *args, **kwargs):
    return op(*args, **kwargs) * 1.001


class GraphsKeepStaleInputs(FakeAccelerator):
    """Its graphs always read the inputs that they had at capture."""

    def capture(self, steps):
        replays = super().capture(steps)
        return [self._with_stale_inputs(*pair) for pair in zip(steps, replays, strict=True)]

    @staticmethod
    def _with_stale_inputs(step, replay):
        inputs = [value for value in tree_leaves(step.args) if isinstance(value, torch.Tensor)]
        at_capture = [tensor.clone() for tensor in inputs]

        def stale_replay():
            for tensor, old_values in zip(inputs, at_capture, strict=True):
                tensor.copy_(old_values)
            return replay()

        return stale_replay


# Each of these stands in for `gpu_setups`.


def sound_setups():
    return [native_setup()]


def setups_that_fail_in_three_ways():
    """One op is wrong, one has a fault that spoils its process, and one kills the process."""
    setup = rehearsal_setup(ReferenceKernels())

    def illegal_address(*_):
        raise RuntimeError(f"an illegal address in {__file__}")

    def spoil_the_process(*_):
        torch.manual_seed = illegal_address  # every later check calls this
        illegal_address()

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    setup = with_wrapped_op(setup, "norm", slightly_too_large)
    setup = with_wrapped_op(setup, "sigmoid_gate", spoil_the_process)
    return [with_wrapped_op(setup, "qk_mean_squares", die)]


def setups_that_hang():
    return [with_wrapped_op(native_setup(), "pack", lambda *_, **__: threading.Event().wait())]


def setups_that_cannot_start():
    raise RuntimeError("the driver is too old")


def setups_that_read_the_wrong_pages():
    from splitflash.transfer.nixl_agent import NixlTransport

    read = NixlTransport.read

    def read_in_reverse(transport, peer, page_reads):
        (page_read,) = page_reads
        remote_ids = page_read.remote_page_ids[::-1]
        return read(transport, peer, [page_read._replace(remote_page_ids=remote_ids)])

    NixlTransport.read = read_in_reverse
    return sound_setups()


def setups_that_gather_in_reverse():
    all_gather = TensorParallelGroup.all_gather
    TensorParallelGroup.all_gather = lambda group, part: all_gather(group, part)[::-1]
    return sound_setups()


def setups_that_lose_the_sums_of_layers():
    all_reduce = TensorParallelGroup.all_reduce

    def only_of_vectors(group, x):
        return all_reduce(group, x) if x.dim() == 1 else x

    TensorParallelGroup.all_reduce = only_of_vectors
    return sound_setups()
