"""One transformer for every family of model. Drafters are built from the same layer.

Among several ranks, each has some heads and a part of the MLP. Their results are summed.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.kernels.base import (
    Caches,
    Forward,
    Matrix,
    Norm,
    Rotary,
)
from splitflash.models.cache_groups import (
    CacheGroup,
    locate_layer,
)
from splitflash.models.mlp import Experts, Mlp
from splitflash.models.spec import Architecture, ModelSpec
from splitflash.models.vocab_table import VocabTable
from splitflash.models.weights import Weights


def rope_table(arch: Architecture, positions: int, device: str) -> Tensor:
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(arch.rope_frequencies))
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * arch.rope_scale).to(device)


def load_rotary(weights: Weights, attention: str, arch: Architecture, table: Tensor) -> Rotary:
    if not arch.qk_norm:
        return Rotary(table, None, None)
    q, k = (weights.norm(f"{attention}.{x}_norm", arch.head_dim, arch.norm_eps) for x in "qk")
    return Rotary(table, q, k)


def load_kv(weights: Weights, attentions: list[str], arch: Architecture, inputs: int) -> Matrix:
    """The projections of this rank's keys and values, for each of these attentions in turn."""
    kv = weights.heads(arch.num_kv_heads, arch.head_dim)
    return weights.matrix({f"{name}.{x}_proj": kv for name in attentions for x in "kv"}, inputs)


def replayed(forward: Forward, weights: Weights, arch: Architecture) -> Forward:
    """Through the back end's recorder, unless it has collectives or experts in it."""
    plain = weights.tp_group.world_size == 1 and not arch.mixture
    return partial(weights.kernels.replay, forward) if plain else forward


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
        groups: Sequence[CacheGroup],
        attention_inputs: int | None = None,
    ) -> None:
        attn, mlp, hidden = f"{name}.self_attn", f"{name}.mlp", arch.hidden_size
        q, kv = (
            weights.heads(count, arch.head_dim) for count in (arch.num_heads, arch.num_kv_heads)
        )

        self.kernels, self.tp_group = weights.kernels, weights.tp_group
        self.sees = arch.layers[index]
        self.group, self.index = locate_layer(groups, index)
        self.attention_norm = weights.norm(f"{name}.input_layernorm", hidden, arch.norm_eps)
        self.qkv = weights.matrix(
            {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv},
            attention_inputs or hidden,
        )
        self.rotary = load_rotary(weights, attn, arch, rope)
        self.out = weights.matrix({f"{attn}.o_proj": hidden}, q)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", hidden, arch.norm_eps)
        self.mlp = (
            Experts(weights, mlp, arch, arch.mixture)
            if arch.mixture and index in arch.mixture.layers
            else Mlp(weights, mlp, arch, arch.intermediate_size)
        )

    def __call__(self, x: Stream, caches: Caches, next_norm: Norm) -> Stream:
        x = self._add(x, partial(self.attend, x.operand, caches, x.norm), self.mlp_norm)
        return self._add(x, partial(self.feed, x.operand, x.norm), next_norm)

    def attend(
        self,
        x: Tensor,
        caches: Caches,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        ops, sees = self.kernels, self.sees
        cache, batch = caches[self.group]
        qkv = ops.linear(x, self.qkv, norm)
        q = ops.rope_store(qkv, self.rotary, cache, self.index, batch)  # [token, head, dim]
        mixed = ops.attention(q, cache, self.index, batch, sees.causal, sees.window)
        return self.tp_group.all_reduce(ops.linear(mixed, self.out, residual=self._once(residual)))

    def feed(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return self.tp_group.all_reduce(self.mlp(x, norm, self._once(residual)))

    def _once(self, residual: Tensor | None) -> Tensor | None:
        return None if self.tp_group.rank else residual

    def _add(self, stream: Stream, half: Callable[[Tensor | None], Tensor], norm: Norm) -> Stream:
        if self.kernels.fuses_products:
            value = half(stream.value)
            return Stream(value, value, norm)
        return Stream(*self.kernels.add_norm(half(None), stream.value, norm), None)


def pass_through(
    layers: Sequence[Layer], final_norm: Norm, x: Tensor, caches: Caches
) -> Iterator[Tensor]:
    """Each layer's output, and then the last one's norm."""
    first, *norms = *(layer.attention_norm for layer in layers), final_norm
    stream = Stream(x, x, first)
    for layer, norm in zip(layers, norms, strict=True):
        stream = layer(stream, caches, norm)
        yield stream.value
    yield layer.kernels.norm(stream.operand, stream.norm) if stream.norm else stream.operand


class Transformer:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        positions: int,
        groups: Sequence[CacheGroup],
        taps: Sequence[int] = (),
    ) -> None:
        arch = spec.architecture
        rope, shape = (
            rope_table(arch, positions, weights.device),
            (arch.vocab_size, arch.hidden_size),
        )
        self.kernels, self.taps = weights.kernels, taps
        self.embedding = self.head = VocabTable.load(
            weights, "model.embed_tokens", *shape, exact=True
        )
        self.layers = [
            Layer(weights, f"model.layers.{i}", i, arch, rope, groups)
            for i in range(len(arch.layers))
        ]
        self.norm = weights.norm("model.norm", arch.hidden_size, arch.norm_eps)
        if not spec.tied_head:
            self.head = VocabTable.load(weights, "lm_head", *shape, exact=True)
        self._pass = replayed(self._forward, weights, arch)

    def __call__(self, tokens: Tensor, caches: Caches) -> list[Tensor]:
        """The final states, `[token, hidden]`, and then the outputs of the layers in `taps`.

        The embedding counts as layer -1, and the final norm as the layer after the last.
        """
        return self._pass(caches, tokens)

    def _forward(self, caches: Caches, tokens: Tensor) -> list[Tensor]:
        x = self.embedding.rows(tokens)
        aux_hidden_states, outputs = {-1: x}, pass_through(self.layers, self.norm, x, caches)
        for index, x in enumerate(outputs):
            if index in self.taps:
                aux_hidden_states[index] = x
        return [x, *(aux_hidden_states[index] for index in self.taps)]

    def logits(self, states: Tensor) -> Tensor:
        return self.head.logits(states)
