"""A mixture of experts in plain torch."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.composed import ComposedExpertOps
from splitflash.kernels.interface import ExpertChoices, Matrix, MoEGate
from splitflash.kernels.quantized import Weight, joined
from splitflash.kernels.reference.linear import as_matrix, dense_weight, silu_and_mul


class ReferenceExpertOps(ComposedExpertOps):
    def pack_experts(self, weights: Iterable[Weight], *, gated: bool = False) -> Matrix:
        stacked = joined(list(weights), torch.stack)  # [expert, row, input]
        return as_matrix(stacked, bias=None, gated=gated)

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
        return ExpertChoices(expert_ids, shares * gate.scale)

    def grouped_linear(self, x: Tensor, matrix: Matrix, expert_ids: Tensor) -> Tensor:
        num_tokens, num_choices = expert_ids.shape
        inputs = x.view(num_tokens, -1, matrix.inputs).expand(num_tokens, num_choices, -1)
        out = x.new_zeros(num_tokens, num_choices, matrix.outputs)
        held_experts = set(range(len(matrix.data)))
        for expert in held_experts.intersection(expert_ids.flatten().tolist()):
            chose_expert = expert_ids == expert
            y = F.linear(inputs[chose_expert], dense_weight(matrix, expert))
            out[chose_expert] = silu_and_mul(y) if matrix.gated else y
        return out


def _keep_best_groups(choice_scores: Tensor, gate: MoEGate) -> Tensor:
    """Return `[token, expert]` scores with -inf for the experts outside a token's best groups."""
    by_group = choice_scores.unflatten(1, (gate.num_groups, -1))
    group_scores = by_group.topk(2, dim=2).values.sum(dim=2)
    best_groups = group_scores.topk(gate.num_groups_chosen, dim=1).indices
    penalties = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0)
    return (by_group + penalties[..., None]).flatten(1)
