"""This is the DFlash student, which predicts all the tokens of a draft block in one pass.

A draft block's input is the anchor followed by mask tokens. Its positions attend to one another,
and to keys and values that each layer makes from the target's states before the anchor. Training
runs many draft blocks of each sample at once.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from splitflash.training.distillation import DistillationTargets, LossOutput
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.attention import Attention, ContextKV
from splitflash.training.students.base import (
    NUM_DRAFT_TOKENS,
    SHORTLIST_SIZE,
    Student,
    StudentOutput,
)
from splitflash.training.students.layers import MLP, DecoderConfig, RMSNorm
from splitflash.training.students.whitening import AuxProjection
from splitflash.training.teacher import Teacher

_TRAINED_ANCHOR_FRACTION = 0.2  # a training step starts draft blocks at this part of the anchors
# The loss at draft position k is weighted by exp(-k / this), because a later draft is of use only
# if all before it are accepted.
_LOSS_DECAY_POSITIONS = 3.0
_ROPE_THETA = 1e4

# The student gets a layer for each so many units of the target's num_layers * hidden_size.
_TARGET_SIZE_PER_LAYER = 32768
_MIN_LAYERS = 2
_MAX_LAYERS = 5


class DFlashLayer(nn.Module):
    """This is a pre-norm decoder layer, whose attention is not causal within a draft block."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size)
        self.self_attn = Attention(config.hidden_size, config)
        self.mlp = MLP(config)

    def forward(
        self, hidden_states: Tensor, positions: Tensor, context: ContextKV, anchor_rows: Tensor
    ) -> Tensor:
        """Transform the draft blocks' states: `[num_anchors, block_size, hidden_size]`."""
        x = self.input_layernorm(hidden_states)
        hidden_states = hidden_states + self.attend(x, positions, context, anchor_rows)
        x = self.post_attention_layernorm(hidden_states)
        return hidden_states + self.mlp(x)

    def attend(
        self, x: Tensor, positions: Tensor, context: ContextKV, anchor_rows: Tensor
    ) -> Tensor:
        """Let each draft block attend to itself and to the rows before its anchor."""
        block_kv = self.self_attn.project_kv(x, positions)
        # In serving the target has not run the anchor yet, so the anchor's own row is hidden.
        return self.self_attn(
            x, positions, context, last_context_rows=anchor_rows - 1, draft_kv=block_kv
        )


class DFlashStudent(Student):
    """This student is also the base of DFlash 2's and DSpark's, which override `draft_loss`."""

    # The drafts are read from the last NUM_DRAFT_TOKENS positions of a draft block.
    block_size: ClassVar[int] = NUM_DRAFT_TOKENS + 1
    layer_class: ClassVar[type[DFlashLayer]] = DFlashLayer
    mask_token: Tensor  # a scalar token id

    def __init__(
        self, teacher: Teacher, aux_layer_ids: tuple[int, ...], calibration_batch: Minibatch
    ) -> None:
        super().__init__(teacher, aux_layer_ids, calibration_batch)
        config = _choose_decoder_config(teacher)
        self.decoder_config = config
        self.fc = AuxProjection(calibration_batch.aux_hidden_states[calibration_batch.anchor_rows])
        self.hidden_norm = RMSNorm(config.hidden_size)
        self.layers = nn.ModuleList(self.layer_class(config) for _ in range(config.num_layers))
        self.norm = RMSNorm(config.hidden_size, teacher.initial_output_scale())
        # The target has no mask token, so the token that the corpus uses least stands in for one.
        self.register_buffer("mask_token", teacher.token_counts.argmin())
        # This brings the embeddings to about unit size, which the initial weights assume.
        self.embedding_scale = round(1 / float(teacher.embedding.std()), 1)

    def forward(self, targets: DistillationTargets) -> StudentOutput:
        batch = targets.batch
        anchor_rows = batch.anchor_rows
        if self.training:
            anchor_rows = _subsample_anchors(anchor_rows)
        block_states = self._run_layers(batch, anchor_rows)
        draft_states = self.norm(block_states[:, -NUM_DRAFT_TOKENS:])

        # Draft k predicts the token after row `anchor + k`. Near the end of a sample that row does
        # not exist, and the draft is left out. These tensors are [num_anchors, NUM_DRAFT_TOKENS].
        draft_positions = torch.arange(NUM_DRAFT_TOKENS, device=anchor_rows.device)
        has_label = draft_positions <= batch.num_later_rows[anchor_rows, None]
        rows = anchor_rows[:, None] + draft_positions
        loss_weights = (-draft_positions / _LOSS_DECAY_POSITIONS).exp().expand_as(has_label)

        output = self.draft_loss(
            targets, draft_states[has_label], rows[has_label], loss_weights[has_label]
        )
        is_correct = torch.zeros_like(has_label).masked_scatter(has_label, output.is_correct)
        num_accepted = is_correct.cumprod(dim=1).sum(dim=1)
        return StudentOutput(output.loss / len(anchor_rows), num_accepted)

    def draft_loss(
        self, targets: DistillationTargets, draft_states: Tensor, rows: Tensor, loss_weights: Tensor
    ) -> LossOutput:
        """Turn final states, `[num_drafts, hidden_size]`, into logits, and return their loss.

        `draft_states[i]` predicts the token that follows row `rows[i]` of the minibatch.
        """
        return targets.loss(targets.logits(draft_states), rows, loss_weights)

    def export_config(self) -> dict[str, Any]:
        return self._common_config("DFlashDraftModel") | {"dflash_config": self._input_config()}

    def _run_layers(self, batch: Minibatch, anchor_rows: Tensor) -> Tensor:
        """Return the last layer's output, as `[num_anchors, block_size, hidden_size]`."""
        block_offsets = torch.arange(self.block_size, device=anchor_rows.device)
        anchor_token_ids = batch.token_ids[anchor_rows, None]
        input_ids = torch.where(block_offsets == 0, anchor_token_ids, self.mask_token)
        positions = batch.positions[anchor_rows, None] + block_offsets

        hidden_states = self.teacher.embedding[input_ids] * self.embedding_scale
        fused_states = self.hidden_norm(self.fc(batch.aux_hidden_states))
        for layer in self.layers:
            assert isinstance(layer, DFlashLayer)
            context = ContextKV(layer.self_attn.project_kv(fused_states, batch.positions), batch)
            hidden_states = layer(hidden_states, positions, context, anchor_rows)
        return hidden_states

    def _common_config(self, architecture: str) -> dict[str, Any]:
        """Return the keys that DFlash, DFlash 2 and DSpark all have at their config's top level."""
        return self.decoder_config.to_hf_config(self.teacher.model) | {
            "architectures": [architecture],
            "num_target_layers": self.teacher.num_layers,
            "block_size": self.block_size,
            "shortlist_size": SHORTLIST_SIZE,
            "dtype": "bfloat16",
        }

    def _input_config(self) -> dict[str, Any]:
        """Return the keys that describe the inputs. The families keep them in different places."""
        return {
            "mask_token_id": int(self.mask_token),
            "target_layer_ids": list(self.aux_layer_ids),
            "input_embedding_scale": self.embedding_scale,
        }


def _choose_decoder_config(teacher: Teacher) -> DecoderConfig:
    """Return a few layers with the target's hidden size and heads."""
    attention = teacher.model.architecture.layers[0].mixer
    num_layers = teacher.num_layers * teacher.hidden_size // _TARGET_SIZE_PER_LAYER
    return DecoderConfig(
        num_layers=min(_MAX_LAYERS, max(_MIN_LAYERS, num_layers)),
        hidden_size=teacher.hidden_size,
        intermediate_size=2 * teacher.hidden_size,
        num_heads=attention.num_heads,
        num_kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        rope_theta=_ROPE_THETA,
    )


def _subsample_anchors(anchor_rows: Tensor) -> Tensor:
    """Return a random part of the anchors, still in ascending order, as attention requires."""
    num_chosen = 1 + int(len(anchor_rows) * _TRAINED_ANCHOR_FRACTION)
    chosen = torch.randperm(len(anchor_rows))[:num_chosen]
    return anchor_rows[chosen.sort().values]
