"""Per-request device state. It lives in a fixed slot, so a batch may list requests in any order."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from splitflash.engine.cache.pool import SCRATCH
from splitflash.engine.plan import Join, Plan
from splitflash.engine.runner.device import Device
from splitflash.engine.spec import DRAFT, Limits, pages_for
from splitflash.kernels.base import AttentionMetadata, SlotState


class Slots:
    """One more slot than there are requests: the last is for padding, and owns only scratch.

    Values go in by `fill_`. Assigning a number would copy it from the host, and wait for a GPU.
    """

    def __init__(self, limits: Limits, device: Device) -> None:
        self._limits, self._upload = limits, device.upload
        self.padding = limits.max_running
        count, reach = limits.max_running + 1, limits.max_length + limits.lookahead

        self.lengths, self.anchors = self._zeros(count), self._zeros(count)  # see `SlotState`
        self.context_starts = self._zeros(count)
        self.tables = {
            name: self._zeros(count, pages_for(reach, paging.page_size))
            for name, paging in limits.groups.items()
            if limits.table_of(name) == name
        }
        # Positions, known to the host.
        self._covered = {name: [0] * self.padding + [math.inf] for name in self.tables}
        # Graphs hold on to the addresses of the shapes of blocks.
        self._block_shape, self._shape = cache(self._upload_shape), lru_cache(8)(self._upload_shape)

    def prepare(self, plan: Plan) -> None:
        """Set up the plan's new requests and pages, and check that no write will miss them."""
        for join in plan.joins:
            self._join(join)
        for update in plan.updates:
            end = update.first_index + len(update.pages)
            line = self.tables[update.table][update.slot]
            line[update.first_index : end] = self._upload(update.pages)
            page_size = self._limits.groups[update.table].page_size
            self._covered[update.table][update.slot] = end * page_size
        for block in plan.blocks:
            self._require(block.slot, block.max_start + self._limits.max_decode_tokens)
        for chunk in plan.chunks:
            self._require(chunk.slot, chunk.start + len(chunk.tokens))

    def batches(self, slots: Tensor, queries: list[int], *groups: str) -> list[AttentionMetadata]:
        """For each group: these slots, each with so many new positions after its length."""
        blocks = min(queries) == max(queries) <= self._limits.max_decode_tokens
        shape = (self._block_shape if blocks else self._shape)(tuple(queries))
        counts, nothing_hidden, query_start_loc, token_sequences, token_offsets = shape
        before, token_slots = self.lengths[slots], slots[token_sequences]
        lengths, positions = before + counts, before[token_sequences] + token_offsets

        batches: list[AttentionMetadata] = []
        for group in groups:
            table = self.tables[self._limits.table_of(group)]
            if (
                not batches or table is not batches[-1].block_table
            ):  # paired groups share their rows
                size = self._limits.groups[group].page_size
                rows = table[token_slots, positions // size] * size + positions % size
            hidden = nothing_hidden
            if group == DRAFT:  # a resumed request also passes over what its drafter never sees
                hidden = torch.minimum(self.context_starts[slots], before)
            fields = (query_start_loc, lengths, hidden, slots, table, positions, rows)
            batches.append(AttentionMetadata(*fields, max(queries)))
        return batches

    def slot_state(self, slots: Tensor) -> SlotState:
        return SlotState(self.lengths, self.anchors, slots)

    def _upload_shape(self, queries: tuple[int, ...]) -> Sequence[Tensor]:
        starts = np.concatenate([[0], np.cumsum(queries)])
        sequences = np.repeat(np.arange(len(queries)), queries)
        offsets = np.arange(starts[-1]) - starts[sequences]
        parts = (queries, [0] * len(queries), starts, sequences, offsets)
        return self._upload(np.concatenate(parts)).split([len(part) for part in parts])

    def _join(self, join: Join) -> None:
        self.lengths[join.slot].fill_(join.length)
        self.context_starts[join.slot].fill_(join.context_start)
        if join.answer:
            self.anchors[join.slot].fill_(join.answer[-1])
        for name, table in self.tables.items():
            table[join.slot].fill_(SCRATCH)
            self._covered[name][join.slot] = 0

    def _require(self, slot: int, end: int) -> None:
        for name, covered in self._covered.items():
            if covered[slot] < end:
                raise RuntimeError(
                    f"slot {slot} would write {end} positions, and its {name} pages hold "
                    f"{covered[slot]}"
                )

    def _zeros(self, *shape: int) -> Tensor:
        return self._upload(np.zeros(shape))
