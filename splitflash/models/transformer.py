"""One transformer for Llama, Qwen2 and Qwen3. Drafters are built from the same layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.kernels.base import Batch, Norm, Rotary
from splitflash.models.spec import Architecture, ModelSpec
from splitflash.models.weights import Weights


def rope_table(arch: Architecture, positions: int, device: str) -> Tensor:
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(arch.rope_frequencies))
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * arch.rope_scale).to(device)


def load_rotary(weights: Weights, attention: str, arch: Architecture, table: Tensor) -> Rotary:
    if not arch.qk_norm:
        return Rotary(table, None, None)
    q, k = (weights.norm(f"{attention}.{x}_norm", arch.head_dim, arch.norm_eps) for x in "qk")
    return Rotary(table, q, k)


class Layer:
    def __init__(
        self,
        weights: Weights,
        name: str,
        index: int,
        arch: Architecture,
        rope: Tensor,
        attention_inputs: int | None = None,
    ) -> None:
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        hidden, inner = arch.hidden_size, arch.intermediate_size
        q, kv = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim

        self.kernels, self.index, self.sees = weights.kernels, index, arch.layers[index]
        self.attention_norm = weights.norm(f"{name}.input_layernorm", hidden, arch.norm_eps)
        self.qkv = weights.matrix(
            {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv},
            attention_inputs or hidden,
        )
        self.rotary = load_rotary(weights, attn, arch, rope)
        self.out = weights.matrix({f"{attn}.o_proj": hidden}, q)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", hidden, arch.norm_eps)
        self.gate_up = weights.matrix(
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, gated=True
        )
        self.down = weights.matrix({f"{mlp}.down_proj": hidden}, inner)

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        x = self.attend(x, cache, batch, self.attention_norm, residual=x)
        return self.feed(x, self.mlp_norm, residual=x)

    def attend(
        self,
        x: Tensor,
        cache: Tensor,
        batch: Batch,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        ops, sees = self.kernels, self.sees
        qkv = ops.linear(x, self.qkv, norm)
        q = ops.rope_store(qkv, self.rotary, cache, self.index, batch)  # [token, head, dim]
        mixed = ops.attention(q, cache, self.index, batch, sees.causal, sees.window)
        return ops.linear(mixed, self.out, residual=residual)

    def feed(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        ops = self.kernels
        return ops.linear(ops.linear(x, self.gate_up, norm), self.down, residual=residual)


class Transformer:
    def __init__(
        self, spec: ModelSpec, weights: Weights, positions: int, taps: Sequence[int] = ()
    ) -> None:
        arch = spec.architecture
        self.taps = taps
        rope = rope_table(arch, positions, weights.device)
        self.kernels = weights.kernels
        self.embedding = weights.matrix({"model.embed_tokens": arch.vocab_size}, arch.hidden_size)
        self.layers = [
            Layer(weights, f"model.layers.{i}", i, arch, rope) for i in range(len(arch.layers))
        ]
        self.norm = weights.norm("model.norm", arch.hidden_size, arch.norm_eps)
        self.head = self.embedding
        if not spec.tied_head:
            self.head = weights.matrix({"lm_head": arch.vocab_size}, arch.hidden_size)

    def __call__(self, tokens: Tensor, cache: Tensor, batch: Batch) -> list[Tensor]:
        """The final states, `[token, hidden]`, and then the outputs of the layers in `taps`.

        The embedding counts as layer -1, and the final norm as the layer after the last.
        """
        return self.kernels.replay(self._forward, cache, batch, tokens)

    def _forward(self, cache: Tensor, batch: Batch, tokens: Tensor) -> list[Tensor]:
        x = self.kernels.embed(tokens, self.embedding)
        tapped = {-1: x}
        for layer in self.layers:
            x = layer(x, cache, batch)
            if layer.index in self.taps:
                tapped[layer.index] = x
        x = tapped[len(self.layers)] = self.kernels.norm(x, self.norm)
        return [x, *(tapped[index] for index in self.taps)]

    def logits(self, states: Tensor) -> Tensor:
        return self.kernels.logits(states, self.head)
