"""The pieces that students are made of, in plain torch. They bear the checkpoints' names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.models.spec import ModelSpec
from splitflash.training.minibatch import Minibatch

NORM_EPS = 1e-6
_DAMPING = 0.05  # keeps whitened weights within what bfloat16 can hold


class Shape(NamedTuple):
    hidden: int
    inner: int
    heads: int
    num_kv_heads: int
    head_dim: int
    rope_theta: float

    def config(self, layers: int, model: ModelSpec) -> dict[str, Any]:
        return {
            "model_type": "qwen3",
            "vocab_size": model.architecture.vocab_size,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": NORM_EPS,
            "max_position_embeddings": model.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "tie_word_embeddings": False,
        }


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


class Norm(nn.Module):
    def __init__(self, width: int, start: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), start))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, NORM_EPS)


def unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)


def whitening(x: Tensor) -> Tensor:
    """A matrix that decorrelates the channels of `x`, and gives each about unit size."""
    scale = x.square().mean(dim=0).clamp(min=1e-12).rsqrt()
    values, vectors = torch.linalg.eigh((x * scale).T @ (x * scale) / len(x))
    return (vectors * (values.clamp(min=0) + _DAMPING).rsqrt()) @ vectors.T * scale


class Fuse(nn.Module):
    """`fc`, learned over whitened taps: a few of a model's channels dwarf all the others."""

    whitenings: Tensor

    def __init__(self, taps: Tensor) -> None:
        super().__init__()
        _, count, hidden = taps.shape
        self.weight = linear(count * hidden, hidden).weight
        self.register_buffer("whitenings", torch.stack([whitening(x) for x in taps.unbind(1)]))

    def folded(self) -> Tensor:
        parts = self.weight.unflatten(1, self.whitenings.shape[:2]).transpose(0, 1)
        return (parts @ self.whitenings).transpose(0, 1).flatten(1)

    def forward(self, taps: Tensor) -> Tensor:
        return F.linear(taps.flatten(1), self.folded())


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = linear(shape.hidden, shape.inner)
        self.up_proj = linear(shape.hidden, shape.inner)
        self.down_proj = linear(shape.inner, shape.hidden, gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class KV(NamedTuple):
    keys: Tensor  # [..., kv_head, dim]
    values: Tensor


class Context:
    """A minibatch's keys and values, as `[kv_head, position, dim]` for each sample."""

    def __init__(self, kv: KV, batch: Minibatch, first: int = 0) -> None:
        self.batch, self.first = batch, first  # positions before the first are left out
        self.keys, self.values = (
            [part[:, first:] for part in x.transpose(0, 1).split(batch.lengths, dim=1)] for x in kv
        )


class Attention(nn.Module):
    def __init__(self, inputs: int, shape: Shape) -> None:
        super().__init__()
        q, kv = shape.heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        self.shape = shape
        self.q_proj, self.k_proj, self.v_proj = (linear(inputs, width) for width in (q, kv, kv))
        self.o_proj = linear(q, shape.hidden, gain=0.1)
        self.q_norm, self.k_norm = Norm(shape.head_dim), Norm(shape.head_dim)

    def kv(self, x: Tensor, positions: Tensor) -> KV:
        keys = self._rotate(self.k_norm(self._heads(self.k_proj(x))), positions)
        return KV(keys, self._heads(self.v_proj(x)).float())

    def forward(
        self, x: Tensor, positions: Tensor, context: Context, last_seen: Tensor, own: KV | None
    ) -> Tensor:
        """`x` is `[block, slot, inputs]`, with the blocks in the order of their samples.

        A block sees its sample up to the row `last_seen`, and all of `own`, `[block, key, ...]`.
        """
        batch, (blocks, slots, _), shape = context.batch, x.shape, self.shape
        q = self._rotate(self.q_norm(self._heads(self.q_proj(x))), positions) * shape.head_dim**-0.5
        # [kv_head, block, slot and head of the group, dim]
        q = (
            q.unflatten(2, (shape.num_kv_heads, -1))
            .permute(2, 0, 1, 3, 4)
            .flatten(2, 3)
            .contiguous()
        )
        near = q[..., :0] if own is None else q @ own.keys.permute(2, 0, 3, 1)
        sizes = torch.bincount(batch.owners[last_seen], minlength=len(batch.lengths)).tolist()
        limits = (batch.offsets[last_seen] - context.first).split(sizes)
        samples = zip(
            q.split(sizes, 1), near.split(sizes, 1), limits, context.keys, context.values,
            strict=True,
        )  # fmt: skip
        far, shares = zip(*(_attend(*sample) for sample in samples), strict=True)
        mixed = torch.cat(far, dim=1)
        if own is not None:
            mixed = mixed + torch.cat(shares, dim=1) @ own.values.permute(2, 0, 1, 3)
        mixed = mixed.unflatten(2, (slots, -1)).permute(1, 2, 0, 3, 4)
        return self.o_proj(mixed.reshape(blocks, slots, -1))

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        exponents = torch.arange(half, device=x.device) / half
        angles = positions[..., None, None] / self.shape.rope_theta**exponents
        (low, high), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.shape.head_dim))


def _attend(
    q: Tensor, near: Tensor, limits: Tensor, keys: Tensor, values: Tensor
) -> Sequence[Tensor]:
    """One sample's blocks. Returns what they read from the context, and their own keys' shares."""
    length = keys.shape[1]
    unseen = torch.arange(length, device=q.device) > limits[:, None, None]
    scores = (q.flatten(1, 2) @ keys.mT).unflatten(1, q.shape[1:3]).masked_fill(unseen, -torch.inf)
    far, own = torch.cat([scores, near], dim=3).softmax(dim=3).split([length, near.shape[3]], dim=3)
    return (far.flatten(1, 2) @ values).unflatten(1, q.shape[1:3]), own
