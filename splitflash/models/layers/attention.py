"""Computes grouped-query attention over a paged KV cache. Ranks split it by heads."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splitflash.kernels.interface import AttentionOptions, Caches, Matrix, Norm, Rotary
from splitflash.models.cache_groups import CacheLocation
from splitflash.models.layers.norm import load_norm, load_optional_norm
from splitflash.models.layers.rope import RopeTables
from splitflash.models.spec import AttentionSpec
from splitflash.models.weights import Outputs, Shard, Weights


class Attention:
    def __init__(
        self,
        spec: AttentionSpec,
        weights: Weights,
        prefix: str,
        *,
        input_size: int,
        hidden_size: int,
        rope_tables: RopeTables,
        cache_location: CacheLocation,
    ) -> None:
        self.kernels = weights.kernels
        self.head_dim = spec.head_dim
        self.cache_group, self.cache_index = cache_location

        name = f"{prefix}.{spec.name}"
        q_shard = weights.shard_heads(spec.num_heads, spec.head_dim)
        q_outputs = _in_rope_order(spec, q_shard)
        gate_outputs: Shard | list[Shard] = q_shard
        if spec.output_gate_name == "q_proj":
            q_outputs, gate_outputs = weights.shard_head_parts(spec.num_heads, [spec.head_dim] * 2)
        self.gate_proj = None
        if spec.output_gate_name:
            gate_name = f"{name}.{spec.output_gate_name}"
            self.gate_proj = weights.matrix({gate_name: gate_outputs}, inputs=input_size)
        self.qkv_proj = weights.matrix(
            {f"{name}.q_proj": q_outputs, **_kv_outputs(spec, weights, name)}, inputs=input_size
        )
        self.norm_across_heads = None
        if spec.norms_span_heads:
            self.norm_across_heads = QKNormAcrossHeads(spec, weights, name)
        self.rotary = load_rotary(spec, weights, prefix, rope_tables)
        self.options = AttentionOptions(
            causal=spec.causal,
            window=spec.window,
            scale=spec.scale,
            sinks=_load_sinks(spec, weights, name),
        )
        self.output_norm = load_optional_norm(spec.output_norm, weights, name, spec.head_dim)
        self.o_proj = weights.matrix({f"{name}.o_proj": hidden_size}, inputs=q_shard)

    def __call__(
        self, x: Tensor, caches: Caches, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        """Store the tokens' KV, and return this rank's term of `residual + attention(norm(x))`."""
        kernels = self.kernels
        pages, metadata = caches[self.cache_group]
        qkv = kernels.linear(x, self.qkv_proj, norm)
        if self.norm_across_heads:
            qkv = self.norm_across_heads(qkv)
        q = kernels.rope_store(qkv, self.rotary, pages, self.cache_index, metadata)
        output = kernels.attention(q, pages, self.cache_index, metadata, self.options)
        if self.output_norm:
            output = kernels.norm(output.view(-1, self.head_dim), self.output_norm).view_as(output)
        if self.gate_proj:
            output = kernels.sigmoid_gate(output, kernels.linear(x, self.gate_proj, norm))
        return kernels.linear(output, self.o_proj, residual=residual)


class QKNormAcrossHeads:
    """Norms all of a token's queries together, and all of its keys, although ranks split them."""

    def __init__(self, spec: AttentionSpec, weights: Weights, name: str) -> None:
        assert spec.q_norm and spec.k_norm
        self.kernels = weights.kernels
        self.tp_group = weights.tp_group
        q_shard = weights.shard_heads(spec.num_heads, spec.head_dim)
        k_shard = weights.shard_heads(spec.num_kv_heads, spec.head_dim)
        q_norm = load_norm(spec.q_norm, weights, name, q_shard.full_size)
        k_norm = load_norm(spec.k_norm, weights, name, k_shard.full_size)
        self.q_norm = replace(q_norm, weight=q_norm.weight[q_shard.local].clone())
        self.k_norm = replace(k_norm, weight=k_norm.weight[k_shard.local].clone())

    def __call__(self, qkv: Tensor) -> Tensor:
        q_width = len(self.q_norm.weight)
        k_width = len(self.k_norm.weight)
        mean_squares = self.kernels.qk_mean_squares(qkv, q_width, k_width)
        if self.tp_group.world_size > 1:
            # Every head is on equally many ranks, so this is right for replicated KV heads too.
            mean_squares = self.tp_group.all_reduce(mean_squares) / self.tp_group.world_size
        return self.kernels.norm_qk(qkv, mean_squares, self.q_norm, self.k_norm)


def load_rotary(
    spec: AttentionSpec, weights: Weights, prefix: str, rope_tables: RopeTables
) -> Rotary:
    """Load what each head passes through in the layer `prefix`: its norm, if any, and RoPE."""
    name = f"{prefix}.{spec.name}"
    q_norm = k_norm = None
    if not spec.norms_span_heads:
        q_norm = load_optional_norm(spec.q_norm, weights, name, spec.head_dim)
        k_norm = load_optional_norm(spec.k_norm, weights, name, spec.head_dim)
    v_norm = load_optional_norm(spec.v_norm, weights, name, spec.head_dim)
    return Rotary(rope_tables.get(spec.rope), q_norm, k_norm, v_norm)


def load_kv_proj(
    spec: AttentionSpec, weights: Weights, prefixes: Sequence[str], input_size: int
) -> Matrix:
    """Load the K and V projections of these layers as one matrix, for writing draft KV."""
    outputs: dict[str, int | Shard | list[Shard]] = {}
    for prefix in prefixes:
        outputs |= _kv_outputs(spec, weights, f"{prefix}.{spec.name}")
    return weights.matrix(outputs, inputs=input_size)


def _kv_outputs(spec: AttentionSpec, weights: Weights, name: str) -> Outputs:
    shard = weights.shard_heads(spec.num_kv_heads, spec.head_dim)
    if spec.values_from_keys:
        # A second copy of these few rows lets the kernels find V where they always do.
        return {f"{name}.k_proj": [shard, shard]}
    return {f"{name}.k_proj": _in_rope_order(spec, shard), f"{name}.v_proj": shard}


def _in_rope_order(spec: AttentionSpec, shard: Shard) -> Shard | list[Shard]:
    """Order the rows of Q or K as the kernels pair them: each head's even rows, then its odd."""
    if not spec.has_interleaved_rope:
        return shard
    return [
        Shard(shard.full_size, slice(head_start + parity, head_start + spec.head_dim, 2))
        for head_start in range(shard.local.start, shard.local.stop, spec.head_dim)
        for parity in (0, 1)
    ]


def _load_sinks(spec: AttentionSpec, weights: Weights, name: str) -> Tensor | None:
    if spec.sinks_name is None:
        return None
    sinks = weights.tensor(f"{name}.{spec.sinks_name}", spec.num_heads, dtype=torch.float32)
    return sinks[weights.shard_heads(spec.num_heads, head_dim=1).local].clone()
