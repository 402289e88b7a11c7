"""The seam between a step and the device: inputs, results, a side stream, and CUDA graphs."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

T = TypeVar("T")


class Device(Protocol):
    is_asynchronous: bool  # work is queued, and ends later

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        """Copy values to the device. It never waits, and shares no buffer with a step in flight."""

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        """Start to copy the tensors, as they are now, to the host.

        The function returned waits for all work so far, and gives each tensor as a list. Any thread
        may call it.
        """

    def copy_beside_steps(self, sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
        """Copy between the host and memory that no step in flight writes, and wait for the end.

        This is for other threads than the steps'. It neither waits for a step nor delays one.
        """


class Accelerator(Device, Protocol):
    """A device that can take the fast paths."""

    def run_on_side_stream(self, work: Callable[[], object]) -> Callable[[], object]:
        """Start work that may run beside what follows. The function returned joins the streams.

        Until then, the caller keeps every tensor that the work reads alive and unchanged.
        """

    def capture(self, steps: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        """Capture each step as a graph, which may run it. The largest step has to come first.

        A replay does the same work on the same addresses, whatever the host's state is by then.
        Its result lasts until any of these graphs is replayed.
        """


class CpuDevice:
    is_asynchronous = False

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype=dtype))

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        values = [tensor.tolist() for tensor in tensors]
        return lambda: values

    def copy_beside_steps(self, sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
        for source, destination in zip(sources, destinations, strict=True):
            np.copyto(destination.numpy(), source.numpy())  # torch would wake its own threads


class CudaDevice:
    """Gives each copy a pinned buffer of its own, which torch reuses once the copy has ended."""

    is_asynchronous = True

    def __init__(self) -> None:
        self._side_stream = torch.cuda.Stream()
        self._capture_stream = torch.cuda.Stream()
        self._copy_stream = torch.cuda.Stream()

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        pinned = CpuDevice().upload(values, dtype).pin_memory()
        return pinned.to("cuda", non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        buffers = []
        for tensor in tensors:
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            buffers.append(buffer.copy_(tensor, non_blocking=True))
        # Waiting for a blocking event sleeps, where the default kind would spin.
        copied = torch.cuda.Event(blocking=True)
        copied.record()

        def wait() -> list[Any]:
            copied.synchronize()
            return [buffer.tolist() for buffer in buffers]

        return wait

    def copy_beside_steps(self, sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
        copied = torch.cuda.Event(blocking=True)
        with torch.cuda.stream(self._copy_stream):
            for source, destination in zip(sources, destinations, strict=True):
                destination.copy_(source, non_blocking=True)
            copied.record()
        copied.synchronize()

    def run_on_side_stream(self, work: Callable[[], object]) -> Callable[[], object]:
        main_stream = torch.cuda.current_stream()
        self._side_stream.wait_stream(main_stream)
        with torch.cuda.stream(self._side_stream):
            work()
        return lambda: main_stream.wait_stream(self._side_stream)

    def capture(self, steps: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        gc.collect()  # freeing an older graph during a capture would spoil it
        # These graphs may be dropped only all together. They share a cuBLAS workspace, which could
        # go with any one of them.
        memory_pool = torch.cuda.graph_pool_handle()
        return [self._capture_one(step, memory_pool) for step in steps]

    def _capture_one(self, step: Callable[[], T], memory_pool: Any) -> Callable[[], T]:
        # A first run compiles the kernels, and gives cuBLAS its workspace for this very stream.
        stream = self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        graph = torch.cuda.CUDAGraph()
        # By default, a CUDA call on any thread ends a capture, and UCX and NCCL have threads.
        with torch.cuda.graph(graph, memory_pool, stream, capture_error_mode="thread_local"):
            result = step()

        def replay() -> T:
            graph.replay()
            return result

        return replay


def open_device(name: str) -> Device:
    return CudaDevice() if name == "cuda" else CpuDevice()
