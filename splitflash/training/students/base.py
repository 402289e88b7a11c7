"""This module defines the interface that the trainer needs from each family's student."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from splitflash.training.distillation import DistillationTargets
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.whitening import AuxProjection
from splitflash.training.teacher import Teacher

NUM_DRAFT_TOKENS = 7


class StudentOutput(NamedTuple):
    """This is the result of drafting from the anchors of a minibatch."""

    loss: Tensor  # a scalar, averaged over the anchors. Only its gradient has a meaning.
    num_accepted: Tensor  # [num_anchors]: how many drafts are correct before the first wrong one


class Student(nn.Module, ABC):
    """A student drafts from many anchors at once. It shares the teacher's embedding and LM head."""

    peak_learning_rate: float = 2.2e-3
    fc: AuxProjection  # every family has one, under this name

    def __init__(
        self,
        teacher: Teacher,
        aux_layer_ids: tuple[int, ...],
        calibration_batch: Minibatch,
        design_number: int,
    ) -> None:
        """Initialize the weights. `calibration_batch` gives statistics of the target's states.

        `block_design.py` says what `design_number` means. EAGLE-3 is the same in all designs.
        """
        super().__init__()
        self.teacher = teacher
        self.aux_layer_ids = aux_layer_ids

    @abstractmethod
    def forward(self, targets: DistillationTargets) -> StudentOutput:
        """Draft from the anchors of `targets.batch`, and compare the drafts with the targets.

        In training mode a student may skip anchors or draft positions, to save time. In evaluation
        mode it must draft from every anchor, exactly as the served drafter would.
        """

    @abstractmethod
    def export_config(self) -> dict[str, Any]:
        """Return the contents of the drafter's config.json."""

    def export_tensors(self) -> dict[str, Tensor]:
        """Return the drafter's weights, by the names that its family's checkpoints use."""
        tensors: dict[str, Tensor] = dict(self.named_parameters())
        tensors["fc.weight"] = self.fc.folded_weight()
        return tensors

    def _shortlist_config(self) -> dict[str, Any]:
        """Return the keys of config.json that say which tokens adaptive serving always scores."""
        token_ids = self.teacher.shortlist_token_ids
        return {"shortlist_size": len(token_ids), "shortlist_token_ids": token_ids}
