"""One transformer for Llama, Qwen2 and Qwen3. Drafters are built from the same layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.kernels.base import Batch, Matrix, Norm, Rotary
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


class Stream(NamedTuple):
    """The residual stream on its way into a norm, which is applied already or left to a product."""

    value: Tensor
    operand: Tensor
    norm: Norm | None  # still to be applied to the operand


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

    def __call__(self, x: Stream, cache: Tensor, batch: Batch, next_norm: Norm) -> Stream:
        x = self._add(x, self._mix(x.operand, x.norm, cache, batch), self.out, self.mlp_norm)
        inner = self.kernels.linear(x.operand, self.gate_up, x.norm)
        return self._add(x, inner, self.down, next_norm)

    def attend(
        self, x: Tensor, cache: Tensor, batch: Batch, residual: Tensor | None = None
    ) -> Tensor:
        return self.kernels.linear(self._mix(x, None, cache, batch), self.out, residual=residual)

    def feed(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        ops = self.kernels
        return ops.linear(ops.linear(x, self.gate_up, norm), self.down, residual=residual)

    def _mix(self, x: Tensor, norm: Norm | None, cache: Tensor, batch: Batch) -> Tensor:
        ops, sees = self.kernels, self.sees
        qkv = ops.linear(x, self.qkv, norm)
        q = ops.rope_store(qkv, self.rotary, cache, self.index, batch)  # [token, head, dim]
        return ops.attention(q, cache, self.index, batch, sees.causal, sees.window)

    def _add(self, stream: Stream, x: Tensor, matrix: Matrix, norm: Norm) -> Stream:
        ops = self.kernels
        if ops.fuses_products:
            value = ops.linear(x, matrix, residual=stream.value)
            return Stream(value, value, norm)
        return Stream(*ops.add_norm(ops.linear(x, matrix), stream.value, norm), None)


def pass_through(
    layers: Sequence[Layer], final_norm: Norm, x: Tensor, cache: Tensor, batch: Batch
) -> Iterator[Tensor]:
    """Each layer's output, and then the last one's norm."""
    first, *norms = *(layer.attention_norm for layer in layers), final_norm
    stream = Stream(x, x, first)
    for layer, norm in zip(layers, norms, strict=True):
        stream = layer(stream, cache, batch, norm)
        yield stream.value
    yield layer.kernels.norm(stream.operand, stream.norm) if stream.norm else stream.operand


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
        tapped, outputs = {-1: x}, pass_through(self.layers, self.norm, x, cache, batch)
        for index, x in enumerate(outputs):
            if index in self.taps:
                tapped[index] = x
        return [x, *(tapped[index] for index in self.taps)]

    def logits(self, states: Tensor) -> Tensor:
        return self.kernels.logits(states, self.head)
