"""Turns a drafter's hidden states into logits over the target's vocabulary."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.interface import UNLISTED_LOGIT, Shortlist
from splitflash.models.layers.embedding import VocabTable
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

_MAX_RARE_TOKENS = 256  # in one request's shortlist


class DraftHead:
    """Is a drafter's LM head. Its vocabulary is the target's, or a part of it.

    `target_ids` has the target's id for each of the head's tokens, or is None if they are the same.
    """

    def __init__(self, table: VocabTable, target_ids: Tensor | None, vocab_size: int) -> None:
        self._table = table
        self._target_ids = target_ids
        self._vocab_size = vocab_size

    def logits(self, hidden_states: Tensor, request_slots: Tensor) -> Tensor:
        """Return float32 `[token, draft vocab]`. Each request has equally many of the tokens.

        It calls only kernels, so it may be part of a pass that is replayed.
        """
        return self._table.logits(hidden_states)

    def to_target_vocab(self, logits: Tensor) -> Tensor:
        """Widen `[sequence, draft position, draft vocab]`. Other tokens get `UNLISTED_LOGIT`."""
        if self._target_ids is None:
            return logits
        widened = logits.new_full((*logits.shape[:2], self._vocab_size), UNLISTED_LOGIT)
        return widened.index_copy_(2, self._target_ids, logits)

    def to_logits_order(self, bias: Tensor) -> Tensor:
        """Order `[..., draft vocab]` as the columns of `logits` are. It may change its argument."""
        return bias

    def note_tokens(
        self, request_slot: int, token_ids: Iterable[int], *, new_request: bool = False
    ) -> None:
        """Learn that these tokens occur in a request. Only a `ShortlistHead` has a use for that."""


class ShortlistHead(DraftHead):
    """Scores only the common tokens, and the latest rarer tokens of each request's own text.

    A small drafter gets a rare token right mostly by copying it, and the whole head would cost
    several times as much as the rest of the drafter.

    The kernel puts the common tokens in the first columns. So a common token with a high id trades
    columns with a rare one that has a low id, and `to_target_vocab` trades them back, in place.
    """

    def __init__(
        self,
        table: VocabTable,
        num_common_tokens: int,
        num_request_slots: int,
        common_token_ids: Sequence[int] = (),
    ) -> None:
        """Without `common_token_ids`, the common tokens are those with the lowest ids."""
        super().__init__(table, target_ids=None, vocab_size=table.vocab_size)
        self._num_common_tokens = num_common_tokens
        high_ids = sorted(each for each in common_token_ids if each >= num_common_tokens)
        low_ids = sorted({*range(len(common_token_ids))} - {*common_token_ids})
        self._column_by_traded_id = dict(zip(high_ids + low_ids, low_ids + high_ids, strict=True))
        common_ids = torch.arange(num_common_tokens, device=table.matrix.data.device)
        self._traded_ids = common_ids.new_tensor(high_ids + low_ids)
        self._traded_columns = common_ids.new_tensor(low_ids + high_ids)
        common_ids[low_ids] = common_ids.new_tensor(high_ids)
        common = table.subset(common_ids, exact=False)
        shape = (num_request_slots, _MAX_RARE_TOKENS)
        # A common token's column, such as 0, marks an unused entry.
        self._rare_columns = common_ids.new_zeros(shape)
        self._rare_vectors = table.embed(common_ids[:1]).new_zeros(*shape, table.hidden_size)
        self._shortlist = Shortlist(
            common.matrix, self._rare_columns, self._rare_vectors, table.vocab_size
        )
        # For each request slot, this maps a rare token to its entry, least recently seen first.
        self._entries: dict[int, dict[int, int]] = {}

    def logits(self, hidden_states: Tensor, request_slots: Tensor) -> Tensor:
        return self._table.kernels.shortlist_logits(hidden_states, self._shortlist, request_slots)

    def to_target_vocab(self, logits: Tensor) -> Tensor:
        return self.to_logits_order(logits)  # trading twice restores the order

    def to_logits_order(self, bias: Tensor) -> Tensor:
        if not self._column_by_traded_id:
            return bias
        shape = (*bias.shape[:-1], -1)
        traded = bias.gather(-1, self._traded_ids.expand(shape))
        return bias.scatter_(-1, self._traded_columns.expand(shape), traded)

    def note_tokens(
        self, request_slot: int, token_ids: Iterable[int], *, new_request: bool = False
    ) -> None:
        if new_request:
            self._rare_columns[request_slot] = 0
            self._entries[request_slot] = {}
        entry_of = self._entries[request_slot]
        new_id_by_entry = {}
        for token_id in token_ids:
            if self._column(token_id) < self._num_common_tokens:
                continue
            entry = entry_of.pop(token_id, None)
            if entry is None:
                entry = len(entry_of)
                if entry == _MAX_RARE_TOKENS:  # the list is full, so its oldest token makes room
                    entry = entry_of.pop(next(iter(entry_of)))
                new_id_by_entry[entry] = token_id
            entry_of[token_id] = entry

        if new_id_by_entry:
            ids = list(new_id_by_entry.values())
            updates = [list(new_id_by_entry), ids, [self._column(token_id) for token_id in ids]]
            entries, new_ids, new_columns = self._rare_columns.new_tensor(updates)
            self._rare_columns[request_slot, entries] = new_columns
            self._rare_vectors[request_slot, entries] = self._table.embed(new_ids)

    def _column(self, token_id: int) -> int:
        return self._column_by_traded_id.get(token_id, token_id)


def load_head(
    weights: Weights,
    target: Transformer,
    *,
    hidden_size: int,
    draft_vocab_size: int,
    shortlist: Sequence[int],
    num_request_slots: int,
) -> DraftHead:
    """Load the checkpoint's LM head. If it has none, borrow the target's, or its part of it."""
    table = target.lm_head
    vocab_size = table.vocab_size
    weights.skip("t2d")  # it only marks the tokens that `d2t` lists
    target_ids = None
    if draft_vocab_size == vocab_size:
        weights.skip("d2t")  # with the whole vocabulary, there is nothing to map
    else:
        target_ids = _load_target_ids(weights, draft_vocab_size, vocab_size)

    uses_shortlist = not weights.exact and target_ids is None and 0 < len(shortlist) < vocab_size
    if "lm_head.weight" in weights:
        # A shortlist looks up single tokens' vectors.
        table = VocabTable.load(
            weights, "lm_head", draft_vocab_size, hidden_size, can_embed=uses_shortlist
        )
    elif target_ids is not None:
        table = table.subset(target_ids, exact=weights.exact)
    if uses_shortlist:
        return ShortlistHead(table, len(shortlist), num_request_slots, shortlist)
    return DraftHead(table, target_ids, vocab_size)


def load_embedding(weights: Weights, target: Transformer, hidden_size: int) -> VocabTable:
    """Load the checkpoint's embedding. If it has none, borrow the target's."""
    table = target.embedding
    if "embed_tokens.weight" not in weights:
        return table
    return VocabTable.load(weights, "embed_tokens", table.vocab_size, hidden_size, can_embed=True)


def _load_target_ids(weights: Weights, draft_vocab_size: int, vocab_size: int) -> Tensor:
    offsets = weights.indices("d2t", draft_vocab_size)  # from each draft id to the target's id
    target_ids = torch.arange(draft_vocab_size, device=weights.device) + offsets
    are_in_range = target_ids.min() >= 0 and target_ids.max() < vocab_size
    if not are_in_range or len(target_ids.unique()) < draft_vocab_size:
        raise SetupError(
            f"{weights.checkpoint_name}: d2t does not give distinct tokens of the model"
        )
    return target_ids
