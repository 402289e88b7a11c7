"""This is the DSpark student, which adds two heads to DFlash.

- The Markov head adds a low-rank bias to the logits, which depends only on the previous token.
- The confidence head predicts whether a draft will be accepted.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.training.distillation import DistillationTargets, LossOutput
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.base import NUM_DRAFT_TOKENS
from splitflash.training.students.codebook import SMALL_INIT_GAIN, Codebook
from splitflash.training.students.dflash import DFlashStudent
from splitflash.training.teacher import Teacher


class MarkovHead(nn.Module):
    """The bias for a candidate is the dot product of its vector with the previous token's."""

    def __init__(self, teacher: Teacher, rank: int) -> None:
        super().__init__()
        self.markov_w1 = Codebook(teacher, rank)  # for the previous token
        self.markov_w2 = Codebook(teacher, rank, gain=SMALL_INIT_GAIN)  # for the candidates


class ConfidenceHead(nn.Module):
    """This head reads a draft's state and the Markov head's vector for the previous token."""

    def __init__(self, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.proj = nn.Linear(hidden_size + rank, 1)

    def forward(self, draft_states: Tensor, previous_vectors: Tensor) -> Tensor:
        """Return the log-odds that each draft is accepted, as `[num_drafts]`."""
        features = torch.cat([draft_states, previous_vectors], dim=1)
        return self.proj(features)[:, 0].float()


class DSparkStudent(DFlashStudent):
    """This student trains both heads with the answer's true previous token at each position."""

    block_size = NUM_DRAFT_TOKENS  # in DSpark, the anchor's own position gives the first draft

    def __init__(
        self,
        teacher: Teacher,
        aux_layer_ids: tuple[int, ...],
        calibration_batch: Minibatch,
        design_number: int,
    ) -> None:
        super().__init__(teacher, aux_layer_ids, calibration_batch, design_number)
        self.markov_head = MarkovHead(teacher, self.design.codebook_rank)
        self.confidence_head = ConfidenceHead(teacher.hidden_size, self.design.codebook_rank)

    def draft_loss(
        self, targets: DistillationTargets, draft_states: Tensor, rows: Tensor, loss_weights: Tensor
    ) -> LossOutput:
        previous_vectors = self.markov_head.markov_w1(targets.batch.token_ids[rows])
        candidate_vectors = self.markov_head.markov_w2(targets.candidate_ids)
        bias = F.linear(previous_vectors, candidate_vectors)
        output = targets.loss(targets.logits(draft_states) + bias, rows, loss_weights)

        confidence_logits = self.confidence_head(draft_states, previous_vectors)
        confidence_loss = F.binary_cross_entropy_with_logits(
            confidence_logits, output.is_correct.float(), weight=loss_weights, reduction="sum"
        )
        return LossOutput(output.loss + confidence_loss, output.is_correct)

    def export_config(self) -> dict[str, Any]:
        heads_config = {
            "markov_rank": self.design.codebook_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        return self._common_config("Qwen3DSparkModel") | self._dflash_keys() | heads_config

    def export_tensors(self) -> dict[str, Tensor]:
        tensors = super().export_tensors()
        tensors["markov_head.markov_w1.weight"] = self.markov_head.markov_w1.export_table()
        tensors["markov_head.markov_w2.weight"] = self.markov_head.markov_w2.export_table()
        return tensors
