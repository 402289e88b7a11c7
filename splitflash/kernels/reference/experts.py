"""A mixture of experts in plain torch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from splitflash.kernels.interface import Activation, ExpertChoices, Matrix, MoEGate, Norm
from splitflash.kernels.quantized import Weight, joined
from splitflash.kernels.reference.linear import activate, as_matrix, multiply, rms_norm


class ReferenceExpertOps:
    fp8_activations = False

    def pack_experts(
        self,
        weights: Iterable[Weight],
        biases: Tensor | None = None,
        *,
        activation: Activation | None = None,
    ) -> Matrix:
        stacked = joined(list(weights), torch.stack)  # [expert, row, input]
        return as_matrix(stacked, biases, activation)

    def route(self, logits: Tensor, gate: MoEGate) -> ExpertChoices:
        if gate.bias is None:
            scores = logits.softmax(dim=1)
            choice_scores = scores
        else:
            scores = logits.sigmoid()
            choice_scores = scores + gate.bias
        if gate.num_groups > 1:
            choice_scores = _keep_best_groups(choice_scores, gate)
        expert_ids = choice_scores.topk(gate.top_k, dim=1).indices
        shares = scores.gather(1, expert_ids)
        if gate.normalized:
            shares = shares / (shares.sum(dim=1, keepdim=True) + 1e-20)
        shares = shares * gate.scale
        if gate.expert_scales is not None:
            shares = shares * gate.expert_scales[expert_ids]
        return ExpertChoices(expert_ids, shares)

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
        local_ids = choices.ids - first_expert
        outputs = x.new_zeros(*local_ids.shape, down.outputs)  # [token, choice, output]
        for expert in set(range(len(down.data))).intersection(local_ids.flatten().tolist()):
            tokens, choice = torch.where(local_ids == expert)
            y = self._expert_linear(self._expert_linear(x[tokens], gate_up, expert), down, expert)
            if output_norm:
                y = rms_norm(y.float(), output_norm).to(x.dtype)
            outputs[tokens, choice] = y
        # The order of torch's own sum depends on the number of tokens, so add one by one.
        total, *others = (outputs * choices.weights[..., None]).unbind(1)
        for other in others:
            total = total + other
        return total.to(x.dtype)

    def _expert_linear(self, x: Tensor, matrix: Matrix, expert: int) -> Tensor:
        y = multiply(x, matrix, self.fp8_activations, expert)
        return activate(y, matrix.activation) if matrix.activation else y


def _keep_best_groups(choice_scores: Tensor, gate: MoEGate) -> Tensor:
    """Return `[token, expert]` scores with -inf for the experts outside a token's best groups."""
    by_group = choice_scores.unflatten(1, (gate.num_groups, -1))
    group_scores = by_group.topk(2, dim=2).values.sum(dim=2)
    best_groups = group_scores.topk(gate.num_groups_chosen, dim=1).indices
    penalties = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0)
    return (by_group + penalties[..., None]).flatten(1)
