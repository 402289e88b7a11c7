"""What a student borrows from the model, and how its drafts are graded."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.spec import ModelSpec
from splitflash.models.vocab_table import VocabTable
from splitflash.models.weights import Weights
from splitflash.training.corpus import Sample
from splitflash.training.minibatch import Minibatch

# The head would be most of a step's cost. So the softmax covers these, and the batch's own tokens.
_COMMON_TOKENS = 2560
_RANDOM_TOKENS = 512
_HARD_SHARE = 0.3  # of a label, the model's first choice. The rest is its distribution.


class Teacher:
    def __init__(self, model: ModelSpec, samples: Sequence[Sample], device: str) -> None:
        arch = model.architecture
        weights = Weights(model.checkpoint, ReferenceKernels(), torch.float32, device)
        shape = (arch.vocab_size, arch.hidden_size)
        self.model, self.device = model, device
        self.embedding = self.head = weights.tensor("model.embed_tokens.weight", *shape)
        if not model.tied_head:  # it may be quantized
            head = VocabTable.load(weights, "lm_head", *shape, exact=True)
            self.head = head.rows(torch.arange(head.size, device=device))
        self.final_norm = weights.tensor("model.norm.weight", arch.hidden_size)
        # A state whose channels have this size gives logits that are close together.
        self.calm_scale = 2.4 / float(self.head.std()) / arch.hidden_size**0.5
        tokens = torch.cat([sample.tokens for sample in samples])
        self.counts = torch.bincount(tokens, minlength=arch.vocab_size).to(device)
        self._common = self.counts.topk(min(_COMMON_TOKENS, arch.vocab_size)).indices

    def lesson(self, batch: Minibatch) -> "Lesson":
        drawn = torch.randint(len(self.head), (_RANDOM_TOKENS,), device=self.device)
        tokens = torch.cat([self._common, drawn, batch.tokens, batch.following]).unique()
        return Lesson(batch, tokens, self.head[tokens])

    def exam(self, batch: Minibatch) -> "Lesson":
        """Over the whole vocabulary."""
        return Lesson(batch, torch.arange(len(self.head), device=self.device), self.head)


class Grade(NamedTuple):
    loss: Tensor  # only its gradient has a meaning
    right: Tensor  # for each draft: whether its first choice is the answer's token


class Lesson:
    """One minibatch's labels, over the candidate `tokens`."""

    def __init__(self, batch: Minibatch, tokens: Tensor, head: Tensor) -> None:
        self.batch, self.tokens, self._head = batch, tokens, head
        self._label_of = torch.zeros_like(batch.tokens)
        self._label_of[batch.anchors] = torch.arange(len(batch.anchors), device=tokens.device)
        self._labels = None
        if torch.is_grad_enabled():
            labels = self.logits(batch.states[batch.anchors, -1]).float().softmax(dim=1)
            first = labels.argmax(dim=1, keepdim=True)
            self._labels = labels.mul_(1 - _HARD_SHARE)
            labels.scatter_add_(1, first, torch.full_like(labels[:, :1], _HARD_SHARE))

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self._head)

    def grade(self, logits: Tensor, rows: Tensor, weights: Tensor | None = None) -> Grade:
        """Cross-entropy of drafts for the tokens that follow `rows`, summed."""
        right = self.tokens[logits.max(dim=1).indices] == self.batch.following[rows]
        if self._labels is None:
            return Grade(logits.new_zeros(()), right)
        # Its gradient is known, and writing that down spares several passes over the logits.
        slope = logits.detach().float().softmax(dim=1).sub_(self._labels[self._label_of[rows]])
        if weights is not None:
            slope.mul_(weights[:, None])
        return Grade(torch.dot(logits.float().flatten(), slope.flatten()), right)
