"""Each request's state on the device, and the attention metadata that is built from it."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitflash.engine.cache.pool import SCRATCH_PAGE
from splitflash.engine.cache.spec import PoolSpec, pages_for
from splitflash.engine.plan import BlockTableUpdate, NewRequest, StepPlan
from splitflash.engine.runner.device import Device
from splitflash.engine.spec import EngineSpec
from splitflash.kernels.interface import AttentionMetadata, SlotState
from splitflash.models.cache_groups import CacheGroup


class BatchLayout(NamedTuple):
    """Holds the index tensors that depend only on each sequence's kind and number of tokens."""

    query_lens: Tensor  # [sequence]
    num_drafts: Tensor  # [sequence]
    zeros: Tensor  # [sequence]
    query_start_loc: Tensor  # [sequence + 1]
    sequence_of_token: Tensor  # [token]
    offset_of_token: Tensor  # [token], within its sequence's query


class RequestSlots:
    """Keeps a row of device state for each running request, like vLLM's `InputBatch`.

    A request stays in its slot, so a batch may list requests in any order. The last slot is for
    padding, and its block tables hold only the scratch page.

    Numbers are written with `fill_`. Assigning one would copy it from the host, and wait for a GPU.
    """

    def __init__(self, spec: EngineSpec, device: Device) -> None:
        limits = spec.limits
        self._limits = limits
        self._pool_of = spec.cache.pool_of
        self._page_sizes = {pool.name: pool.page_size for pool in spec.cache.pools}
        self._device = device
        self.padding_slot = limits.max_running
        num_slots = limits.max_running + 1

        self.num_computed_tokens = self._zeros(num_slots)
        self.anchors = self._zeros(num_slots)  # the last sampled token, which has no KV yet
        self.draft_context_starts = self._zeros(num_slots)
        self.block_tables = {
            pool.name: self._zeros(num_slots, _table_width(pool, limits.max_positions))
            for pool in spec.cache.pools
        }
        # The host knows, for each pool and slot, how many positions the block table covers.
        self._num_covered_tokens = {
            pool: [0] * limits.max_running + [math.inf] for pool in self.block_tables
        }
        # Graphs hold on to the addresses of decode layouts, so those are never dropped.
        self._decode_layout = cache(self._upload_layout)
        self._mixed_layout = lru_cache(8)(self._upload_layout)

    def apply(self, plan: StepPlan) -> None:
        """Set up the plan's new requests and pages, and check that no write will miss its page."""
        for request in plan.new_requests:
            self._add_request(request)
        for update in plan.table_updates:
            self._update_block_table(update)
        for item in plan.decodes:
            num_tokens = max(self._limits.max_decode_tokens, 1 + len(item.lookup_token_ids))
            self._check_covered(item.slot, item.max_start + num_tokens)
        for chunk in plan.chunks:
            self._check_covered(chunk.slot, chunk.end)

    def state_of(self, slots: Tensor) -> SlotState:
        """Return what a kernel needs in order to advance these slots."""
        return SlotState(self.num_computed_tokens, self.anchors, slots)

    def layout_of(self, decode_lens: Sequence[int], chunk_lens: Sequence[int] = ()) -> BatchLayout:
        """Lay out the decodes, each an anchor and its drafts, and after them parts of prompts."""
        is_uniform = not chunk_lens and min(decode_lens) == max(decode_lens)
        if is_uniform and decode_lens[0] <= self._limits.max_decode_tokens:
            return self._decode_layout(tuple(decode_lens), ())
        return self._mixed_layout(tuple(decode_lens), tuple(chunk_lens))

    def build_metadata(
        self, slots: Tensor, layout: BatchLayout, max_query_len: int, groups: Iterable[CacheGroup]
    ) -> dict[str, AttentionMetadata]:
        """Describe, for each group, a batch that adds the layout's tokens to these slots."""
        context_lens = self.num_computed_tokens[slots]
        seq_lens = context_lens + layout.query_lens
        slot_of_token = slots[layout.sequence_of_token]
        positions = context_lens[layout.sequence_of_token] + layout.offset_of_token

        # Groups of one pool share their slot mapping, and those of one model all their metadata.
        slot_mappings: dict[str, Tensor] = {}
        shared: dict[tuple[str, bool], AttentionMetadata] = {}
        metadata = {}
        for group in groups:
            pool = self._pool_of[group.name]
            if pool.name not in slot_mappings:
                slot_mappings[pool.name] = self._slot_mapping(pool, slot_of_token, positions)
            key = (pool.name, group.for_drafter)
            if key not in shared:
                first_visible = layout.zeros
                if group.for_drafter:
                    # A resumed request also computes tokens from before its drafter's context.
                    first_visible = torch.minimum(self.draft_context_starts[slots], context_lens)
                shared[key] = AttentionMetadata(
                    query_start_loc=layout.query_start_loc,
                    seq_lens=seq_lens,
                    first_visible=first_visible,
                    request_slots=slots,
                    block_table=self.block_tables[pool.name],
                    positions=positions,
                    slot_mapping=slot_mappings[pool.name],
                    max_query_len=max_query_len,
                    has_drafts=layout.num_drafts > 0 if pool.holds_states else None,
                )
            metadata[group.name] = shared[key]
        return metadata

    def _slot_mapping(self, pool: PoolSpec, slot_of_token: Tensor, positions: Tensor) -> Tensor:
        page_size = pool.page_size
        block_table = self.block_tables[pool.name]
        if pool.holds_states:
            # A token that ends a page of KV may have a page for a snapshot.
            ends = positions + 1
            return block_table[slot_of_token, ends // page_size] * (ends % page_size == 0)
        page_ids = block_table[slot_of_token, positions // page_size]
        return page_ids * page_size + positions % page_size

    def _upload_layout(
        self, decode_lens: tuple[int, ...], chunk_lens: tuple[int, ...]
    ) -> BatchLayout:
        query_lens = decode_lens + chunk_lens
        num_drafts = [length - 1 for length in decode_lens] + [0] * len(chunk_lens)
        query_start_loc = np.concatenate([[0], np.cumsum(query_lens)])
        sequence_of_token = np.repeat(np.arange(len(query_lens)), query_lens)
        offset_of_token = np.arange(query_start_loc[-1]) - query_start_loc[sequence_of_token]
        zeros = [0] * len(query_lens)
        parts = (query_lens, num_drafts, zeros, query_start_loc, sequence_of_token, offset_of_token)
        uploaded = self._device.upload(np.concatenate(parts))
        return BatchLayout(*uploaded.split([len(part) for part in parts]))

    def _add_request(self, request: NewRequest) -> None:
        slot = request.slot
        self.num_computed_tokens[slot].fill_(request.num_computed_tokens)
        self.draft_context_starts[slot].fill_(request.draft_context_start)
        if request.output_token_ids:
            self.anchors[slot].fill_(request.output_token_ids[-1])
        for pool, block_table in self.block_tables.items():
            block_table[slot].fill_(SCRATCH_PAGE)
            self._num_covered_tokens[pool][slot] = 0

    def _update_block_table(self, update: BlockTableUpdate) -> None:
        end_index = update.first_index + len(update.page_ids)
        row = self.block_tables[update.pool][update.slot]
        row[update.first_index : end_index] = self._device.upload(update.page_ids)
        num_covered = end_index * self._page_sizes[update.pool]
        self._num_covered_tokens[update.pool][update.slot] = num_covered

    def _check_covered(self, slot: int, end: int) -> None:
        for pool, num_covered in self._num_covered_tokens.items():
            if num_covered[slot] < end:
                raise RuntimeError(
                    f"slot {slot} would write {end} positions, and its pages in the {pool} pool "
                    f"hold {num_covered[slot]}"
                )

    def _zeros(self, *shape: int) -> Tensor:
        return self._device.upload(np.zeros(shape))


def _table_width(pool: PoolSpec, max_positions: int) -> int:
    num_pages = pages_for(max_positions, pool.page_size)
    return 1 + num_pages if pool.holds_states else num_pages  # a state, and then its snapshots
