"""Computes grouped-query attention over a paged KV cache. Ranks split it by heads."""

from collections.abc import Sequence

from torch import Tensor

from splitflash.kernels.interface import Caches, Matrix, Norm, Rotary
from splitflash.models.cache_groups import CacheLocation
from splitflash.models.layers.rope import RopeTables
from splitflash.models.spec import AttentionSpec, NormSpec
from splitflash.models.weights import Shard, Weights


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
        self.causal = spec.causal
        self.window = spec.window
        self.cache_group, self.cache_index = cache_location

        name = f"{prefix}.{spec.name}"
        q_shard = weights.shard_heads(spec.num_heads, spec.head_dim)
        kv_shard = weights.shard_heads(spec.num_kv_heads, spec.head_dim)
        q_outputs: Shard | list[Shard] = q_shard
        self.gate_proj = None
        if spec.has_output_gate:
            q_outputs, gate_outputs = weights.shard_head_parts(spec.num_heads, [spec.head_dim] * 2)
            self.gate_proj = weights.matrix({f"{name}.q_proj": gate_outputs}, inputs=input_size)
        self.qkv_proj = weights.matrix(
            {f"{name}.q_proj": q_outputs, f"{name}.k_proj": kv_shard, f"{name}.v_proj": kv_shard},
            inputs=input_size,
        )
        self.rotary = load_rotary(spec, weights, prefix, rope_tables)
        self.o_proj = weights.matrix({f"{name}.o_proj": hidden_size}, inputs=q_shard)

    def __call__(
        self, x: Tensor, caches: Caches, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        """Store the tokens' KV, and return this rank's term of `residual + attention(norm(x))`."""
        kernels = self.kernels
        pages, metadata = caches[self.cache_group]
        qkv = kernels.linear(x, self.qkv_proj, norm)
        q = kernels.rope_store(qkv, self.rotary, pages, self.cache_index, metadata)
        output = kernels.attention(q, pages, self.cache_index, metadata, self.causal, self.window)
        if self.gate_proj:
            output = kernels.sigmoid_gate(output, kernels.linear(x, self.gate_proj, norm))
        return kernels.linear(output, self.o_proj, residual=residual)


def load_rotary(
    spec: AttentionSpec, weights: Weights, prefix: str, rope_tables: RopeTables
) -> Rotary:
    """Load what Q and K pass through in the layer `prefix`: their norms, if any, and RoPE."""

    def load_norm(norm: NormSpec | None) -> Norm | None:
        if norm is None:
            return None
        name = f"{prefix}.{spec.name}.{norm.name}"
        return weights.norm(name, spec.head_dim, norm.eps, is_centred=norm.is_centred)

    return Rotary(rope_tables.get(spec.rope), load_norm(spec.q_norm), load_norm(spec.k_norm))


def load_kv_proj(
    spec: AttentionSpec, weights: Weights, prefixes: Sequence[str], input_size: int
) -> Matrix:
    """Load the K and V projections of these layers as one matrix, for writing draft KV."""
    kv_shard = weights.shard_heads(spec.num_kv_heads, spec.head_dim)
    outputs = {}
    for prefix in prefixes:
        outputs[f"{prefix}.{spec.name}.k_proj"] = kv_shard
        outputs[f"{prefix}.{spec.name}.v_proj"] = kv_shard
    return weights.matrix(outputs, inputs=input_size)
