"""Computes a mixture of experts. Every rank routes every token, and runs only its own experts."""

import torch
from torch import Tensor

from splitflash.kernels.interface import Matrix, MoEGate, Norm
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

        expert_ids = weights.tp_group.local_ids(spec.num_experts)
        self.first_expert_id = expert_ids.start
        is_stacked = f"{name}.experts.gate_up_proj" in weights
        load_experts = _load_stacked_experts if is_stacked else _load_single_experts
        self.gate_up_proj, self.down_proj = load_experts(
            spec, weights, f"{name}.experts", expert_ids, hidden_size
        )

        self.shared_expert = None
        if spec.shared_expert:
            self.shared_expert = Mlp(spec.shared_expert, weights, name, architecture)
        self.shared_expert_gate = None
        if spec.shared_expert_gate_name:
            self.shared_expert_gate = weights.matrix(
                {f"{name}.{spec.shared_expert_gate_name}": 1}, inputs=hidden_size, exact=True
            )

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """Return this rank's term of `residual + experts(norm(x))`."""
        kernels = self.kernels
        if norm:
            x = kernels.norm(x, norm)
        router_logits = kernels.logits(x, self.router_proj)
        choices = kernels.route(router_logits, self.gate)
        y = kernels.experts(x, choices, self.gate_up_proj, self.down_proj, self.first_expert_id)
        if self.shared_expert and self.shared_expert_gate:
            shared = self.shared_expert(x, norm=None, residual=None)
            y = kernels.sigmoid_gate(shared, kernels.linear(x, self.shared_expert_gate), residual=y)
        elif self.shared_expert:
            y = self.shared_expert(x, norm=None, residual=y)
        return y if residual is None else residual + y


def _load_single_experts(
    spec: MoESpec, weights: Weights, name: str, expert_ids: range, hidden_size: int
) -> tuple[Matrix, Matrix]:
    """Load the gate and up projections, and the down projections, from a module for each expert."""
    size = spec.intermediate_size
    gate_up_projs = []
    down_projs = []
    for expert_id in range(spec.num_experts):
        expert = f"{name}.{expert_id}"
        if expert_id in expert_ids:
            gate_up_projs.append({f"{expert}.gate_proj": size, f"{expert}.up_proj": size})
            down_projs.append({f"{expert}.down_proj": hidden_size})
        else:
            weights.skip(expert)  # another rank reads it
    return (
        weights.expert_matrices(gate_up_projs, inputs=hidden_size, gated=True),
        weights.expert_matrices(down_projs, inputs=size),
    )


def _load_stacked_experts(
    spec: MoESpec, weights: Weights, name: str, expert_ids: range, hidden_size: int
) -> tuple[Matrix, Matrix]:
    """Load the same from two tensors that hold all experts. An expert's gate comes first."""
    gate_up_shape = (spec.num_experts, 2 * spec.intermediate_size, hidden_size)
    down_shape = (spec.num_experts, hidden_size, spec.intermediate_size)
    return (
        weights.stacked_expert_matrices(
            f"{name}.gate_up_proj", gate_up_shape, expert_ids, gated=True
        ),
        weights.stacked_expert_matrices(f"{name}.down_proj", down_shape, expert_ids),
    )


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
