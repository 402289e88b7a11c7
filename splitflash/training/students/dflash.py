"""This is the DFlash student, which predicts all the tokens of a draft block in one pass.

A draft block's input is the anchor followed by mask tokens. Its positions attend to one another,
and to keys and values that each layer makes from the target's states before the anchor. Training
runs many draft blocks of each sample at once.

Serving discards whatever follows a wrong draft. So a causal block is trained a few positions at a
time, and goes on only while its drafts are right. That costs less than half of a whole block, and
teaches each position what it is asked in serving: what follows, given that the drafts so far hold.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from splitflash.training.distillation import DistillationTargets, LossOutput
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.attention import KV, Attention, ContextKV, append_kv
from splitflash.training.students.base import NUM_DRAFT_TOKENS, Student, StudentOutput
from splitflash.training.students.block_circuit import init_block_circuits
from splitflash.training.students.block_design import BlockDesign, choose_block_design
from splitflash.training.students.layers import MLP, RMSNorm, to_compute_dtype
from splitflash.training.students.whitening import AuxProjection, whitening_matrix
from splitflash.training.teacher import Teacher

# A causal block runs in stages, each of which makes this many drafts. Few blocks reach the last.
_DRAFTS_PER_STAGE = (1, 1, 2, 3)
# The loss of a stage's draft k is weighted by exp(-k / this), because a later draft is of use only
# if all before it are accepted.
_LOSS_DECAY_POSITIONS = 3.0
_EMBEDDING_LAYER_ID = -1  # in `target_layer_ids`, where 0 is the first layer's output


@dataclass
class LayerCache:
    """This is what a layer keeps between the stages of the draft blocks."""

    context: ContextKV
    is_causal: bool
    block_kv: KV | None = None  # of the blocks' positions so far
    # DFlash 2 keeps each convolution's input at the latest position: [num_anchors, 1, hidden_size].
    # A key is a pair of convolutions, and the index of one in it.
    conv_inputs: dict[tuple[nn.Module, int], Tensor] = field(default_factory=dict)

    def keep_blocks(self, indices: Tensor) -> None:
        """Drop all draft blocks but these."""
        assert self.block_kv is not None
        self.block_kv = self.block_kv.select(indices)
        self.conv_inputs = {key: x.index_select(0, indices) for key, x in self.conv_inputs.items()}


class DFlashLayer(nn.Module):
    """This is a pre-norm decoder layer, which attends to the context and to its draft block."""

    def __init__(self, design: BlockDesign) -> None:
        super().__init__()
        config = design.decoder
        self.input_layernorm = RMSNorm(config.hidden_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size)
        self.self_attn = Attention(config.hidden_size, config)
        self.mlp = MLP(config)

    def forward(
        self, hidden_states: Tensor, positions: Tensor, cache: LayerCache, anchor_rows: Tensor
    ) -> Tensor:
        """Transform one stage of the draft blocks: `[num_anchors, stage_len, hidden_size]`."""
        x = self.input_layernorm(hidden_states)
        hidden_states = hidden_states + self.attend(x, positions, cache, anchor_rows)
        x = self.post_attention_layernorm(hidden_states)
        return hidden_states + self.mlp(x)

    def attend(
        self, x: Tensor, positions: Tensor, cache: LayerCache, anchor_rows: Tensor
    ) -> Tensor:
        """Let each draft block attend to itself and to the rows before its anchor."""
        cache.block_kv = append_kv(cache.block_kv, self.self_attn.project_kv(x, positions))
        # In serving the target has not run the anchor yet, so the anchor's own row is hidden.
        return self.self_attn(
            x,
            positions,
            cache.context,
            last_context_rows=anchor_rows - 1,
            draft_kv=cache.block_kv,
            is_causal=cache.is_causal,
        )


class DFlashStudent(Student):
    """This student is also the base of DFlash 2's and DSpark's, which override `draft_loss`."""

    # The drafts are read from the last NUM_DRAFT_TOKENS positions of a draft block.
    block_size: ClassVar[int] = NUM_DRAFT_TOKENS + 1
    layer_class: ClassVar[type[DFlashLayer]] = DFlashLayer
    mask_token: Tensor  # a scalar token id

    def __init__(
        self,
        teacher: Teacher,
        aux_layer_ids: tuple[int, ...],
        calibration_batch: Minibatch,
        design_number: int,
    ) -> None:
        super().__init__(teacher, aux_layer_ids, calibration_batch, design_number)
        self.design = choose_block_design(teacher, design_number)
        self.peak_learning_rate = self.design.peak_learning_rate
        config = self.design.decoder
        fc_inputs = self._fc_inputs(calibration_batch)
        self.fc = AuxProjection(fc_inputs[calibration_batch.anchor_rows])
        self.hidden_norm = RMSNorm(config.hidden_size)
        layers = [self.layer_class(self.design) for _ in range(config.num_layers)]
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(config.hidden_size, teacher.initial_output_scale())
        # The target has no mask token, so the token that the corpus uses least stands in for one.
        self.register_buffer("mask_token", teacher.token_counts.argmin())
        self.embedding_scale = round(self.design.embedding_size / float(teacher.embedding.std()), 1)

        if self.design.has_circuits:
            # The first input of `fc` is the embedding. In its whitening each distinct token counts
            # once, since rare ones must be told apart as well as others.
            self.fc.whitenings[0] = whitening_matrix(teacher.embed_seen_tokens())
            # The first MLP starts very small, or its noise would hide from the second layer's
            # circuits what the first layer's have written.
            layers[0].mlp.down_proj.weight.data *= 0.2
            attentions = [layer.self_attn for layer in layers]
            init_block_circuits(
                self.fc, attentions, teacher, self.mask_token, calibration_batch, fc_inputs
            )

    def forward(self, targets: DistillationTargets) -> StudentOutput:
        batch = targets.batch
        all_anchor_rows = batch.anchor_rows
        if self.training:
            all_anchor_rows = _subsample(all_anchor_rows, self.design.trained_anchor_fraction)
        caches = self._make_caches(batch)

        # `active` indexes the anchors whose drafts have all been right so far.
        active = torch.arange(len(all_anchor_rows), device=all_anchor_rows.device)
        num_accepted = torch.zeros_like(all_anchor_rows)
        total_loss = torch.zeros((), device=active.device)
        drafts_per_stage = _DRAFTS_PER_STAGE if self.design.is_causal else (NUM_DRAFT_TOKENS,)
        first_draft_offset = self.block_size - NUM_DRAFT_TOKENS  # 1, but 0 in DSpark
        num_drafts_made = 0
        start = 0  # a stage runs the positions of a block from `start` up to `end`
        for num_drafts in drafts_per_stage:
            anchor_rows = all_anchor_rows[active]
            end = first_draft_offset + num_drafts_made + num_drafts
            block_states = self._run_layers(batch, anchor_rows, caches, range(start, end))
            output = self._stage_loss(
                targets,
                draft_states=self.norm(block_states[:, -num_drafts:]),
                first_rows=anchor_rows + num_drafts_made,
            )
            total_loss = total_loss + output.loss
            num_accepted[active] += output.is_correct.cumprod(dim=1).sum(dim=1)
            num_drafts_made += num_drafts
            start = end

            has_more_labels = batch.num_later_rows[anchor_rows] >= num_drafts_made
            continuing = (output.is_correct.all(dim=1) & has_more_labels).nonzero()[:, 0]
            if len(continuing) == 0 or end == self.block_size:
                break
            active = active[continuing]
            for cache in caches:
                cache.keep_blocks(continuing)

        return StudentOutput(total_loss / len(all_anchor_rows), num_accepted)

    def draft_loss(
        self, targets: DistillationTargets, draft_states: Tensor, rows: Tensor, loss_weights: Tensor
    ) -> LossOutput:
        """Turn final states, `[num_drafts, hidden_size]`, into logits, and return their loss.

        `draft_states[i]` predicts the token that follows row `rows[i]` of the minibatch.
        """
        return targets.loss(targets.logits(draft_states), rows, loss_weights)

    def export_config(self) -> dict[str, Any]:
        return self._common_config("DFlashDraftModel") | {"dflash_config": self._dflash_keys()}

    def _fc_inputs(self, batch: Minibatch) -> Tensor:
        """Return what `fc` reads, as `[num_rows, num_inputs, hidden_size]`."""
        if not self.design.has_circuits:
            return batch.aux_hidden_states
        # A token can be copied far more exactly from its embedding than from a late layer's state.
        embeddings = self.teacher.embed(batch.token_ids[:, None])
        return torch.cat([embeddings, batch.aux_hidden_states], dim=1)

    def _make_caches(self, batch: Minibatch) -> list[LayerCache]:
        """Return a cache for each layer, with the context's keys and values in it."""
        fused_states = self.hidden_norm(self.fc(self._fc_inputs(batch)))
        caches = []
        for layer in self.layers:
            assert isinstance(layer, DFlashLayer)
            context = ContextKV(layer.self_attn.project_kv(fused_states, batch.positions), batch)
            caches.append(LayerCache(context, self.design.is_causal))
        return caches

    def _run_layers(
        self, batch: Minibatch, anchor_rows: Tensor, caches: list[LayerCache], offsets: range
    ) -> Tensor:
        """Run the blocks' next positions, and return `[num_anchors, len(offsets), hidden_size]`."""
        block_offsets = torch.tensor(offsets, device=anchor_rows.device)
        anchor_token_ids = batch.token_ids[anchor_rows, None]
        input_ids = torch.where(block_offsets == 0, anchor_token_ids, self.mask_token)
        positions = batch.positions[anchor_rows, None] + block_offsets

        hidden_states = to_compute_dtype(self.teacher.embedding[input_ids] * self.embedding_scale)
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden_states = layer(hidden_states, positions, cache, anchor_rows)
        return hidden_states

    def _stage_loss(
        self, targets: DistillationTargets, draft_states: Tensor, first_rows: Tensor
    ) -> LossOutput:
        """Return the loss of `[num_anchors, num_drafts, hidden_size]`, and which drafts are right.

        An anchor's draft k predicts the token after row `first_rows + k`. Near the end of a sample
        that row does not exist, and the draft is left out.
        """
        draft_positions = torch.arange(draft_states.shape[1], device=first_rows.device)
        # These tensors are [num_anchors, num_drafts].
        has_label = draft_positions <= targets.batch.num_later_rows[first_rows, None]
        rows = first_rows[:, None] + draft_positions
        loss_weights = (-draft_positions / _LOSS_DECAY_POSITIONS).exp().expand_as(has_label)

        labeled_indices = has_label.flatten().nonzero()[:, 0]
        labeled_states = draft_states.flatten(0, 1).index_select(0, labeled_indices)
        output = self.draft_loss(targets, labeled_states, rows[has_label], loss_weights[has_label])
        is_correct = torch.zeros_like(has_label).masked_scatter(has_label, output.is_correct)
        return LossOutput(output.loss, is_correct)

    def _common_config(self, architecture: str) -> dict[str, Any]:
        """Return the keys that DFlash, DFlash 2 and DSpark all have at their config's top level."""
        return self.design.decoder.to_hf_config(self.teacher.model) | {
            "architectures": [architecture],
            "num_target_layers": self.teacher.num_layers,
            "block_size": self.block_size,
            "is_causal": self.design.is_causal,
            **self._shortlist_config(),
            "dtype": "bfloat16",
        }

    def _dflash_keys(self) -> dict[str, Any]:
        """Return the keys for the inputs and logits. The families keep them in different places."""
        layer_ids = list(self.aux_layer_ids)
        if self.design.has_circuits:
            layer_ids.insert(0, _EMBEDDING_LAYER_ID)
        config: dict[str, Any] = {
            "mask_token_id": int(self.mask_token),
            "target_layer_ids": layer_ids,
            "input_embedding_scale": self.embedding_scale,
        }
        # A student's logits are not capped. Left out, this key could be taken from the target.
        if self.teacher.model.architecture.logit_soft_cap:
            config["final_logit_softcapping"] = 0.0
        return config


def _subsample(anchor_rows: Tensor, fraction: float) -> Tensor:
    """Return a random part of the anchors, still in ascending order, as attention requires."""
    num_chosen = 1 + int(len(anchor_rows) * fraction)
    chosen = torch.randperm(len(anchor_rows))[:num_chosen]
    return anchor_rows[chosen.sort().values]
