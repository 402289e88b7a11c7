"""EAGLE-3, trained as it will run: each draft after the first reads the student's own state."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.training.minibatch import Minibatch
from splitflash.training.students.base import DRAFTS, SHORTLIST, Attempt, Student
from splitflash.training.students.copying import wire_copying
from splitflash.training.students.parts import (
    KV,
    Attention,
    Context,
    Fuse,
    Mlp,
    Norm,
    Shape,
    unit,
    whitening,
)
from splitflash.training.teacher import Lesson, Teacher

# Later drafts are mostly copies, and teach little for their cost.
_TRAINED_DRAFTS, _SHARE_THAT_GOES_ON = 4, 0.7
_ROPE_THETA = 1e12  # so that most dimensions can match text at any distance


class _Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.hidden_norm, self.post_attention_layernorm = Norm(shape.hidden), Norm(shape.hidden)
        self.self_attn, self.mlp = Attention(2 * shape.hidden, shape), Mlp(shape)


class Eagle3Student(Student):
    def __init__(self, teacher: Teacher, taps: tuple[int, ...], typical: Minibatch) -> None:
        super().__init__(teacher, taps, typical)
        hidden = teacher.embedding.shape[1]
        head_dim = min(128, hidden // 16 * 8)
        num_kv_heads = min(8, hidden // head_dim)
        self.shape = Shape(
            hidden, 2 * hidden, 2 * num_kv_heads, num_kv_heads, head_dim, _ROPE_THETA
        )
        self.layers = nn.ModuleList([_Layer(self.shape)])
        self.norm = Norm(hidden, teacher.calm_scale)
        inputs = self._taps(typical)
        self.fc = Fuse(inputs[typical.anchors])
        # Rare tokens weigh as much as common ones here: they are the ones to tell apart.
        self.fc.whitenings[0] = whitening(unit(teacher.embedding[teacher.counts > 0]))
        wire_copying(self.fc, self._layer.self_attn, teacher, typical, inputs)

    def forward(self, lesson: Lesson) -> Attempt:
        batch, layer = lesson.batch, self._layer
        attention = layer.self_attn
        # As in serving, a row joins its own token and the state of the row before. Row 0 has none.
        hidden = self.fc(self._taps(batch)).roll(1, dims=0)
        words = F.linear(unit(self.teacher.embedding[batch.tokens]), self.fc.whitenings[0])
        x = torch.cat([words, layer.hidden_norm(hidden)], dim=1)
        context = Context(attention.kv(x, batch.positions), batch, first=1)

        anchors, own = batch.anchors, None
        x, hidden, alive = x[anchors], hidden[anchors], torch.arange(len(anchors)).to(anchors)
        loss, accepted = hidden.new_zeros(()), torch.zeros_like(anchors)
        for depth in range(_TRAINED_DRAFTS if self.training else DRAFTS):
            rows = anchors[alive] + depth
            positions = batch.positions[rows, None]
            if depth:
                x = torch.cat([words[rows], layer.hidden_norm(hidden)], dim=1)
                new = attention.kv(x[:, None], positions)
                own = new if own is None else KV(*map(_joined, own, new))
            hidden = hidden + attention(x[:, None], positions, context, anchors[alive], own)[:, 0]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            grade = lesson.grade(lesson.logits(self.norm(hidden)), rows)
            loss = loss + grade.loss
            accepted[alive] += grade.right

            # What follows a wrong draft is never used, so it is not trained.
            goes_on = grade.right & (batch.rows_after[rows] > 0)
            if self.training:
                goes_on &= torch.rand_like(goes_on, dtype=torch.float32) < _SHARE_THAT_GOES_ON
            going = goes_on.nonzero()[:, 0]
            if not len(going):
                break
            alive, hidden = alive[going], hidden[going]
            own = own and KV(own.keys[going], own.values[going])
        return Attempt(loss / len(anchors), accepted)

    def config(self) -> dict[str, Any]:
        layer = self.shape.config(1, self.teacher.model)
        return self.speculators_config("eagle3", "Eagle3Speculator", layer, DRAFTS) | {
            "eagle_aux_hidden_state_layer_ids": [0, *(tap + 1 for tap in self.taps)],
            "fc_norm": True,
            "shortlist_size": SHORTLIST,
        }

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        for name in (f"layers.0.self_attn.{x}_proj.weight" for x in "qkv"):
            of_token, of_state = tensors[name].chunk(2, dim=1)
            tensors[name] = torch.cat([of_token @ self.fc.whitenings[0], of_state], dim=1)
        # This format taps the last layer before the final norm. That tap's own norm stands in.
        plain = ["layers.0.input_layernorm", *(f"fc_norm.{i}" for i in range(len(self.taps)))]
        tensors |= {f"{name}.weight": torch.ones(self.shape.hidden) for name in plain}
        return tensors | {f"fc_norm.{len(self.taps)}.weight": self.teacher.final_norm}

    @property
    def _layer(self) -> _Layer:
        (layer,) = self.layers
        assert isinstance(layer, _Layer)
        return layer

    def _taps(self, batch: Minibatch) -> Tensor:
        """The embedding is a tap too. It tells a row which token came before its own."""
        inner = torch.cat([self.teacher.embedding[batch.tokens, None], batch.states[:, :-1]], dim=1)
        return torch.cat([unit(inner), batch.states[:, -1:]], dim=1)


def _joined(earlier: Tensor, later: Tensor) -> Tensor:
    return torch.cat([earlier, later], dim=1)
