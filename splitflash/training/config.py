"""This module holds the options of a training run, and divides its time between the phases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

UserPrompt = str | dict[str, Any]
"""This is the text of a user's turn, or the fields of a chat request, such as its messages."""

_GENERATION_FRACTION = 0.5


@dataclass(frozen=True)
class TrainingConfig:
    """These are the options of `splitflash train-draft`."""

    model: str  # the target's hub id or folder
    revision: str | None
    out: Path  # the folder that receives the drafter
    prompts: Sequence[UserPrompt]  # the user's prompts, of which there may be none
    minutes: float  # for both phases together, including what earlier runs in `out` have spent
    family: str  # a key of `STUDENTS`
    device: str  # "auto", "cpu" or "cuda"
    prompt_locations: Sequence[str] = ()  # each prompt's file and line, if it came from a file
    chat_template: str | None = None  # the Jinja source, if it is not the checkpoint's
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def generation_budget_s(self) -> float:
        """Return how long the generation phase may take."""
        return self.minutes * 60 * _GENERATION_FRACTION

    def training_budget_s(self, generation_s: float) -> float:
        """Return how long the training phase may take, after generation took `generation_s`.

        Training gets the time that generation left unused, and does not pay for its overrun.
        """
        return self.minutes * 60 - min(generation_s, self.generation_budget_s)
