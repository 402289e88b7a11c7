"""The native back end: batch-invariant C++ kernels, with their own threads.

The Python here checks tensors and passes their addresses to the extension in native/.
"""

from torch import Tensor

from splitflash.kernels.cpu.attention import CpuAttentionOps
from splitflash.kernels.cpu.delta_net import CpuDeltaNetOps
from splitflash.kernels.cpu.drafting import CpuDraftingOps
from splitflash.kernels.cpu.experts import CpuExpertOps
from splitflash.kernels.cpu.linear import CpuLinearOps
from splitflash.kernels.cpu.probes import CpuProbes
from splitflash.kernels.cpu.runtime import levels
from splitflash.kernels.cpu.sampling import CpuSamplingOps
from splitflash.kernels.interface import Caches, Forward

__all__ = ["CpuKernels", "levels"]


class CpuKernels(
    CpuLinearOps,
    CpuAttentionOps,
    CpuDeltaNetOps,
    CpuExpertOps,
    CpuDraftingOps,
    CpuSamplingOps,
    CpuProbes,
):
    """Implements `Kernels` on the CPU. `CpuKernels(threads, level)` starts `threads - 1` threads.

    The caller's thread works too. Calls from several Python threads take turns.
    """

    name = "cpu"

    def replay(self, forward: Forward, caches: Caches, *inputs: Tensor) -> list[Tensor]:
        return self._recorder.run(forward, caches, inputs)
