"""Compiles the kernels that an engine launches, for a GPU that this machine does not have.

The engine runs on meta tensors, which have shapes and no data. Triton's own launcher then picks
each kernel's variant from the real arguments.
"""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from splitflash.kernels.triton import Gpu
from splitflash.kernels.triton.launching import launch

# By compute capability, each with its number of multiprocessors and its bytes of shared memory.
GPUS = {
    80: Gpu(108, 163 << 10, 80),  # A100
    89: Gpu(128, 99 << 10, 89),  # RTX 4090
    90: Gpu(132, 227 << 10, 90),  # H100
    100: Gpu(148, 227 << 10, 100),  # B200
}
MAX_GRID_Y_AND_Z = 65_535


class CompileOnLaunch(TorchFunctionMode):
    """Inside this context, a launch compiles its kernel and runs nothing."""

    def __init__(self, capability):
        super().__init__()
        self.launched = []  # the compiled variant of each launch
        self._driver = SimpleNamespace(
            # Triton caches variants by device, so each kind of GPU poses as another device.
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

    def take_variants(self):
        """Return the variants that were launched since the last call."""
        variants = set(self.launched)
        self.launched.clear()
        return variants

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is not launch:
            return func(*args, **kwargs)
        kernel, grid, *arguments = args
        assert all(value.is_meta for value in arguments if isinstance(value, torch.Tensor))
        assert all(size <= MAX_GRID_Y_AND_Z for size in grid[1:])

        arguments = [_as_kernel_argument(value) for value in arguments]
        real_driver = driver._active
        driver._active = self._driver
        try:
            self.launched.append(kernel.run(*arguments, grid=grid, warmup=True, **kwargs))
        finally:
            driver._active = real_driver
        return None


def _as_kernel_argument(value):
    """Give a meta tensor an address that is aligned as it would be on a GPU."""
    if not isinstance(value, torch.Tensor):
        return value
    address = 512 + value.storage_offset() * value.itemsize
    return SimpleNamespace(dtype=value.dtype, data_ptr=lambda: address)


def spilled_bytes(variant):
    """Return the bytes of each thread's values that a compiled variant keeps out of registers."""
    usage = _cuobjdump(variant, "-res-usage")
    (sizes,) = re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    return sum(map(int, sizes))


def inner_loop(variant):
    """Return the machine instructions of the shortest loop that has a matrix instruction."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/ +(?:@\S+ )?([^;]+);", _cuobjdump(variant, "-sass"))
    instructions = {int(address, 16): text for address, text in listing}
    loops = []
    for end, text in instructions.items():
        if branch := re.match(r"BRA\b.* (0x[0-9a-f]+)", text):
            start = int(branch[1], 16)
            loops.append([instructions[at].split()[0] for at in instructions if start <= at <= end])
    return min((loop for loop in loops if matrix_instructions(loop)), key=len)


def matrix_instructions(instructions):
    return [name for name in instructions if re.match(r"(H|Q|HG|QG|UTCH|UTCQ)MMA", name)]


def _cuobjdump(variant, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(variant.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class MetaDevice:
    """An accelerator for meta tensors. Every value that is read from it is 1."""

    is_asynchronous = True

    def upload(self, values, dtype=np.int64):
        return torch.from_numpy(np.asarray(values, dtype=dtype)).to("meta")

    def download(self, tensors):
        return lambda: [np.ones(tensor.shape, dtype=int).tolist() for tensor in tensors]

    def run_on_side_stream(self, work):
        return work

    def capture(self, steps):
        for step in steps:
            step()
        return steps
