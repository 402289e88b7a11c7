"""A layer's second half: one gated MLP, or a mixture of experts. Each rank computes a part."""

import torch
from torch import Tensor

from splitflash.kernels.base import MoEGate, Norm
from splitflash.models.spec import Architecture, MoESpec
from splitflash.models.weights import Weights


class Mlp:
    def __init__(self, weights: Weights, name: str, arch: Architecture, size: int) -> None:
        hidden, inner = arch.hidden_size, weights.share(size, arch.scale_group)
        self.kernels = weights.kernels
        self.gate_up = weights.matrix(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, gated=True
        )
        self.down = weights.matrix({f"{name}.down_proj": hidden}, inner)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None = None) -> Tensor:
        ops = self.kernels
        return ops.linear(ops.linear(x, self.gate_up, norm), self.down, residual=residual)


class Experts:
    """Every rank routes every token, and runs the experts that it holds whole."""

    def __init__(self, weights: Weights, name: str, arch: Architecture, mixture: MoESpec) -> None:
        hidden, inner, count = arch.hidden_size, mixture.inner_size, mixture.experts
        self.kernels, self.held = weights.kernels, weights.tp_group.part(count)
        self.gate = weights.matrix({f"{name}.gate": count}, hidden, exact=True)
        bias = None
        if mixture.biased:
            bias = weights.tensor(
                f"{name}.gate.e_score_correction_bias", count, dtype=torch.float32
            )
        groups = mixture.groups, mixture.groups_chosen
        self.router = MoEGate(mixture.chosen, mixture.normalized, mixture.scale, bias, *groups)
        names = [f"{name}.experts.{index}" for index in self.held]
        self.gate_up = weights.experts(
            [{f"{n}.gate_proj": inner, f"{n}.up_proj": inner} for n in names], hidden, gated=True
        )
        self.down = weights.experts([{f"{n}.down_proj": hidden} for n in names], inner)
        self.shared = None
        if mixture.shared_size:
            self.shared = Mlp(weights, f"{name}.shared_experts", arch, mixture.shared_size)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None = None) -> Tensor:
        ops = self.kernels
        x = ops.norm(x, norm) if norm else x
        routing = ops.route(ops.logits(x, self.gate), self.router)
        y = ops.experts(x, routing, self.gate_up, self.down, self.held.start)
        y = self.shared(x, None, y) if self.shared else y
        return y if residual is None else residual + y
