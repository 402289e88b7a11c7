"""Every op in plain torch. The other back ends are tested against this one, and it is slow."""

from torch import Tensor

from splitflash.kernels.interface import Caches, Forward
from splitflash.kernels.reference.attention import ReferenceAttentionOps
from splitflash.kernels.reference.delta_net import ReferenceDeltaNetOps
from splitflash.kernels.reference.drafting import ReferenceDraftingOps
from splitflash.kernels.reference.experts import ReferenceExpertOps
from splitflash.kernels.reference.linear import ReferenceLinearOps
from splitflash.kernels.reference.sampling import ReferenceSamplingOps


class ReferenceKernels(
    ReferenceLinearOps,
    ReferenceAttentionOps,
    ReferenceDeltaNetOps,
    ReferenceExpertOps,
    ReferenceDraftingOps,
    ReferenceSamplingOps,
):
    """Implements `Kernels` on any device that torch supports.

    With `fp8_activations`, products round their inputs as a GPU's FP8 arithmetic does.
    """

    name = "reference"

    def __init__(self, *, fp8_activations: bool = False) -> None:
        self.fp8_activations = fp8_activations

    def replay(self, forward: Forward, caches: Caches, *inputs: Tensor) -> list[Tensor]:
        return forward(caches, *inputs)
