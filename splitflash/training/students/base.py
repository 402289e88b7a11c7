"""What the trainer asks of a family."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from splitflash.training.minibatch import Minibatch
from splitflash.training.students.parts import Fuse
from splitflash.training.teacher import Lesson, Teacher

DRAFTS = 7
SHORTLIST = 4096


class Attempt(NamedTuple):
    loss: Tensor  # for each block
    accepted: Tensor  # drafts, at each anchor that it tried. Out of training it tries them all.


class Student(nn.Module, ABC):
    fc: Fuse

    def __init__(self, teacher: Teacher, taps: tuple[int, ...], typical: Minibatch) -> None:
        """`typical` shows how the model's states are distributed."""
        super().__init__()
        self.teacher, self.taps = teacher, taps

    @abstractmethod
    def forward(self, lesson: Lesson) -> Attempt: ...

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The checkpoint's config.json."""

    def tensors(self) -> dict[str, Tensor]:
        """The checkpoint's weights."""
        return dict[str, Tensor](self.named_parameters()) | {"fc.weight": self.fc.folded()}

    def speculators_config(
        self, family: str, architecture: str, layer: dict[str, Any], drafts: int
    ) -> dict[str, Any]:
        model = self.teacher.model.checkpoint
        return {
            "architectures": [architecture],
            "speculators_model_type": family,
            "speculators_config": {
                "algorithm": family,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
                "verifier": {
                    "name_or_path": model.name,
                    "architectures": model.json("config.json").get("architectures", []),
                },
            },
            "transformer_layer_config": layer,
            "draft_vocab_size": layer["vocab_size"],
            "num_target_layers": len(self.teacher.model.architecture.layers),
            "dtype": "bfloat16",
        }
