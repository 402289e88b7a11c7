"""Gives the draft logits that a student computes in training, to compare with the engine's."""

import torch

from splitflash.kernels.interface import UNLISTED_LOGIT
from splitflash.training.corpus import Sample
from splitflash.training.distillation import DistillationTargets
from splitflash.training.minibatch import Minibatch
from tests.support import families


class RecordingTargets(DistillationTargets):
    """These targets keep the logits that a student drafts from, in the form that the engine has."""

    def __init__(self, batch, lm_head):
        super().__init__(batch, torch.arange(len(lm_head)), lm_head)
        self.recorded = []

    def loss(self, logits, *args):
        self.recorded.append(logits)
        return super().loss(logits, *args)

    def rescored_loss(self, logits, top_columns, bias, *args):
        scores = logits.gather(1, top_columns) + bias
        self.recorded.append(
            torch.full_like(logits, UNLISTED_LOGIT).scatter(1, top_columns, scores)
        )
        return super().rescored_loss(logits, top_columns, bias, *args)


@torch.no_grad()
def student_logits(student, target, text, drafts):
    """Return the student's logits for a draft block whose anchor is the last token of `text`.

    A student goes on only while its drafts are right, so the answer is made to be those drafts.
    """
    token_ids = torch.tensor(text + drafts)
    states = families.aux_hidden_states(target, token_ids[None, :-1])[0]
    batch = Minibatch([Sample(token_ids, states, num_prompt_tokens=len(text) - 1)], "cpu")
    batch.anchor_rows = batch.anchor_rows[:1]
    targets = RecordingTargets(batch, student.teacher.lm_head)
    student.eval()(targets)
    return torch.cat(targets.recorded)
