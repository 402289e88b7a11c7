"""From a drafter's states to logits over the target's vocabulary."""

from collections.abc import Iterable

import torch
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.base import UNLISTED, Shortlist
from splitflash.models.transformer import Transformer
from splitflash.models.vocab_table import VocabTable
from splitflash.models.weights import Weights

_OWN_TOKENS = 256


class DraftHead:
    """Scores a list of tokens: all of them, or those of a reduced vocabulary."""

    def __init__(self, table: VocabTable, ids: Tensor | None, vocab_size: int) -> None:
        self._table, self._ids, self._vocab_size = table, ids, vocab_size

    def scores(self, states: Tensor, slots: Tensor) -> Tensor:
        """Float32 `[row, listed token]`. Each of `slots` has as many rows. It can be replayed."""
        return self._table.logits(states)

    def spread(self, scores: Tensor) -> Tensor:
        """`[sequence, slot, listed token]`, over the whole vocabulary."""
        if self._ids is None:
            return scores
        logits = scores.new_full((*scores.shape[:2], self._vocab_size), UNLISTED)
        return logits.index_copy_(2, self._ids, scores)

    def note_tokens(self, slot: int, tokens: Iterable[int], *, new_request: bool = False) -> None:
        """These tokens have come up in the request in this slot."""


class ShortHead(DraftHead):
    """Scores the ids below `common`, and the latest rarer tokens of each request's own text.

    A BPE vocabulary has its common tokens first, and a small drafter gets a rare one right
    mostly by copying it. The whole head would cost several times the rest of the drafter.
    """

    def __init__(self, whole: VocabTable, common: int, slots: int) -> None:
        lowest = torch.arange(common, device=whole.matrix.data.device)
        super().__init__(whole.subset(lowest, exact=False), None, whole.size)
        self._whole, self._common = whole, common
        own_ids = lowest.new_zeros(slots, _OWN_TOKENS)
        own_rows = whole.rows(lowest[:1]).new_zeros(slots, _OWN_TOKENS, whole.width)
        self._list = Shortlist(self._table.matrix, own_ids, own_rows, whole.size)
        self._places: dict[int, dict[int, int]] = {}  # of each token, the latest met last

    def scores(self, states: Tensor, slots: Tensor) -> Tensor:
        return self._table.kernels.shortlist_logits(states, self._list, slots)

    def note_tokens(self, slot: int, tokens: Iterable[int], *, new_request: bool = False) -> None:
        if new_request:
            self._list.ids[slot], self._places[slot] = 0, {}
        places, fresh = self._places[slot], {}
        for token in tokens:
            if token < self._common:
                continue
            if (place := places.pop(token, None)) is None:
                place = len(places) if len(places) < _OWN_TOKENS else places.pop(next(iter(places)))
                fresh[place] = token
            places[token] = place
        if fresh:
            at, ids = self._list.ids.new_tensor([list(fresh), list(fresh.values())])
            self._list.ids[slot, at] = ids
            self._list.rows[slot, at] = self._whole.rows(ids)


def load_head(
    weights: Weights, target: Transformer, size: int, shortlist: int, slots: int
) -> DraftHead:
    """The checkpoint's head of `size` tokens. If it has none, those rows of the target's."""
    table, vocab_size, ids = target.head, target.head.size, None
    if size != vocab_size:
        ids = torch.arange(size, device=weights.device) + weights.indices("d2t", size)
        if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < size:
            raise SetupError(f"{weights.owner}: d2t does not give distinct tokens of the model")
    short = not weights.exact and ids is None and 0 < shortlist < size
    if "lm_head.weight" in weights:
        table = VocabTable.load(weights, "lm_head", size, table.width, exact=short)
    elif ids is not None:
        table = table.subset(ids, exact=weights.exact)
    return ShortHead(table, shortlist, slots) if short else DraftHead(table, ids, vocab_size)


def load_embedding(weights: Weights, target: Transformer) -> VocabTable:
    """The checkpoint's, or else the target's."""
    table = target.embedding
    if "embed_tokens.weight" not in weights:
        return table
    return VocabTable.load(weights, "embed_tokens", table.size, table.width, exact=True)
