"""The ops of a mixture of experts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from splitflash.kernels.interface.linear import Activation, Matrix, Norm
from splitflash.kernels.quantized import Weight


@dataclass(frozen=True, slots=True)
class MoEGate:
    """Says how a token's router logits choose its experts, and how those are weighted."""

    top_k: int  # the number of experts for each token
    normalized: bool  # whether a token's weights add up to 1, before `scale`
    scale: float = 1.0
    # [expert] float32. With a bias, scores are sigmoids instead of a softmax. The bias counts when
    # experts are chosen, and not in their weights.
    bias: Tensor | None = None
    # Experts come only from the `num_groups_chosen` best of so many equal groups. A group's score
    # is the sum of its two best experts' scores.
    num_groups: int = 1
    num_groups_chosen: int = 1
    expert_scales: Tensor | None = (
        None  # [expert] float32: each multiplies its weight, like `scale`
    )


class ExpertChoices(NamedTuple):
    """The experts that each token was routed to, the best first."""

    ids: Tensor  # [token, choice]
    weights: Tensor  # [token, choice] float32: the weight of each expert's result


class ExpertOps(Protocol):
    def pack_experts(
        self,
        weights: Iterable[Weight],
        biases: Tensor | None = None,
        *,
        activation: Activation | None = None,
    ) -> Matrix:
        """Pack one projection of consecutive experts. All must have one shape and one format.

        `biases` is `[expert, row]`.
        """

    def route(self, logits: Tensor, gate: MoEGate) -> ExpertChoices:
        """Choose each token's experts from its float32 router logits, `[token, expert]`."""

    def experts(
        self,
        x: Tensor,
        choices: ExpertChoices,
        gate_up: Matrix,
        down: Matrix,
        first_expert: int,
        output_norm: Norm | None = None,
        num_experts: int | None = None,
    ) -> Tensor:
        """Return each token's sum of `share * output_norm(down(gate_up(x)))` over its experts.

        The matrices hold this rank's experts, whose ids start at `first_expert`. A choice of any
        other expert adds nothing.
        `num_experts` counts those of all ranks, if there are others. It tells a back end how many
        rows to expect for each expert.
        """
