"""Runs an engine on tensors without data, and compiles what it launches for a GPU that isn't here.

Triton's own launcher picks the variants, from the real arguments.
"""

from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from splitflash.kernels.triton import Gpu
from splitflash.kernels.triton.launching import launch

GPUS = {
    80: Gpu(108, 163 << 10),
    89: Gpu(128, 99 << 10),
    90: Gpu(132, 227 << 10),
    100: Gpu(148, 227 << 10),
}


class Compiler(TorchFunctionMode):
    def __init__(self, architecture):
        super().__init__()
        self.variants = set()
        self._driver = SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not launch:
            return func(*args, **kwargs or {})
        kernel, grid, *arguments = args
        assert all(x.is_meta for x in arguments if isinstance(x, torch.Tensor))
        assert max(grid[1:], default=0) < 1 << 16
        before, driver._active = driver._active, self._driver
        try:
            self.variants.add(
                kernel.run(*map(_pointer, arguments), grid=grid, warmup=True, **kwargs)
            )
        finally:
            driver._active = before
        return None


def _pointer(x):
    if not isinstance(x, torch.Tensor):
        return x
    return SimpleNamespace(dtype=x.dtype, data_ptr=lambda: 512 + x.storage_offset() * x.itemsize)


class EmptyDevice:
    is_asynchronous = True

    def upload(self, values, dtype=np.int64):
        return torch.from_numpy(np.asarray(values, dtype=dtype)).to("meta")

    def download(self, tensors):
        return lambda: [np.ones(x.shape, dtype=int).tolist() for x in tensors]

    def run_on_side_stream(self, work):
        return work

    def capture(self, steps):
        for step in steps:
            step()
        return steps
