"""The ops that the GPU back end runs in plain torch, on purpose.

They run only at load time, or they gather and copy a few rows, so a kernel would gain little. None
makes the host wait. The start-up log names them.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from torch import Tensor

from splitflash.kernels.interface import (
    Activation,
    AttentionMetadata,
    Caches,
    ExpertChoices,
    Forward,
    Matrix,
    MoEGate,
    Shortlist,
)
from splitflash.kernels.quantized import Weight
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.reference.drafting import complete_shortlist_logits

log = logging.getLogger(__name__)

TORCH_OPS = (
    "pack",
    "pack_experts",
    "embed",
    "concat_columns",
    "store_hidden_states",
    "load_hidden_states",
    "shortlist_logits",
    "peak_probability",
    "convolve_blocks",
    "top_logits",
    "replay",
)

_REFERENCE = ReferenceKernels()


class TorchOps(ABC):
    """Implements exactly the ops in `TORCH_OPS`."""

    @abstractmethod
    def logits(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = True,
    ) -> Matrix:
        return _REFERENCE.pack(weight, bias, activation=activation, exact=exact)

    def pack_experts(
        self,
        weights: Iterable[Weight],
        biases: Tensor | None = None,
        *,
        activation: Activation | None = None,
    ) -> Matrix:
        return _REFERENCE.pack_experts(weights, biases, activation=activation)

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        return _REFERENCE.embed(token_ids, matrix)

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return _REFERENCE.concat_columns(parts)

    def store_hidden_states(
        self, states: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        return _REFERENCE.store_hidden_states(states, cache, metadata)

    def load_hidden_states(self, width: int, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        return _REFERENCE.load_hidden_states(width, cache, metadata)

    def shortlist_logits(self, x: Tensor, shortlist: Shortlist, request_slots: Tensor) -> Tensor:
        common_logits = self.logits(x, shortlist.common)
        return complete_shortlist_logits(common_logits, x, shortlist, request_slots)

    def peak_probability(self, scores: Tensor) -> Tensor:
        return _REFERENCE.peak_probability(scores)

    def convolve_blocks(
        self, x: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return _REFERENCE.convolve_blocks(x, base_kernel, dynamic_kernel, residual)

    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return _REFERENCE.top_logits(logits, count)

    def replay(self, forward: Forward, caches: Caches, *inputs: Tensor) -> list[Tensor]:
        # On a GPU, the engine captures whole steps as CUDA graphs instead.
        return forward(caches, *inputs)


class GroupedRouting:
    """Routes in plain torch for a gate with several groups, which the kernel does not support."""

    _has_warned = False

    def _route_in_groups(self, logits: Tensor, gate: MoEGate) -> ExpertChoices:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "This model chooses its experts from %d groups. The triton back end has no kernel "
                "for that, so `route` runs in plain torch.",
                gate.num_groups,
            )
        return _REFERENCE.route(logits, gate)
