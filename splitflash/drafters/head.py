"""From a drafter's states to logits over the target's vocabulary."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.errors import SetupError
from splitflash.kernels.base import Kernels, Matrix
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

UNLISTED = -1000.0  # never drafted, unless a grammar allows nothing else
_OWN_TOKENS = 256


class Head:
    """Scores a list of tokens: all of them, or those of a reduced vocabulary."""

    def __init__(self, kernels: Kernels, matrix: Matrix, ids: Tensor | None, vocab: int) -> None:
        self._kernels, self._matrix, self._ids, self._vocab_size = kernels, matrix, ids, vocab

    def scores(self, states: Tensor, slots: Tensor) -> Tensor:
        """`[sequence, n, hidden]` to float32 `[sequence, n, listed token]`."""
        flat = self._kernels.logits(states.flatten(0, 1).contiguous(), self._matrix)
        return flat.unflatten(0, states.shape[:2])

    def spread(self, scores: Tensor, slots: Tensor) -> Tensor:
        """The same over the whole vocabulary."""
        if self._ids is None:
            return scores
        logits = scores.new_full((*scores.shape[:2], self._vocab_size), UNLISTED)
        return logits.index_copy_(2, self._ids, scores)

    def meet(self, slot: int, tokens: Iterable[int], *, new_request: bool = False) -> None:
        """These tokens have come up in the request in this slot."""


class ShortHead(Head):
    """Scores the ids below `common`, and the latest rarer tokens of each request's own text.

    A BPE vocabulary has its common tokens first, and a small drafter gets a rare one right
    mostly by copying it. The whole head would cost several times the rest of the drafter.
    """

    def __init__(self, kernels: Kernels, whole: Matrix, common: int, device: str) -> None:
        rows = kernels.embed(torch.arange(common, device=device), whole)
        super().__init__(kernels, kernels.pack(rows), None, whole.outputs)
        self._whole, self._common = whole, common
        # By slot. A free place has token 0, which is common.
        self._own = torch.zeros(0, _OWN_TOKENS, dtype=torch.int64, device=device)
        self._rows = torch.zeros(0, _OWN_TOKENS, whole.inputs, device=device)
        self._places: dict[int, dict[int, int]] = {}  # of each token, the latest met last

    def scores(self, states: Tensor, slots: Tensor) -> Tensor:
        slots = self._known(slots)
        own = states.float() @ self._rows[slots].mT
        own.masked_fill_(self._own[slots, None] == 0, UNLISTED)
        return torch.cat([super().scores(states, slots), own], dim=2)

    def spread(self, scores: Tensor, slots: Tensor) -> Tensor:
        common, own = scores.split([self._common, _OWN_TOKENS], dim=2)
        logits = scores.new_full((*scores.shape[:2], self._vocab_size), UNLISTED)
        logits.scatter_(2, self._own[self._known(slots), None].expand_as(own), own)
        logits[..., : self._common] = common
        return logits

    def meet(self, slot: int, tokens: Iterable[int], *, new_request: bool = False) -> None:
        if new_request:
            if (missing := slot + 1 - len(self._own)) > 0:
                self._rows = F.pad(self._rows, (0, 0, 0, 0, 0, missing))
                self._own = F.pad(self._own, (0, 0, 0, missing))
            self._own[slot], self._places[slot] = 0, {}
        places, fresh = self._places[slot], {}
        for token in tokens:
            if token < self._common:
                continue
            if (place := places.pop(token, None)) is None:
                place = len(places) if len(places) < _OWN_TOKENS else places.pop(next(iter(places)))
                fresh[place] = token
            places[token] = place
        if fresh:
            at, ids = self._own.new_tensor([list(fresh), list(fresh.values())])
            self._own[slot, at] = ids
            self._rows[slot, at] = self._kernels.embed(ids, self._whole).float()

    def _known(self, slots: Tensor) -> Tensor:
        """Padding has a slot that no request ever had. Any other will do for it."""
        return slots.clamp(max=len(self._own) - 1)


def load_head(weights: Weights, target: Transformer, size: int, shortlist: int = 0) -> Head:
    """The checkpoint's head of `size` tokens. If it has none, those rows of the target's."""
    kernels, vocab_size, ids = weights.kernels, target.head.outputs, None
    if size != vocab_size:
        ids = torch.arange(size, device=weights.device) + weights.indices("d2t", size)
        if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < size:
            raise SetupError(f"{weights.owner}: d2t does not give distinct tokens of the model")
    if "lm_head.weight" in weights:
        matrix = weights.matrix({"lm_head": size}, target.head.inputs)
    else:
        matrix = target.head if ids is None else kernels.pack(kernels.embed(ids, target.head))
    if shortlist and ids is None and shortlist < size:
        return ShortHead(kernels, matrix, shortlist, weights.device)
    return Head(kernels, matrix, ids, vocab_size)


def load_embedding(weights: Weights, target: Transformer) -> Matrix:
    """The checkpoint's, or else the target's."""
    if "embed_tokens.weight" not in weights:
        return target.embedding
    return weights.matrix({"embed_tokens": target.embedding.outputs}, target.embedding.inputs)


def peak_probability(scores: Tensor) -> Tensor:
    """The confidence of a drafter that has no head for it. `scores` is for one slot."""
    return scores[:, 0].softmax(dim=1).amax(dim=1)
