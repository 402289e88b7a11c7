"""Computes a mixture of experts. Every rank routes every token, and runs only its own experts."""

import torch
from torch import Tensor

from splitflash.kernels.interface import ExpertChoices, MoEGate, Norm
from splitflash.models.layers.expert_weights import load_experts
from splitflash.models.layers.mlp import Mlp
from splitflash.models.layers.norm import load_norm, load_optional_norm
from splitflash.models.spec import Architecture, LatentSpec, MoESpec, ParallelExpertsSpec
from splitflash.models.weights import Weights


class MoE:
    def __init__(
        self, spec: MoESpec, weights: Weights, prefix: str, architecture: Architecture
    ) -> None:
        self.kernels = weights.kernels
        name = f"{prefix}.{spec.name}" if spec.name else prefix
        hidden_size = architecture.hidden_size
        self.router_norm = load_optional_norm(spec.router_norm, weights, name, hidden_size)
        router = f"{name}.{spec.router_name}"
        self.router_proj = weights.matrix(
            {router: spec.num_experts}, hidden_size, is_sensitive=True
        )
        # Some routers are stored in float32, since rounding them would change tokens' choices.
        self.router_correction = weights.rounding_error(router, spec.num_experts, hidden_size)
        self.router_logit_scale = spec.router_logit_scale
        self.gate = _load_gate(spec, weights, name)

        self.latent = None
        width = hidden_size
        if spec.latent:
            self.latent = LatentProjections(spec.latent, weights, name, architecture)
            width = spec.latent.size
        self.num_experts = spec.num_experts
        self.first_expert_id = weights.tp_group.local_ids(spec.num_experts).start
        self.gate_up_proj, self.down_proj = load_experts(
            spec, weights, f"{name}.experts", width, architecture.activation
        )
        self.expert_output_norm = load_optional_norm(spec.expert_output_norm, weights, name, width)

        self.shared_expert = None
        if spec.shared_expert:
            self.shared_expert = Mlp(spec.shared_expert, weights, name, architecture)
        self.shared_expert_gate = None
        if spec.shared_expert_gate_name:
            self.shared_expert_gate = weights.matrix(
                {f"{name}.{spec.shared_expert_gate_name}": 1}, inputs=hidden_size, is_sensitive=True
            )

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """Return this rank's term of `residual + experts(norm(x))`."""
        kernels = self.kernels
        normed = kernels.norm(x, norm) if norm else x
        choices = self._route(kernels.norm(x, self.router_norm) if self.router_norm else normed)
        if self.latent:
            y = self.latent.from_latent(self._run_experts(self.latent.to_latent(normed), choices))
        else:
            y = self._run_experts(normed, choices)

        if self.shared_expert and self.shared_expert_gate:
            shared = self.shared_expert(normed, norm=None, residual=None)
            shared_gate = kernels.linear(normed, self.shared_expert_gate)
            y = kernels.sigmoid_gate(shared, shared_gate, residual=y)
        elif self.shared_expert:
            y = self.shared_expert(normed, norm=None, residual=y)
        return y if residual is None else kernels.add_residual(y, residual)

    def _route(self, x: Tensor) -> ExpertChoices:
        router_logits = self.kernels.logits(x, self.router_proj)
        if self.router_correction:
            correction = self.kernels.logits(x, self.router_correction)
            router_logits = self.kernels.add_residual(correction, router_logits)
        if self.router_logit_scale != 1:
            router_logits = self.kernels.scale(router_logits, self.router_logit_scale)
        return self.kernels.route(router_logits, self.gate)

    def _run_experts(self, x: Tensor, choices: ExpertChoices) -> Tensor:
        return self.kernels.experts(
            x,
            choices,
            self.gate_up_proj,
            self.down_proj,
            self.first_expert_id,
            self.expert_output_norm,
            self.num_experts,
        )


class LatentProjections:
    """Takes tokens to the experts' width and back. Ranks split both matrices by that width.

    Whole copies would save two collectives, but would be more for a rank to read than the experts
    that a token chooses there.
    """

    def __init__(
        self, spec: LatentSpec, weights: Weights, name: str, architecture: Architecture
    ) -> None:
        hidden_size = architecture.hidden_size
        self.kernels = weights.kernels
        self.tp_group = weights.tp_group
        self.shard = weights.shard(spec.size, multiple_of=architecture.quant_group_size)
        input_proj = f"{name}.{spec.input_proj_name}"
        output_proj = f"{name}.{spec.output_proj_name}"
        self.input_proj = weights.matrix({input_proj: weights.shard(spec.size)}, inputs=hidden_size)
        self.input_norm = load_norm(spec.input_norm, weights, name, spec.size)
        self.output_proj = weights.matrix({output_proj: hidden_size}, inputs=self.shard)

    def to_latent(self, x: Tensor) -> Tensor:
        """Return the experts' input, whole on every rank."""
        local_columns = self.kernels.linear(x, self.input_proj)
        latent = self.tp_group.all_gather_columns(local_columns, self.shard.full_size)
        return self.kernels.norm(latent, self.input_norm)

    def from_latent(self, expert_term: Tensor) -> Tensor:
        """Take this rank's term of the experts' sum, and return its term of the projected sum."""
        local_columns = self.tp_group.all_reduce(expert_term)[:, self.shard.local]
        return self.kernels.linear(local_columns.contiguous(), self.output_proj)


class ParallelExperts:
    """Runs experts beside a layer's MLP."""

    def __init__(
        self, spec: ParallelExpertsSpec, weights: Weights, prefix: str, architecture: Architecture
    ) -> None:
        self.kernels = weights.kernels
        self.tp_group = weights.tp_group
        hidden_size = architecture.hidden_size
        self.input_norm = load_norm(spec.input_norm, weights, prefix, hidden_size)
        self.experts = MoE(spec.experts, weights, prefix, architecture)
        self.output_norm = load_norm(spec.output_norm, weights, prefix, hidden_size)
        self.mlp_output_norm = load_norm(spec.mlp_output_norm, weights, prefix, hidden_size)

    def __call__(self, stream: Tensor, mlp_output: Tensor) -> Tensor:
        """Return the sum of the two normed outputs. It is whole, and not a rank's term."""
        output = self.tp_group.all_reduce(self.experts(stream, self.input_norm, residual=None))
        normed_mlp_output = self.kernels.norm(mlp_output, self.mlp_output_norm)
        return self.kernels.add_residual(output, normed_mlp_output, self.output_norm)


def _load_gate(spec: MoESpec, weights: Weights, name: str) -> MoEGate:
    def load_by_expert(tensor_name: str | None) -> Tensor | None:
        if tensor_name is None:
            return None
        return weights.tensor(f"{name}.{tensor_name}", spec.num_experts, dtype=torch.float32)

    return MoEGate(
        top_k=spec.num_experts_per_token,
        normalized=spec.renormalize,
        scale=spec.routed_scale,
        bias=load_by_expert(spec.score_bias_name),
        num_groups=spec.num_groups,
        num_groups_chosen=spec.num_groups_per_token,
        expert_scales=load_by_expert(spec.expert_scales_name),
    )
