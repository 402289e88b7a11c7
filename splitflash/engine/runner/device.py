"""The seam between a step and the device: inputs, results, a side stream, and graphs."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

T = TypeVar("T")


class Device(Protocol):
    asynchronous: bool  # work is queued, and ends later

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        """Never waits, and shares no buffer with a step in flight."""

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        """Their values as of now. The call returned waits for all work so far, on any thread."""


class Accelerator(Device, Protocol):
    def aside(self, work: Callable[[], object]) -> Callable[[], object]:
        """Start work that may run beside what follows, up to the call returned.

        Until then, the caller keeps every tensor that the work reads alive and unchanged.
        """

    def capture(self, steps: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        """Each step as a graph. Give the largest first. Capturing may run them.

        A replay does the same work on the same addresses, whatever the host's state is by then.
        Its result lasts until any of these graphs is replayed.
        """


class Host:
    asynchronous = False

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype=dtype))

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        values = [tensor.tolist() for tensor in tensors]
        return lambda: values


class Cuda:
    """Each copy has a pinned buffer of its own, which torch reuses only once the copy has ended."""

    asynchronous = True

    def __init__(self) -> None:
        self._side, self._capturing = torch.cuda.Stream(), torch.cuda.Stream()

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return Host().upload(values, dtype).pin_memory().to("cuda", non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        copies = [torch.empty(x.shape, dtype=x.dtype, pin_memory=True) for x in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record()

        def wait() -> list[Any]:
            done.synchronize()  # a blocking event sleeps, where the default kind would spin
            return [copy.tolist() for copy in copies]

        return wait

    def aside(self, work: Callable[[], object]) -> Callable[[], object]:
        main = torch.cuda.current_stream()
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            work()
        return lambda: main.wait_stream(self._side)

    def capture(self, steps: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        gc.collect()  # freeing an older graph during a capture would spoil it
        # Drop these graphs only all together: with one may go the cuBLAS workspace that they share.
        pool = torch.cuda.graph_pool_handle()
        return [self._capture(step, pool) for step in steps]

    def _capture(self, step: Callable[[], T], pool: Any) -> Callable[[], T]:
        # A first run compiles the kernels, and gives cuBLAS its workspace for this very stream.
        self._capturing.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capturing):
            step()
        graph = torch.cuda.CUDAGraph()
        # By default, a CUDA call on any thread ends a capture, and UCX and NCCL have threads.
        with torch.cuda.graph(graph, pool, self._capturing, capture_error_mode="thread_local"):
            result = step()

        def replay() -> T:
            graph.replay()
            return result

        return replay


def open_device(name: str) -> Device:
    return Cuda() if name == "cuda" else Host()
