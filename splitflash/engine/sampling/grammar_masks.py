"""Brings grammars' masks into their request slots, for each draft position and on every rank."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from splitflash.engine.runner.device import Device
from splitflash.engine.sampling.grammar_threads import ChoiceGrammar, wait_for_quick_masks
from splitflash.kernels.interface import ConstraintState
from splitflash.models.tensor_parallel import TensorParallelGroup


class GrammarMasks:
    """Writes the masks of one batch in one step. The drafter and the target use the same ones.

    The mask for the first new token was ready before the step was planned. Each later one depends
    on a draft, and may come late. Such a sequence yields no token from that position on.
    """

    def __init__(
        self,
        slots: Sequence[int],
        grammars: Mapping[int, ChoiceGrammar | None],
        state: ConstraintState,
        tp_group: TensorParallelGroup,
        device: Device,
    ) -> None:
        """`grammars` is by request slot. On every rank but the first, each is None."""
        self._slots = slots  # of the batch's sequences
        self._grammars = grammars
        self._state = state
        self._tp_group = tp_group
        self._device = device
        self._num_positions = 0  # that have been written
        self._wait_for_drafts: Callable[[], list[Any]] | None = None
        # These have had every mask so far.
        self._following = {slot: choice for slot, choice in grammars.items() if choice}

    def select(self, indices: list[int]) -> Self | None:
        """Return what goes on with only these sequences, or None if none has a grammar."""
        slots = [self._slots[index] for index in indices]
        selected = copy.copy(self)
        selected._slots = slots
        selected._grammars = {slot: each for slot, each in self._grammars.items() if slot in slots}
        selected._following = {
            slot: choice for slot, choice in self._following.items() if slot in slots
        }
        return selected if selected._grammars else None

    def write_first(self) -> None:
        """Write the masks of the first new tokens, unless that is done. It never waits."""
        if self._num_positions == 0:
            masks = {slot: choice.next_mask.result() for slot, choice in self._following.items()}
            self._write([self._to_words(masks)])

    def start_download(self, draft_token_ids: Tensor) -> None:
        """Start to copy to the host the drafts that the next `write_up_to` will be given.

        That call then waits for nothing that is launched after this one.
        """
        self._wait_for_drafts = self._device.download([draft_token_ids])

    def write_up_to(self, draft_token_ids: Tensor) -> None:
        """Write the masks that are still missing, up to that of the token after these drafts.

        The host waits here for the drafts, unless no grammar can follow them.
        """
        wait_for_drafts = self._wait_for_drafts
        self._wait_for_drafts = None
        self.write_first()
        positions = range(self._num_positions, draft_token_ids.shape[1] + 1)
        if not positions:
            return
        drafts = {}
        if any(choice.thread.is_quick for choice in self._following.values()):
            wait_for_drafts = wait_for_drafts or self._device.download([draft_token_ids])
            (rows,) = wait_for_drafts()
            drafts = dict(zip(self._slots, rows, strict=True))
        words = []
        for position in positions:
            masks = self._masks_after({slot: row[position - 1] for slot, row in drafts.items()})
            words.append(self._to_words(masks))
        self._write(words)

    def _masks_after(self, draft_by_slot: dict[int, int]) -> dict[int, bytes | None]:
        futures = {
            slot: choice.add_draft(draft_by_slot[slot])
            for slot, choice in self._following.items()
            if choice.thread.is_quick and slot in draft_by_slot
        }
        wait_for_quick_masks({self._following[slot]: future for slot, future in futures.items()})
        return {slot: future.result() for slot, future in futures.items() if future.done()}

    def _to_words(self, masks: dict[int, bytes | None]) -> NDArray[np.int32]:
        """Turn one position's masks, which are by slot, into `[grammar, word]`.

        A missing mask is all zeros, and its grammar is asked for no later one in this step.
        """
        words = np.zeros((len(self._grammars), self._state.masks.shape[2]), dtype=np.int32)
        for row, slot in zip(words, self._grammars, strict=True):
            mask_bytes = np.frombuffer(masks.get(slot) or b"", dtype=np.uint8)[: row.nbytes]
            row.view(np.uint8)[: len(mask_bytes)] = mask_bytes
            if not row.any():
                self._following.pop(slot, None)
        return words

    def _write(self, words_by_position: list[NDArray[np.int32]]) -> None:
        """Write the masks of the next positions, in one upload."""
        words = self._device.upload(np.stack(words_by_position, axis=1), np.int32)
        if self._tp_group.world_size > 1:
            # Lateness differs from process to process, and all ranks have to sample alike.
            words, *_ = self._tp_group.all_gather(words)
        slots = self._device.upload(list(self._grammars))
        start = self._num_positions
        self._num_positions += len(words_by_position)
        self._state.masks[:, start : self._num_positions][slots] = words
        num_masks = words.any(dim=2).sum(dim=1)
        if start:
            num_masks += self._state.num_masks[slots]
        self._state.num_masks[slots] = num_masks
