"""Per-request device state. It lives in a fixed slot, so a batch may list requests in any order."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from splitflash.engine.plan import Join, Plan
from splitflash.engine.pool import SCRATCH
from splitflash.engine.spec import DRAFT, Limits, pages_for
from splitflash.kernels.base import Batch


class Slots:
    """One more slot than there are requests: the last is for padding, and owns only scratch."""

    def __init__(self, limits: Limits, device: str) -> None:
        self._limits, self._device = limits, device
        self.padding = limits.max_running
        count, reach = limits.max_running + 1, limits.max_length + limits.lookahead

        self.lengths = self._zeros(count)  # positions with target KV, and so with draft KV
        self.anchors = self._zeros(count)  # the last token sampled, which has no KV yet
        self.context_starts = self._zeros(count)
        self.tables = {
            name: self._zeros(count, pages_for(reach, paging.page_size))
            for name, paging in limits.groups.items()
            if limits.table_of(name) == name
        }
        self._covered = {name: [0] * count for name in self.tables}  # positions, known to the host
        self._shape = lru_cache(8)(self._upload_shape)  # most steps have that of the one before

    def prepare(self, plan: Plan) -> None:
        """Set up the plan's new requests and pages, and check that no write will miss them."""
        for join in plan.joins:
            self._join(join)
        for update in plan.updates:
            end = update.first_index + len(update.pages)
            self.tables[update.table][update.slot, update.first_index : end] = self.upload(
                update.pages
            )
            page_size = self._limits.groups[update.table].page_size
            self._covered[update.table][update.slot] = end * page_size
        for block in plan.blocks:
            self._require(block.slot, block.max_start + self._limits.block_rows)
        for chunk in plan.chunks:
            self._require(chunk.slot, chunk.start + len(chunk.tokens))

    def batches(self, slots: list[int], queries: list[int], *groups: str) -> list[Batch]:
        """For each group: these slots, each with so many new positions after its length."""
        shape = self._shape(tuple(slots), tuple(queries))
        sequence_slots, counts, nothing_hidden, query_starts, token_slots, token_offsets = shape
        lengths = self.lengths[sequence_slots] + counts
        positions = self.lengths[token_slots] + token_offsets

        batches: list[Batch] = []
        for group in groups:
            table = self.tables[self._limits.table_of(group)]
            if not batches or table is not batches[-1].table:  # paired groups share their rows
                size = self._limits.groups[group].page_size
                rows = table[token_slots, positions // size] * size + positions % size
            hidden = nothing_hidden
            if group == DRAFT:  # a resumed request also passes over what its drafter never sees
                hidden = torch.minimum(self.context_starts[sequence_slots], lengths - counts)
            fields = (query_starts, lengths, hidden, sequence_slots, table, positions, rows)
            batches.append(Batch(*fields, max(queries)))
        return batches

    def advance(self, slots: Tensor, counts: Tensor) -> None:
        self.lengths.index_add_(0, slots, counts)
        # Left to grow, the padding slot would walk off the end of its table.
        self.lengths[self.padding] = 0

    def upload(self, values: "np.typing.ArrayLike") -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(self._device)

    def _upload_shape(self, slots: tuple[int, ...], queries: tuple[int, ...]) -> Sequence[Tensor]:
        starts = np.concatenate([[0], np.cumsum(queries)])
        offsets = np.arange(starts[-1]) - np.repeat(starts[:-1], queries)
        parts = (slots, queries, [0] * len(slots), starts, np.repeat(slots, queries), offsets)
        return self.upload(np.concatenate(parts)).split([len(part) for part in parts])

    def _join(self, join: Join) -> None:
        self.lengths[join.slot] = join.length
        self.context_starts[join.slot] = join.context_start
        if join.answer:
            self.anchors[join.slot] = join.answer[-1]
        for name, table in self.tables.items():
            table[join.slot] = SCRATCH
            self._covered[name][join.slot] = 0

    def _require(self, slot: int, end: int) -> None:
        for name, covered in self._covered.items():
            if covered[slot] < end:
                raise RuntimeError(
                    f"slot {slot} would write {end} positions, and its {name} pages hold "
                    f"{covered[slot]}"
                )

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=self._device)
