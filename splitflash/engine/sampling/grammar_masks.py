"""Brings grammars' masks into a step, for each draft position and to every rank."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitflash.engine.sampling.grammar_threads import ChoiceGrammar, wait_for_quick_masks
from splitflash.models.tensor_parallel import TensorParallelGroup

T = TypeVar("T")


class GrammarMasks:
    """Holds the masks of one batch in one step. The drafter and the target use the same ones.

    The mask for the first new token was ready before the step was planned. Each later one depends
    on a draft, and may come late. Such a sequence yields no token from that position on.
    """

    def __init__(
        self,
        grammars: Mapping[int, ChoiceGrammar | None],
        vocab_size: int,
        tp_group: TensorParallelGroup,
        device: str,
    ) -> None:
        """`grammars` is by index in the batch. On every rank but the first, each is None."""
        self._grammars = grammars
        self._vocab_size = vocab_size
        self._tp_group = tp_group
        self._device = device
        self._forbidden: list[dict[int, Tensor]] = []  # by position, and then by index
        self.first_unmasked_positions: dict[int, int] = {}  # by index, where a mask is missing

    def select(self, indices: list[int]) -> "GrammarMasks | None":
        """Return the masks so far of only these sequences, or None if none has a grammar."""

        def renumber(by_index: Mapping[int, T]) -> dict[int, T]:
            return {new: by_index[old] for new, old in enumerate(indices) if old in by_index}

        grammars = renumber(self._grammars)
        if not grammars:
            return None
        selected = GrammarMasks(grammars, self._vocab_size, self._tp_group, self._device)
        selected._forbidden = [renumber(masks) for masks in self._forbidden]
        selected.first_unmasked_positions = renumber(self.first_unmasked_positions)
        return selected

    def forbidden_after(self, draft_token_ids: list[list[int]]) -> dict[int, Tensor]:
        """Return, by index, the `[vocab]` mask of the tokens that may not follow these drafts.

        Every sequence has equally many drafts. Positions are first asked for in order.
        """
        position = len(draft_token_ids[0])
        if position == len(self._forbidden):
            masks = self._fetch(draft_token_ids) if self._tp_group.rank == 0 else {}
            self._forbidden.append(self._unpack(self._share(masks), position))
        return self._forbidden[position]

    def _fetch(self, draft_token_ids: list[list[int]]) -> dict[int, bytes | None]:
        choices = {index: choice for index, choice in self._grammars.items() if choice}
        if not draft_token_ids[0]:
            return {index: choice.next_mask.result() for index, choice in choices.items()}

        futures = {
            choice: choice.add_draft(draft_token_ids[index][-1])
            for index, choice in choices.items()
            if choice.thread.is_quick and index in self._forbidden[-1]
        }
        wait_for_quick_masks(futures)
        return {
            index: futures[choice].result()
            for index, choice in choices.items()
            if choice in futures and futures[choice].done()
        }

    def _share(self, masks: dict[int, bytes | None]) -> NDArray[np.uint8]:
        """Return the first rank's masks as `[grammar, byte]`. A missing one is all zeros."""
        num_bytes = -(-self._vocab_size // 8)
        packed = np.zeros((len(self._grammars), num_bytes), dtype=np.uint8)
        for row, index in zip(packed, self._grammars, strict=True):
            if mask := masks.get(index):
                row[:] = np.frombuffer(mask, dtype=np.uint8, count=num_bytes)
        if self._tp_group.world_size == 1:
            return packed
        # Lateness differs from process to process, and all ranks have to sample alike.
        first_rank, *_ = self._tp_group.all_gather(torch.from_numpy(packed).to(self._device))
        return first_rank.cpu().numpy()

    def _unpack(self, packed: NDArray[np.uint8], position: int) -> dict[int, Tensor]:
        bits = np.unpackbits(~packed, axis=1, count=self._vocab_size, bitorder="little")
        all_forbidden = torch.from_numpy(bits.view(np.bool_)).to(self._device)
        forbidden = {}
        for row, index in enumerate(self._grammars):
            if packed[row].any():
                forbidden[index] = all_forbidden[row]
            else:
                self.first_unmasked_positions.setdefault(index, position)
        return forbidden

    def cut_drafts(self, draft_token_ids: Tensor) -> Tensor:
        """Return drafts for counting, in which the one before each missing mask matches no token.

        The token at that draft's position is sound, accepted or not, and is then the last.
        """
        if not self.first_unmasked_positions or draft_token_ids.shape[1] == 0:
            return draft_token_ids
        cut = draft_token_ids.clone()
        for index, position in self.first_unmasked_positions.items():
            # Only a grammar that has failed lacks its first mask. The scheduler ends its request.
            # The mask may also be one for a draft that was made, but is not verified.
            if position <= cut.shape[1]:
                cut[index, max(0, position - 1)] = -1
        return cut
