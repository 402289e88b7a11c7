"""DFlash and the families built on it, trained on many blocks of each sample in one pass."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.drafters.dflash2 import convolve
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.base import DRAFTS, SHORTLIST, Attempt, Student
from splitflash.training.students.parts import (
    Attention,
    Context,
    Fuse,
    Mlp,
    Norm,
    Shape,
    linear,
    unit,
    whitening,
)
from splitflash.training.teacher import Grade, Lesson, Teacher

_ANCHOR_SHARE = 0.2  # of an answer's positions, in one step
_SLOT_DECAY = 3.0  # slot k weighs exp(-k / this): it counts only if all before it stand
_RANK = 64
_CONV_TAPS, _CONV_GROUP, _CANDIDATES = 2, 16, 16


class _Convolutions(nn.Module):
    """They start as the identity."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, _CONV_TAPS, hidden))
        self.base_kernel.data[:, 0] = 1
        self.kernel_projection = linear(hidden, 2 * _CONV_TAPS * hidden // _CONV_GROUP, gain=0.01)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        before, after = self.kernel_projection(x).unflatten(2, (2, _CONV_TAPS, -1)).unbind(2)
        return convolve(x, self.base_kernel[0], before), after

    def finish(self, x: Tensor, dynamic: Tensor) -> Tensor:
        return convolve(x, self.base_kernel[1], dynamic)


class _NoConvolutions(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None

    def finish(self, x: Tensor, dynamic: None) -> Tensor:
        return x


class _Layer(nn.Module):
    def __init__(self, shape: Shape, convolved: bool) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(shape.hidden), Norm(shape.hidden)
        self.self_attn, self.mlp = Attention(shape.hidden, shape), Mlp(shape)
        kind = _Convolutions if convolved else _NoConvolutions
        self.attention_conv, self.mlp_conv = kind(shape.hidden), kind(shape.hidden)

    def forward(
        self, x: Tensor, positions: Tensor, fused: Tensor, anchors: Tensor, batch: Minibatch
    ) -> Tensor:
        attention = self.self_attn
        context = Context(attention.kv(fused, batch.positions), batch)
        y, dynamic = self.attention_conv(self.input_layernorm(x))
        y = attention(y, positions, context, anchors - 1, attention.kv(y, positions))
        x = x + self.attention_conv.finish(y, dynamic)
        y, dynamic = self.mlp_conv(self.post_attention_layernorm(x))
        return x + self.mlp_conv.finish(self.mlp(y), dynamic)


class _Codebook(nn.Module):
    """A vector for each token, learned as a map of its embedding so that unseen tokens get one."""

    whitening: Tensor

    def __init__(self, teacher: Teacher, gain: float) -> None:
        super().__init__()
        self._teacher, self.weight = teacher, linear(teacher.embedding.shape[1], _RANK, gain).weight
        self.register_buffer("whitening", whitening(unit(teacher.embedding[teacher.counts > 0])))

    def forward(self, tokens: Tensor | slice) -> Tensor:
        return F.linear(unit(self._teacher.embedding[tokens]), self.weight @ self.whitening)


class DFlashStudent(Student):
    block_size: ClassVar[int] = DRAFTS + 1
    convolved: ClassVar[bool] = False
    mask_token: Tensor

    def __init__(self, teacher: Teacher, taps: tuple[int, ...], typical: Minibatch) -> None:
        super().__init__(teacher, taps, typical)
        model = teacher.model.architecture
        hidden, depth = (
            model.hidden_size,
            min(5, max(2, len(model.layers) * model.hidden_size >> 15)),
        )
        self.shape = Shape(
            hidden, 2 * hidden, model.num_heads, model.num_kv_heads, model.head_dim, 1e4
        )
        self.fc, self.hidden_norm = Fuse(typical.states[typical.anchors]), Norm(hidden)
        self.layers = nn.ModuleList(_Layer(self.shape, self.convolved) for _ in range(depth))
        self.norm = Norm(hidden, teacher.calm_scale)
        self.register_buffer("mask_token", teacher.counts.argmin())  # the text has no use for it
        self.embedding_scale = round(1 / float(teacher.embedding.std()), 1)

    def forward(self, lesson: Lesson) -> Attempt:
        batch, anchors = lesson.batch, lesson.batch.anchors
        if self.training:
            chosen = torch.randperm(len(anchors))[: 1 + int(len(anchors) * _ANCHOR_SHARE)]
            anchors = anchors[chosen.sort().values]
        slots = torch.arange(self.block_size, device=anchors.device)
        block = torch.where(slots == 0, batch.tokens[anchors, None], self.mask_token)
        x = self.teacher.embedding[block] * self.embedding_scale
        fused = self.hidden_norm(self.fc(batch.states))
        for layer in self.layers:
            x = layer(x, batch.positions[anchors, None] + slots, fused, anchors, batch)

        # Draft k is for the token after the row `anchor + k`, if the sample has such a row.
        inside = slots[:DRAFTS] <= batch.rows_after[anchors, None]
        rows = (anchors[:, None] + slots[:DRAFTS])[inside]
        weights = (-slots[:DRAFTS] / _SLOT_DECAY).exp().expand_as(inside)[inside]
        grade = self.grade(lesson, self.norm(x[:, -DRAFTS:])[inside], rows, weights)
        accepted = torch.zeros_like(inside).masked_scatter(inside, grade.right).cumprod(1).sum(1)
        return Attempt(grade.loss / len(anchors), accepted)

    def grade(self, lesson: Lesson, states: Tensor, rows: Tensor, weights: Tensor) -> Grade:
        return lesson.grade(lesson.logits(states), rows, weights)

    def config(self) -> dict[str, Any]:
        return self._config("DFlashDraftModel") | {"dflash_config": self._block_keys()}

    def _config(self, architecture: str) -> dict[str, Any]:
        model = self.teacher.model
        return self.shape.config(len(self.layers), model) | {
            "architectures": [architecture],
            "num_target_layers": len(model.architecture.layers),
            "block_size": self.block_size,
            "shortlist_size": SHORTLIST,
            "dtype": "bfloat16",
        }

    def _block_keys(self) -> dict[str, Any]:
        return {
            "mask_token_id": int(self.mask_token),
            "target_layer_ids": list(self.taps),
            "input_embedding_scale": self.embedding_scale,
        }


class _Selector(nn.Module):
    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.predecessor_codebook = _Codebook(teacher, gain=1)
        self.successor_codebook = _Codebook(teacher, gain=0.05)
        self.hidden_projection = linear(teacher.embedding.shape[1], _RANK)


class DFlash2Student(DFlashStudent):
    convolved = True

    def __init__(self, teacher: Teacher, taps: tuple[int, ...], typical: Minibatch) -> None:
        super().__init__(teacher, taps, typical)
        self.candidate_selector = _Selector(teacher)
        self.top_k = min(_CANDIDATES, len(teacher.head))

    def grade(self, lesson: Lesson, states: Tensor, rows: Tensor, weights: Tensor) -> Grade:
        """The plain logits are graded too, since they must put the right token among the best."""
        selector, logits = self.candidate_selector, lesson.logits(states)
        previous = selector.predecessor_codebook(lesson.batch.tokens[rows])
        wanted = previous * selector.hidden_projection(states)
        selected = logits + F.linear(wanted, selector.successor_codebook(lesson.tokens))
        if not self.training:
            selected[logits < logits.topk(self.top_k).values[:, -1:]] = -torch.inf
        plain, final = (lesson.grade(x, rows, weights) for x in (logits, selected))
        return Grade((plain.loss + final.loss) / 2, final.right)

    def config(self) -> dict[str, Any]:
        own = {
            "conv_kernel_size": _CONV_TAPS,
            "conv_group_size": _CONV_GROUP,
            "selector_rank": _RANK,
            "selector_top_k": self.top_k,
        }
        return self._config("DFlash2DraftModel") | {"dflash_config": self._block_keys() | own}

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        for name in (f"candidate_selector.{x}_codebook" for x in ("predecessor", "successor")):
            del tensors[f"{name}.weight"]
            tensors[name] = self.get_submodule(name)(slice(None))
        return tensors


class DSparkStudent(DFlashStudent):
    block_size = DRAFTS

    def __init__(self, teacher: Teacher, taps: tuple[int, ...], typical: Minibatch) -> None:
        super().__init__(teacher, taps, typical)
        self.markov_head = nn.ModuleDict(
            {"markov_w1": _Codebook(teacher, gain=1), "markov_w2": _Codebook(teacher, gain=0.05)}
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(self.shape.hidden + _RANK, 1)})

    def grade(self, lesson: Lesson, states: Tensor, rows: Tensor, weights: Tensor) -> Grade:
        previous = self.markov_head["markov_w1"](lesson.batch.tokens[rows])
        bias = F.linear(previous, self.markov_head["markov_w2"](lesson.tokens))
        grade = lesson.grade(lesson.logits(states) + bias, rows, weights)
        odds = self.confidence_head["proj"](torch.cat([states, previous], dim=1))[:, 0].float()
        doubt = F.binary_cross_entropy_with_logits(
            odds, grade.right.float(), weights, reduction="sum"
        )
        return Grade(grade.loss + doubt, grade.right)

    def config(self) -> dict[str, Any]:
        own = {
            "markov_rank": _RANK,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        return self._config("Qwen3DSparkModel") | self._block_keys() | own

    def tensors(self) -> dict[str, Tensor]:
        tables = {f"markov_head.{x}.weight": y(slice(None)) for x, y in self.markov_head.items()}
        return super().tensors() | tables
