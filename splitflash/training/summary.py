"""This module says what a finished run has achieved, and how far that figure can be trusted."""

from dataclasses import dataclass

# Among only a few answers, one that repeats itself is enough to double the acceptance length.
_MIN_HELD_OUT_ANSWERS = 10
_MIN_HELD_OUT_TOKENS = 1000
# Before this many steps a student is little more than its initial circuit, which only copies.
_MIN_STEPS = 20
_MIN_USEFUL_ACCEPTANCE_LENGTH = 1.2  # below this, drafting costs more time than it saves


@dataclass(frozen=True)
class RunSummary:
    """These figures count all runs in a folder. Tokens are those of answers, and not of prompts."""

    acceptance_length: float  # on the held-out answers
    num_held_out_answers: int
    num_held_out_tokens: int
    num_training_tokens: int
    num_steps: int
    num_epochs: float

    def describe(self) -> str:
        """Return a few lines for the user, which end with a warning if there is a reason."""
        lines = [
            f"Training steps: {self.num_steps:,}, in {self.num_epochs:.1f} passes over "
            f"{self.num_training_tokens:,} tokens.",
            f"Held-out answers: {self.num_held_out_answers}, with {self.num_held_out_tokens:,} "
            f"tokens. The drafter's acceptance length on them is {self.acceptance_length:.2f}.",
        ]
        if self._is_too_short():
            lines.append(
                "Warning: this run was too short to judge, and the acceptance length in serving "
                f"may be far lower. A figure to trust needs at least {_MIN_STEPS} steps, and "
                f"{_MIN_HELD_OUT_ANSWERS} held-out answers with {_MIN_HELD_OUT_TOKENS:,} tokens."
            )
        elif self.acceptance_length < _MIN_USEFUL_ACCEPTANCE_LENGTH:
            lines.append("That is too low to gain speed.")
        return "\n".join(lines)

    def _is_too_short(self) -> bool:
        return (
            self.num_held_out_answers < _MIN_HELD_OUT_ANSWERS
            or self.num_held_out_tokens < _MIN_HELD_OUT_TOKENS
            or self.num_steps < _MIN_STEPS
        )
