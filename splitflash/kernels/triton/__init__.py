"""The GPU back end: Triton kernels, with plain products left to cuBLAS. No op makes the host wait.

It inherits nothing from `reference`. The ops that run in plain torch are all in `torch_ops`.
This back end has run only in Triton's interpreter, and not yet on a GPU.
"""

import logging

from splitflash.kernels.triton.attention import TritonAttentionOps
from splitflash.kernels.triton.delta_net import TritonDeltaNetOps
from splitflash.kernels.triton.experts import TritonExpertOps
from splitflash.kernels.triton.launching import Gpu
from splitflash.kernels.triton.linear import TritonLinearOps
from splitflash.kernels.triton.products import Products
from splitflash.kernels.triton.sampling import TritonSamplingOps
from splitflash.kernels.triton.torch_ops import TORCH_OPS, TorchOps

__all__ = ["Gpu", "TritonKernels"]

log = logging.getLogger(__name__)


class TritonKernels(
    TritonLinearOps,
    TritonAttentionOps,
    TritonDeltaNetOps,
    TritonExpertOps,
    TritonSamplingOps,
    TorchOps,
):
    """Implements `Kernels` for the given GPU, or else for the current one.

    Attributes:
        fp8_activations: Whether products quantize their inputs where a checkpoint says so.
    """

    name = "triton"
    int8_activations = False

    def __init__(self, gpu: Gpu | None = None, *, fp8_activations: bool = True) -> None:
        self._gpu = gpu or Gpu.current()
        self.fp8_activations = fp8_activations and self._gpu.has_fp8
        self._products = Products(self._gpu, self.fp8_activations)
        if self.fp8_activations:
            log.info("FP8 checkpoints use FP8 arithmetic here, unless they are weight-only")
        else:
            reason = "this GPU lacks FP8" if fp8_activations else "kernels.fp8_activations is off"
            log.info("FP8 checkpoints are weight-only here, since %s", reason)
        log.info("The triton back end runs these ops in plain torch: %s", ", ".join(TORCH_OPS))
