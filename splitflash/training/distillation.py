"""This module computes the distillation loss: the cross-entropy of drafts against soft labels.

A soft label is the teacher's distribution over the next token. It tells the student much more than
the one token that was generated. Greedy verification accepts only the teacher's first choice,
though, so a part of each label's mass is moved to that token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.training.minibatch import Minibatch

_HARD_LABEL_WEIGHT = 0.3  # the mass that is moved to the teacher's first choice


class LossOutput(NamedTuple):
    """This is the result of comparing a set of drafts with their labels."""

    loss: Tensor  # a scalar, summed over the drafts. Only its gradient has a meaning.
    is_correct: Tensor  # [num_drafts]: whether a draft's first choice is the answer's token


class DistillationTargets:
    """These are the soft labels of one minibatch, over a set of candidate tokens.

    All logits here have one column for each of `candidate_ids`. When gradients are disabled, as in
    evaluation, no labels are computed and the loss is zero.
    """

    def __init__(
        self,
        batch: Minibatch,
        candidate_ids: Tensor,
        lm_head: Tensor,
        *,
        logit_scale: float = 1.0,
        logit_soft_cap: float | None = None,
    ) -> None:
        """`lm_head` has the candidates' rows of the LM head: `[num_candidates, hidden_size]`.

        The scale and the cap are the target's, and apply only to the labels. A student's logits are
        the plain product with the LM head, since that is all that EAGLE-3's format can say.
        """
        self.batch = batch
        self.candidate_ids = candidate_ids
        self._lm_head = lm_head
        self._logit_scale = logit_scale
        self._logit_soft_cap = logit_soft_cap

        # Only anchor rows have a label, because no draft is ever made for a prompt's token.
        num_anchors = len(batch.anchor_rows)
        self._label_index_of_row = torch.zeros_like(batch.token_ids)
        self._label_index_of_row[batch.anchor_rows] = torch.arange(
            num_anchors, device=candidate_ids.device
        )
        self._labels = self._soft_labels() if torch.is_grad_enabled() else None

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Map normed states, `[n, hidden_size]`, to logits, `[n, num_candidates]`."""
        return F.linear(hidden_states, self._lm_head)

    def loss(self, logits: Tensor, rows: Tensor, loss_weights: Tensor | None = None) -> LossOutput:
        """Compare drafts with the labels. `logits[i]` predicts the token after row `rows[i]`.

        `logits` is `[num_drafts, num_candidates]`. `rows` and `loss_weights` are `[num_drafts]`.
        """
        draft_token_ids = self.candidate_ids[logits.max(dim=1).indices]
        is_correct = draft_token_ids == self.batch.next_token_ids[rows]
        if self._labels is None:
            return LossOutput(logits.new_zeros(()), is_correct)

        labels = self._labels.index_select(0, self._label_index_of_row[rows])
        gradient = logits.detach().softmax(dim=1).sub_(labels)
        return LossOutput(_loss_with_gradient(logits, gradient, loss_weights), is_correct)

    def rescored_loss(
        self, logits: Tensor, top_columns: Tensor, bias: Tensor, rows: Tensor, loss_weights: Tensor
    ) -> LossOutput:
        """Compare drafts with the labels, where a draft is the best of a few rescored candidates.

        `top_columns` has those candidates, and `bias` what is added to their logits. Both are
        `[num_drafts, top_k]`. The loss is the mean of two: that of the choice among them, and that
        of the plain logits, which must put the right token among their best.
        """
        scores = logits.detach().gather(1, top_columns).float() + bias
        chosen_columns = top_columns.gather(1, scores.argmax(dim=1, keepdim=True))[:, 0]
        is_correct = self.candidate_ids[chosen_columns] == self.batch.next_token_ids[rows]
        if self._labels is None:
            return LossOutput(logits.new_zeros(()), is_correct)

        labels = self._labels.index_select(0, self._label_index_of_row[rows])
        top_labels = labels.gather(1, top_columns).float()
        top_mass = top_labels.sum(dim=1, keepdim=True)
        top_gradient = scores.detach().softmax(dim=1) * top_mass - top_labels
        gradient = logits.detach().softmax(dim=1).sub_(labels)
        gradient.scatter_add_(1, top_columns, top_gradient.to(gradient.dtype))

        logits_loss = _loss_with_gradient(logits, gradient, loss_weights / 2)
        bias_loss = _loss_with_gradient(bias, top_gradient, loss_weights / 2)
        return LossOutput(logits_loss + bias_loss, is_correct)

    def _soft_labels(self) -> Tensor:
        """Return a label for each anchor row, as `[num_anchors, num_candidates]`."""
        last_hidden_states = self.batch.aux_hidden_states[self.batch.anchor_rows, -1]
        logits = self.logits(last_hidden_states)
        logits_dtype = logits.dtype
        if self._logit_scale != 1:
            logits *= self._logit_scale
        if soft_cap := self._logit_soft_cap:
            # Near 1, tanh in bfloat16 would give the likeliest tokens one and the same value.
            logits = logits.float().div_(soft_cap).tanh_().mul_(soft_cap)
        labels = logits.softmax(dim=1).to(logits_dtype)
        first_choices = labels.max(dim=1, keepdim=True).indices
        labels.mul_(1 - _HARD_LABEL_WEIGHT)
        labels.scatter_add_(1, first_choices, torch.full_like(labels[:, :1], _HARD_LABEL_WEIGHT))
        return labels


def _loss_with_gradient(logits: Tensor, gradient: Tensor, loss_weights: Tensor | None) -> Tensor:
    """Return a scalar whose gradient with respect to the logits is the one given, row-weighted.

    The gradient of cross-entropy is softmax(logits) - labels. The dot product of the logits with
    that constant has the same gradient, and spares autograd several passes over the logits. Its
    value is not the cross-entropy.
    """
    if loss_weights is not None:
        gradient = gradient * loss_weights[:, None].to(gradient.dtype)
    return (logits * gradient).sum().float()
