"""Puts parts together into a decoder layer, and runs a stack of such layers.

With tensor parallelism, a part returns its rank's term of a sum, and the layer all-reduces it.
"""

from collections.abc import Container, Sequence
from functools import partial

from torch import Tensor

from splitflash.kernels.interface import Caches, Forward, Norm
from splitflash.models.cache_groups import CacheGroup, locate_layer
from splitflash.models.layers.attention import Attention
from splitflash.models.layers.delta_net import GatedDeltaNet
from splitflash.models.layers.mlp import Mlp
from splitflash.models.layers.moe import MoE, ParallelExperts
from splitflash.models.layers.norm import load_norm
from splitflash.models.layers.residual import Residual
from splitflash.models.layers.rope import RopeTables
from splitflash.models.spec import Architecture, DeltaNetSpec, MoESpec
from splitflash.models.weights import Weights


class DecoderLayer:
    def __init__(
        self,
        architecture: Architecture,
        layer_id: int,
        weights: Weights,
        prefix: str,
        *,
        rope_tables: RopeTables,
        cache_groups: Sequence[CacheGroup],
        mixer_input_size: int | None = None,
    ) -> None:
        """Load the layer that the checkpoint calls `prefix`.

        `mixer_input_size` is for EAGLE-3, whose attention reads more than one hidden state.
        """
        spec = architecture.layers[layer_id]
        hidden_size = architecture.hidden_size
        self.kernels = weights.kernels
        self.tp_group = weights.tp_group

        self.mixer_norm = load_norm(spec.mixer_norm, weights, prefix, hidden_size)
        cache_location = locate_layer(cache_groups, layer_id)
        self.mixer: Attention | GatedDeltaNet
        if isinstance(spec.mixer, DeltaNetSpec):
            self.mixer = GatedDeltaNet(
                spec.mixer,
                weights,
                prefix,
                hidden_size=hidden_size,
                cache_index=cache_location.layer_index,
            )
        else:
            self.mixer = Attention(
                spec.mixer,
                weights,
                prefix,
                input_size=mixer_input_size or hidden_size,
                hidden_size=hidden_size,
                rope_tables=rope_tables,
                cache_location=cache_location,
            )
        self.feed_forward_norm = load_norm(spec.feed_forward_norm, weights, prefix, hidden_size)
        self.feed_forward: Mlp | MoE
        if isinstance(spec.feed_forward, MoESpec):
            self.feed_forward = MoE(spec.feed_forward, weights, prefix, architecture)
        else:
            self.feed_forward = Mlp(spec.feed_forward, weights, prefix, architecture)
        self.parallel_experts = None
        if spec.parallel_experts:
            self.parallel_experts = ParallelExperts(
                spec.parallel_experts, weights, prefix, architecture
            )

        self.is_pre_norm_only = spec.is_pre_norm_only
        self.mixer_residual = Residual(spec.mixer_residual, weights, prefix, hidden_size)
        self.feed_forward_residual = Residual(
            spec.feed_forward_residual, weights, prefix, hidden_size
        )

    def forward(self, x: Tensor, caches: Caches) -> Tensor:
        """Return the layer's output."""
        if self.is_pre_norm_only:  # the norms and the residual sums then happen inside the matmuls
            x = self.run_mixer(x, caches, norm=self.mixer_norm, residual=x)
            return self.run_feed_forward(x, norm=self.feed_forward_norm, residual=x)

        branch = self.run_mixer(self.kernels.norm(x, self.mixer_norm), caches)
        x = self.mixer_residual(x, branch)
        branch = self.run_feed_forward(self.kernels.norm(x, self.feed_forward_norm))
        if self.parallel_experts:
            branch = self.parallel_experts(x, mlp_output=branch)
        return self.feed_forward_residual(x, branch)

    def forward_with_add_norm(
        self, x: Tensor, normed: Tensor, caches: Caches, next_norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Run a pre-norm layer, and fuse each residual sum with the norm that follows it.

        `normed` is `mixer_norm(x)`. The result is the layer's output, and `next_norm` of it.
        """
        x, normed = self.kernels.add_norm(self.run_mixer(normed, caches), x, self.feed_forward_norm)
        return self.kernels.add_norm(self.run_feed_forward(normed), x, next_norm)

    def run_mixer(
        self, x: Tensor, caches: Caches, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Return `residual + mixer(norm(x))`."""
        if self.tp_group.rank > 0:
            residual = None  # the sum over the ranks must count it only once
        return self.tp_group.all_reduce(self.mixer(x, caches, norm, residual))

    def run_feed_forward(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Return `residual + feed_forward(norm(x))`."""
        if self.tp_group.rank > 0:
            residual = None
        return self.tp_group.all_reduce(self.feed_forward(x, norm, residual))


def run_layers(
    layers: Sequence[DecoderLayer],
    final_norm: Norm,
    x: Tensor,
    caches: Caches,
    kept_layer_ids: Container[int] = (),
) -> tuple[Tensor, dict[int, Tensor]]:
    """Return the final hidden states, after their norm, and the outputs of the kept layers."""
    kernels = layers[0].kernels
    kept = {}
    if kernels.fuses_norm_and_residual or not all(layer.is_pre_norm_only for layer in layers):
        for layer_id, layer in enumerate(layers):
            x = layer.forward(x, caches)
            if layer_id in kept_layer_ids:
                kept[layer_id] = x
        return kernels.norm(x, final_norm), kept

    next_norms = [*(layer.mixer_norm for layer in layers[1:]), final_norm]
    normed = kernels.norm(x, layers[0].mixer_norm)
    for layer_id, layer in enumerate(layers):
        x, normed = layer.forward_with_add_norm(x, normed, caches, next_norms[layer_id])
        if layer_id in kept_layer_ids:
            kept[layer_id] = x
    return normed, kept


def with_replay(forward: Forward, weights: Weights) -> Forward:
    """Let the back end record `forward` and replay it, which saves the cost of its Python.

    Such a function may call only kernels, and take views. Collectives cannot be recorded, so a
    pass that has them is returned as it is.
    """
    if weights.tp_group.world_size > 1:
        return forward
    return partial(weights.kernels.replay, forward)
