"""Bare loops that benchmarks time to find this machine's limits (native/probe.h)."""

import torch
from torch import Tensor

from splitflash.kernels.cpu.fields import NULL, address, native
from splitflash.kernels.cpu.packing import Arithmetic
from splitflash.kernels.cpu.runtime import CpuRuntime


class CpuProbes(CpuRuntime):
    def probe_bandwidth(self, memory: Tensor) -> None:
        """Read a tensor's whole MiBs as fast as these threads can, and do nothing else."""
        start = address(memory, memory.dtype, *memory.shape)
        self._recorder.launch(native.probe, torch.float32, start, memory.nbytes, Arithmetic.FLOATS)

    def probe_flops(self, num_flops: int, dtype: torch.dtype) -> None:
        """Multiply and add as fast as these threads can in a product of that dtype."""
        self._recorder.launch(native.probe, dtype, NULL, num_flops, Arithmetic.FLOATS)

    def probe_integer_operations(self, num_operations: int) -> None:
        """Multiply and add as fast as these threads can in an integer product."""
        arithmetic = self._packer.integer_arithmetic
        self._recorder.launch(native.probe, torch.float32, NULL, num_operations, arithmetic)
