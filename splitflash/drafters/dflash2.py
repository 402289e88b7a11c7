"""DFlash 2: DFlash with convolutions along the block, and a selector among each slot's best."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import DraftLogits, Proposal, Proposer
from splitflash.drafters.dflash import Backbone, DFlashSpec
from splitflash.kernels.base import UNLISTED, Caches
from splitflash.models.cache_groups import (
    DRAFT_KV,
)
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig

_SPECULATORS_DEFAULTS = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}


@dataclass(frozen=True)
class DFlash2Spec(DFlashSpec):
    methods = ("dflash2", "dflash")
    architectures = ("DFlash2DraftModel",)
    windows_look_ahead = True

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int

    @classmethod
    def describe(cls, config: "DrafterConfig", **own: object) -> Self:
        sizes = {
            key: config.count(key, default if config.speculators else None)
            for key, default in _SPECULATORS_DEFAULTS.items()
        }
        spec = super().describe(config, **sizes)
        if spec.architecture.hidden_size % spec.conv_group_size:
            raise config.refusal("conv_group_size")
        if spec.selector_top_k > spec.head_size:
            raise config.refusal("selector_top_k")
        return spec

    def proposer(self, backbone: Backbone, weights: Weights) -> Proposer:
        return DFlash2Proposer(self, backbone, weights)


def convolve(x: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
    """Each row of `[block, slot, hidden]`, as a mix of itself and the rows before it.

    A tap's weight is `base`, `[tap, hidden]`, plus `dynamic`, `[block, slot, tap, group]`.
    """
    slots, groups = x.shape[1], dynamic.shape[3]
    grouped, mixed = x.unflatten(2, (groups, -1)), x.new_zeros(())
    for tap, fixed in enumerate(base.unflatten(1, (groups, -1))):
        earlier = F.pad(grouped, (0, 0, 0, 0, tap, 0))[:, :slots]
        mixed = mixed + (fixed + dynamic[:, :, tap, :, None]) * earlier
    return mixed.flatten(2)


class _Convolutions:
    """The two around an attention or an MLP. Its input gives the dynamic weights of both."""

    def __init__(self, spec: DFlash2Spec, weights: Weights, name: str) -> None:
        hidden, taps = spec.architecture.hidden_size, spec.conv_kernel_size
        self._kernels, self._block_size = weights.kernels, spec.block_size
        self._base = weights.tensor(f"{name}.base_kernel", 2, taps, hidden).float()
        outputs = 2 * taps * hidden // spec.conv_group_size
        self._projection = weights.matrix({f"{name}.kernel_projection": outputs}, hidden)

    def before(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The convolved input, and the weights for `after`."""
        dynamic = self._kernels.logits(x, self._projection).unflatten(
            1, (*self._base.shape[:2], -1)
        )
        return self._apply(x, self._base[0], dynamic[:, 0]), dynamic[:, 1]

    def after(self, x: Tensor, dynamic: Tensor) -> Tensor:
        return self._apply(x, self._base[1], dynamic)

    def _apply(self, x: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
        blocks, weights = (y.unflatten(0, (-1, self._block_size)) for y in (x, dynamic))
        return convolve(blocks, base, weights).flatten(0, 1).to(x.dtype)


class DFlash2Proposer:
    def __init__(self, spec: DFlash2Spec, backbone: Backbone, weights: Weights) -> None:
        arch, rank = spec.architecture, spec.selector_rank
        self.backbone, self.head, self.top_k = backbone, backbone.head, spec.selector_top_k
        self.convolutions = [
            [_Convolutions(spec, weights, f"layers.{i}.{x}_conv") for x in ("attention", "mlp")]
            for i in range(len(arch.layers))
        ]
        self.projection = weights.matrix(
            {"candidate_selector.hidden_projection": rank}, arch.hidden_size
        )
        # Published files have the codebooks without the `.weight` that the authors' code saves.
        names = (f"candidate_selector.{x}_codebook" for x in ("predecessor", "successor"))
        self.predecessors, self.successors = (
            weights.tensor(name if name in weights else f"{name}.weight", arch.vocab_size, rank)
            for name in names
        )

    def propose(self, anchors: Tensor, caches: Caches, width: int) -> Proposal:
        states = self.backbone.drafting(self._forward(anchors, caches), width).contiguous()
        logits = self.head.spread(
            self.backbone.scores(states, caches[DRAFT_KV].metadata.request_slots)
        )
        best, candidates = logits.topk(self.top_k, dim=2)
        gates = self.backbone.kernels.logits(states.flatten(0, 1), self.projection)
        previous = anchors
        for slot, gate in enumerate(gates.unflatten(0, states.shape[:2]).unbind(1)):
            wanted = self.predecessors[previous] * gate
            fit = (self.successors[candidates[:, slot]] * wanted[:, None]).sum(dim=2)
            sparse = torch.full_like(logits[:, 0], UNLISTED)
            previous = yield DraftLogits(
                sparse.scatter_(1, candidates[:, slot], best[:, slot] + fit)[:, None]
            )

    def _forward(self, anchors: Tensor, caches: Caches) -> Tensor:
        ops, x = self.backbone.kernels, self.backbone.embed(anchors)
        for layer, (attention, mlp) in zip(self.backbone.layers, self.convolutions, strict=True):
            y, dynamic = attention.before(ops.norm(x, layer.attention_norm))
            x = x + attention.after(layer.attend(y, caches), dynamic)
            y, dynamic = mlp.before(ops.norm(x, layer.mlp_norm))
            x = x + mlp.after(layer.feed(y), dynamic)
        return ops.norm(x, self.backbone.norm)
