"""This is the EAGLE-3 student: one decoder layer that drafts a token at a time.

The layer's input is a token's embedding joined with a state for the token before it. For the first
draft that state is fused from the target's aux hidden states. For each later draft it is the
layer's own previous output. Training unrolls the drafts in the same way, so that the student learns
to read its own states.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.training.distillation import DistillationTargets
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.attention import KV, Attention, ContextKV, append_kv
from splitflash.training.students.base import NUM_DRAFT_TOKENS, Student, StudentOutput
from splitflash.training.students.eagle3_circuit import init_copying_circuit
from splitflash.training.students.layers import (
    MLP,
    DecoderConfig,
    RMSNorm,
    paired_heads_config,
    rms_normalize,
)
from splitflash.training.students.whitening import AuxProjection, embedding_whitening_matrix
from splitflash.training.teacher import Teacher

# Later drafts are mostly copies, and teach little for their cost. So training unrolls only the
# first few, and follows each correct draft only with this probability.
_NUM_TRAINED_DRAFT_TOKENS = 4
_CONTINUE_PROBABILITY = 0.7


class Eagle3Layer(nn.Module):
    """This holds the layer's weights. `Eagle3Student.forward` applies them."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.hidden_norm = RMSNorm(config.hidden_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size)
        self.self_attn = Attention(2 * config.hidden_size, config)
        self.mlp = MLP(config)

    def attention_input(self, embeddings: Tensor, previous_states: Tensor) -> Tensor:
        """Join two tensors of `[n, hidden_size]` into one of `[n, 2 * hidden_size]`."""
        return torch.cat([embeddings, self.hidden_norm(previous_states)], dim=1)


class Eagle3Student(Student):
    """This student starts with a copying circuit, and exports the `speculators` format."""

    def __init__(
        self,
        teacher: Teacher,
        aux_layer_ids: tuple[int, ...],
        calibration_batch: Minibatch,
        design_number: int,
    ) -> None:
        super().__init__(teacher, aux_layer_ids, calibration_batch, design_number)
        self.decoder_config = paired_heads_config(
            teacher.hidden_size, num_layers=1, intermediate_size=2 * teacher.hidden_size
        )
        self.layers = nn.ModuleList([Eagle3Layer(self.decoder_config)])
        self.norm = RMSNorm(teacher.hidden_size, teacher.initial_output_scale())

        fc_inputs = self._fc_inputs(calibration_batch)
        self.fc = AuxProjection(fc_inputs[calibration_batch.anchor_rows])
        self.fc.whitenings[0] = embedding_whitening_matrix(teacher)
        init_copying_circuit(self.fc, self._layer.self_attn, teacher, calibration_batch, fc_inputs)

    def forward(self, targets: DistillationTargets) -> StudentOutput:
        batch = targets.batch
        layer = self._layer

        # Each row reads the fused state of the row before it. A sample's first row has no such row,
        # so it is left out of the context.
        previous_states = self.fc(self._fc_inputs(batch)).roll(1, dims=0)
        embeddings = self._whitened_embeddings(batch.token_ids)
        context_inputs = layer.attention_input(embeddings, previous_states)
        context_kv = layer.self_attn.project_kv(context_inputs, batch.positions)
        context = ContextKV(context_kv, batch, first_offset=1)

        # `active` indexes the anchors that are still drafting. `inputs`, `hidden_states` and
        # `draft_kv` have an entry for each of those.
        num_anchors = len(batch.anchor_rows)
        active = torch.arange(num_anchors, device=batch.anchor_rows.device)
        inputs = context_inputs[batch.anchor_rows]
        hidden_states = previous_states[batch.anchor_rows]
        draft_kv: KV | None = None
        total_loss = hidden_states.new_zeros(())
        num_accepted = torch.zeros_like(batch.anchor_rows)

        num_draft_tokens = _NUM_TRAINED_DRAFT_TOKENS if self.training else NUM_DRAFT_TOKENS
        for draft_position in range(num_draft_tokens):
            # All earlier drafts of an active anchor were correct, so its input is this row's token.
            anchor_rows = batch.anchor_rows[active]
            rows = anchor_rows + draft_position
            positions = batch.positions[rows, None]
            # The first draft's input is the anchor's row, whose key is already in the context.
            if draft_position > 0:
                inputs = layer.attention_input(embeddings[rows], hidden_states)
                new_kv = layer.self_attn.project_kv(inputs[:, None], positions)
                draft_kv = append_kv(draft_kv, new_kv)

            attention_output = layer.self_attn(
                inputs[:, None],
                positions,
                context,
                last_context_rows=anchor_rows,
                draft_kv=draft_kv,
            )
            hidden_states = hidden_states + attention_output[:, 0]
            hidden_states = hidden_states + layer.mlp(layer.post_attention_layernorm(hidden_states))

            output = targets.loss(targets.logits(self.norm(hidden_states)), rows)
            total_loss = total_loss + output.loss
            num_accepted[active] += output.is_correct

            continuing = self._choose_continuing(output.is_correct, batch.num_later_rows[rows])
            if len(continuing) == 0:
                break
            active = active[continuing]
            hidden_states = hidden_states[continuing]
            if draft_kv is not None:
                draft_kv = draft_kv.select(continuing)

        return StudentOutput(total_loss / num_anchors, num_accepted)

    def export_config(self) -> dict[str, Any]:
        checkpoint = self.teacher.model.checkpoint
        # In this format id 0 is the embedding, and id i + 1 is the output of layer i.
        aux_ids = [0] + [layer_id + 1 for layer_id in self.aux_layer_ids]
        proposal_method = {"proposal_type": "greedy", "speculative_tokens": NUM_DRAFT_TOKENS}
        return {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [proposal_method],
                "verifier": {
                    "name_or_path": checkpoint.name,
                    "architectures": checkpoint.json("config.json").get("architectures", []),
                },
            },
            "transformer_layer_config": self.decoder_config.to_hf_config(self.teacher.model),
            "draft_vocab_size": self.teacher.vocab_size,
            "num_target_layers": self.teacher.num_layers,
            "dtype": "bfloat16",
            "eagle_aux_hidden_state_layer_ids": aux_ids,
            "fc_norm": True,
            **self._shortlist_config(),
        }

    def export_tensors(self) -> dict[str, Tensor]:
        tensors = super().export_tensors()

        # The served layer reads embeddings that are normalized but not whitened, so the whitening
        # is folded into the columns that read them.
        for projection in ("q_proj", "k_proj", "v_proj"):
            name = f"layers.0.self_attn.{projection}.weight"
            embedding_columns, state_columns = tensors[name].chunk(2, dim=1)
            folded_columns = embedding_columns @ self.fc.whitenings[0]
            tensors[name] = torch.cat([folded_columns, state_columns], dim=1)

        # Where training calls `rms_normalize`, the checkpoint has a norm with a weight of ones.
        hidden_size = self.teacher.hidden_size
        last_input_index = len(self.aux_layer_ids)
        tensors["layers.0.input_layernorm.weight"] = torch.ones(hidden_size)
        for input_index in range(last_input_index):
            tensors[f"fc_norm.{input_index}.weight"] = torch.ones(hidden_size)
        # The corpus has the last layer's state after the target's final norm, but this format reads
        # it before. So that input's norm takes the weight of the final norm.
        tensors[f"fc_norm.{last_input_index}.weight"] = self.teacher.final_norm_weight
        return tensors

    @property
    def _layer(self) -> Eagle3Layer:
        (layer,) = self.layers
        assert isinstance(layer, Eagle3Layer)
        return layer

    def _whitened_embeddings(self, token_ids: Tensor) -> Tensor:
        return F.linear(rms_normalize(self.teacher.embedding[token_ids]), self.fc.whitenings[0])

    def _fc_inputs(self, batch: Minibatch) -> Tensor:
        """Return the normalized inputs of `fc`, as `[num_rows, 1 + num_aux_layers, hidden_size]`.

        The token's embedding comes first. Since a row reads the fused state of the row before, that
        tells it which token preceded its own.
        """
        embeddings = self.teacher.embed(batch.token_ids[:, None])
        inner_states = batch.aux_hidden_states[:, :-1]
        last_states = batch.aux_hidden_states[:, -1:]  # the target's final norm has been applied
        normalized = rms_normalize(torch.cat([embeddings, inner_states], dim=1))
        return torch.cat([normalized, last_states], dim=1)

    def _choose_continuing(self, is_correct: Tensor, num_later_rows: Tensor) -> Tensor:
        """Return the indices of the drafts that get a further draft after them.

        Serving discards whatever follows a wrong draft, so that is not trained.
        """
        continues = is_correct & (num_later_rows > 0)
        if self.training:
            continues &= torch.rand_like(continues, dtype=torch.float32) < _CONTINUE_PROBABILITY
        return continues.nonzero()[:, 0]
