"""Computes a mixture of experts. Every rank routes every token, and runs only its own experts."""

import torch
from torch import Tensor

from splitflash.kernels.interface import MoEGate, Norm
from splitflash.models.layers.mlp import Mlp
from splitflash.models.spec import Architecture, MoESpec
from splitflash.models.weights import Weights


class MoE:
    def __init__(
        self, spec: MoESpec, weights: Weights, prefix: str, architecture: Architecture
    ) -> None:
        self.kernels = weights.kernels
        name = f"{prefix}.{spec.name}"
        hidden_size = architecture.hidden_size
        self.router_proj = weights.matrix(
            {f"{name}.gate": spec.num_experts}, inputs=hidden_size, exact=True
        )
        self.gate = _load_gate(spec, weights, name)

        local_expert_ids = weights.tp_group.local_ids(spec.num_experts)
        self.first_expert_id = local_expert_ids.start
        size = spec.intermediate_size
        gate_up_projs = []
        down_projs = []
        for expert_id in range(spec.num_experts):
            expert = f"{name}.experts.{expert_id}"
            if expert_id in local_expert_ids:
                gate_up_projs.append({f"{expert}.gate_proj": size, f"{expert}.up_proj": size})
                down_projs.append({f"{expert}.down_proj": hidden_size})
            else:
                weights.skip(expert)  # another rank reads it
        self.gate_up_proj = weights.expert_matrices(gate_up_projs, inputs=hidden_size, gated=True)
        self.down_proj = weights.expert_matrices(down_projs, inputs=size)

        self.shared_expert = None
        if spec.shared_expert:
            self.shared_expert = Mlp(spec.shared_expert, weights, name, architecture)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """Return this rank's term of `residual + experts(norm(x))`."""
        kernels = self.kernels
        if norm:
            x = kernels.norm(x, norm)
        router_logits = kernels.logits(x, self.router_proj)
        choices = kernels.route(router_logits, self.gate)
        y = kernels.experts(x, choices, self.gate_up_proj, self.down_proj, self.first_expert_id)
        if self.shared_expert:
            y = self.shared_expert(x, norm=None, residual=y)
        return y if residual is None else residual + y


def _load_gate(spec: MoESpec, weights: Weights, name: str) -> MoEGate:
    bias = None
    if spec.score_bias_name:
        bias_name = f"{name}.{spec.score_bias_name}"
        bias = weights.tensor(bias_name, spec.num_experts, dtype=torch.float32)
    return MoEGate(
        top_k=spec.num_experts_per_token,
        normalized=spec.renormalize,
        scale=spec.routed_scale,
        bias=bias,
        num_groups=spec.num_groups,
        num_groups_chosen=spec.num_groups_per_token,
    )
