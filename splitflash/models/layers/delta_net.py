"""Computes a gated delta net over a request's recurrent state. Ranks split it by key heads.

`kernels/interface/delta_net.py` has the maths.
"""

import torch
from torch import Tensor

from splitflash.kernels.interface import Caches, DeltaRule, Norm, StateCaches
from splitflash.models.cache_groups import CONV_STATE, PENDING_INPUTS, RECURRENT_STATE
from splitflash.models.spec import DeltaNetSpec
from splitflash.models.weights import Outputs, Shard, Weights


class GatedDeltaNet:
    def __init__(
        self,
        spec: DeltaNetSpec,
        weights: Weights,
        prefix: str,
        *,
        hidden_size: int,
        cache_index: int,
    ) -> None:
        self.kernels = weights.kernels
        self.cache_index = cache_index

        name = f"{prefix}.{spec.name}"
        find_outputs = _fused_outputs if spec.has_fused_projections else _separate_outputs
        qkvz_outputs, ba_outputs = find_outputs(spec, weights, name)
        self.qkvz_proj = weights.matrix(qkvz_outputs, inputs=hidden_size)
        # This is a matrix of its own, since quantized checkpoints leave it unquantized.
        self.ba_proj = weights.matrix(ba_outputs, inputs=hidden_size, is_sensitive=True)
        self.rule = _load_rule(spec, weights, name)
        value_shard = weights.shard_heads(spec.num_value_heads, spec.value_dim)
        self.out_proj = weights.matrix({f"{name}.out_proj": hidden_size}, inputs=value_shard)

    def __call__(
        self, x: Tensor, caches: Caches, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        """Return this rank's term of `residual + delta_net(norm(x))`.

        The state moves on by the tokens of each sequence that has no drafts.
        """
        kernels = self.kernels
        qkvz = kernels.linear(x, self.qkvz_proj, norm)
        ba = kernels.linear(x, self.ba_proj, norm)
        y = kernels.gated_delta_rule(qkvz, ba, self.rule, _state_caches(caches), self.cache_index)
        return kernels.linear(y, self.out_proj, residual=residual)

    def commit(self, num_tokens: Tensor, caches: Caches) -> None:
        """Move the state of each sequence that had drafts on, by the tokens that it keeps."""
        state_caches = _state_caches(caches)
        self.kernels.apply_pending_inputs(num_tokens, self.rule, state_caches, self.cache_index)


def _state_caches(caches: Caches) -> StateCaches:
    states, metadata = caches[RECURRENT_STATE]
    return StateCaches(states, caches[CONV_STATE].pages, caches[PENDING_INPUTS].pages, metadata)


def _separate_outputs(spec: DeltaNetSpec, weights: Weights, name: str) -> tuple[Outputs, Outputs]:
    """Say where this rank's q, k, v and z are in the checkpoint, and where its b and a are."""
    value_shard = weights.shard_heads(spec.num_value_heads, spec.value_dim)
    head_shard = weights.shard_heads(spec.num_value_heads, head_dim=1)
    return (
        {f"{name}.in_proj_qkv": _shard_qkv(spec, weights), f"{name}.in_proj_z": value_shard},
        {f"{name}.in_proj_b": head_shard, f"{name}.in_proj_a": head_shard},
    )


def _fused_outputs(spec: DeltaNetSpec, weights: Weights, name: str) -> tuple[Outputs, Outputs]:
    """Say the same of projections that have all parts of one key head, and then of the next."""
    heads_per_key_head = spec.num_value_heads // spec.num_key_heads
    values_size = heads_per_key_head * spec.value_dim
    part_sizes = [spec.key_dim, spec.key_dim, values_size, values_size]
    q, k, v, z = weights.shard_head_parts(spec.num_key_heads, part_sizes)
    b, a = weights.shard_head_parts(spec.num_key_heads, [heads_per_key_head] * 2)
    return {f"{name}.in_proj_qkvz": q + k + v + z}, {f"{name}.in_proj_ba": b + a}


def _shard_qkv(spec: DeltaNetSpec, weights: Weights) -> list[Shard]:
    """Return this rank's runs of a dimension that has all q, then all k, and then all v."""
    key_shard = weights.shard_heads(spec.num_key_heads, spec.key_dim)
    value_shard = weights.shard_heads(spec.num_value_heads, spec.value_dim)
    num_channels = spec.num_key_heads * spec.channels_per_key_head
    runs = []
    offset = 0
    for size, local in (key_shard, key_shard, value_shard):
        runs.append(Shard(num_channels, slice(offset + local.start, offset + local.stop)))
        offset += size
    return runs


def _load_rule(spec: DeltaNetSpec, weights: Weights, name: str) -> DeltaRule:
    def load(tensor_name: str, *shape: int) -> Tensor:
        return weights.tensor(f"{name}.{tensor_name}", *shape, dtype=torch.float32)

    qkv_shards = _shard_qkv(spec, weights)
    conv_weight = load("conv1d.weight", qkv_shards[0].full_size, 1, spec.conv_kernel_size)
    conv_weight = torch.cat([conv_weight[shard.local, 0] for shard in qkv_shards])
    heads = weights.shard_heads(spec.num_value_heads, head_dim=1).local
    return DeltaRule(
        conv_weight=conv_weight.T.contiguous(),
        decay_rates=load("A_log", spec.num_value_heads).exp()[heads].clone(),
        dt_bias=load("dt_bias", spec.num_value_heads)[heads].clone(),
        norm=weights.norm(f"{name}.{spec.norm.name}", spec.value_dim, spec.norm.eps),
    )
