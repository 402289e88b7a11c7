"""Divides attention into work items by the contexts' lengths, and merges those of one tile.

A work item is one tile of rows and one split of their keys. Each KV head runs a program for it.
The host knows no length, so that one CUDA graph serves them all. It only sets the number of shares
into which the batch's keys are divided. On the device, each context then gets as many splits as it
is worth shares, to the nearest whole number. So one long context among short ones gets nearly all
of them, and a large batch of equal contexts is not split at all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import AttentionMetadata
from splitflash.kernels.triton.launching import Gpu, ceil_div, kernel, launch, next_power_of_two

_MAX_SPLITS = 32
_MAX_MERGES_PER_ITEM = 8
_ITEMS_PER_WRITER = 8
_ITEM_FIELDS = tl.constexpr(5)  # `load_item` names them


class SplitPlan(NamedTuple):
    """Holds a batch's work items, and room for the results of those whose tile is split."""

    items: Tensor  # [item, field] int32
    partials: Tensor  # [partial, kv_head, row, dim]: each split's own result
    log_sums: Tensor  # [partial, kv_head, row]: log2 of each split's softmax denominator


def plan_splits(
    gpu: Gpu,
    q: Tensor,
    num_kv_heads: int,
    metadata: AttentionMetadata,
    window: int,
    block_rows: int,
    block_keys: int,
) -> SplitPlan:
    """Write the work items for tiles of this size. The shapes depend on no context's length."""
    num_tokens, num_heads, head_dim = q.shape
    group_size = num_heads // num_kv_heads
    num_seqs = len(metadata.seq_lens)
    max_tiles = min(
        num_tokens * group_size // block_rows + num_seqs,
        num_seqs * ceil_div(metadata.max_query_len * group_size, block_rows),
    )
    # There are enough shares to fill the GPU, where two small tiles fit on a multiprocessor. In a
    # large batch, a share is about as long as the average context.
    num_to_fill = gpu.multiprocessors * (2 if block_rows == 16 else 1) // num_kv_heads
    num_shares = max(num_to_fill, min(max_tiles, 2 * num_seqs))
    # Rounding gives a tile at most one item more than its shares. If it is split, it has at least
    # 1.5 shares, and so at most 4/3 of an item for each.
    max_items = max_tiles + num_shares
    max_partials = ceil_div(4 * num_shares, 3)

    partial_rows = (max_partials, num_kv_heads, block_rows)
    plan = SplitPlan(
        items=q.new_empty((max_items, _ITEM_FIELDS.value), dtype=torch.int32),
        partials=q.new_empty((*partial_rows, head_dim), dtype=torch.float32),
        log_sums=q.new_empty(partial_rows, dtype=torch.float32),
    )
    launch(
        write_work_items,
        (ceil_div(max_items, _ITEMS_PER_WRITER),),
        plan.items,
        metadata.query_start_loc,
        metadata.seq_lens,
        metadata.first_visible,
        max_items,
        num_seqs,
        num_shares,
        window,
        group_size,
        block_rows,
        block_keys,
        MAX_SPLITS=_MAX_SPLITS,
        BLOCK_ITEMS=_ITEMS_PER_WRITER,
        num_warps=2,
    )
    return plan


def merge(gpu: Gpu, plan: SplitPlan, metadata: AttentionMetadata, out: Tensor) -> None:
    """Write the rows of `out` whose tiles were split. Attention has written the others."""
    _, num_kv_heads, tile_rows, head_dim = plan.partials.shape
    num_items = len(plan.items)
    block_dims = next_power_of_two(head_dim)
    # A small batch has few items, so several programs share the rows of each.
    num_to_fill = ceil_div(8 * gpu.multiprocessors, num_items * num_kv_heads)
    launch(
        merge_splits,
        (num_items, num_kv_heads, min(num_to_fill, _MAX_MERGES_PER_ITEM)),
        *plan,
        out,
        metadata.query_start_loc,
        out.shape[1] // num_kv_heads,
        tile_rows,
        HEAD_DIM=head_dim,
        BLOCK_ROWS=max(1, 128 // block_dims),
        MAX_SPLITS=_MAX_SPLITS,
        BLOCK_DIMS=block_dims,
    )


@triton.jit
def load_item(
    items: tl.tensor, item: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a work item. An idle one has no splits."""
    fields = items + item * _ITEM_FIELDS
    seq = tl.load(fields)
    first_row = tl.load(fields + 1)  # of its tile, among the sequence's rows
    split = tl.load(fields + 2)
    num_splits = tl.load(fields + 3)
    first_partial = tl.load(fields + 4)  # of its tile, whose splits follow one another
    return seq, first_row, split, num_splits, first_partial


@triton.jit
def _measure(
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    first_visible: tl.tensor,
    seqs: tl.tensor,
    mask: tl.tensor,
    window: tl.tensor,
    group_size: tl.tensor,
    block_rows: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return how many tiles each of these sequences has, and how many keys its queries see."""
    first_tokens = tl.load(query_start_loc + seqs, mask, other=0)
    query_lens = tl.load(query_start_loc + seqs + 1, mask, other=0) - first_tokens
    begins = tl.load(first_visible + seqs, mask, other=0)
    ends = tl.load(seq_lens + seqs, mask, other=0)
    num_tiles = tl.cdiv(query_lens.to(tl.int32) * group_size, block_rows)
    return num_tiles, tl.minimum(ends - begins, query_lens + window - 1)


@kernel()
def write_work_items(
    items: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    first_visible: tl.tensor,
    max_items: int,
    num_seqs: int,
    num_shares: int,
    window: int,
    group_size: int,
    block_rows: int,
    block_keys: int,
    MAX_SPLITS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
) -> None:
    """One program writes BLOCK_ITEMS items. Items are in the order of sequence, tile and split."""
    BLOCK_SEQS: tl.constexpr = 64
    own_items = tl.program_id(0) * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)[:, None]
    fields = items + own_items * _ITEM_FIELDS

    total_keys = tl.full([], 0, tl.int64)  # a key counts once for each tile that walks it
    for first_seq in range(0, num_seqs, BLOCK_SEQS):
        seqs = first_seq + tl.arange(0, BLOCK_SEQS)
        exists = seqs < num_seqs
        num_tiles, num_keys = _measure(
            query_start_loc, seq_lens, first_visible, seqs, exists, window, group_size, block_rows
        )
        total_keys += tl.sum(num_tiles * num_keys)

    items_so_far = 0
    partials_so_far = 0
    for first_seq in range(0, num_seqs, BLOCK_SEQS):
        seqs = first_seq + tl.arange(0, BLOCK_SEQS)
        exists = seqs < num_seqs
        num_tiles, num_keys = _measure(
            query_start_loc, seq_lens, first_visible, seqs, exists, window, group_size, block_rows
        )
        num_splits = ((num_keys * num_shares + total_keys // 2) // total_keys).to(tl.int32)
        most_splits = tl.minimum(tl.cdiv(num_keys.to(tl.int32), block_keys), MAX_SPLITS)
        num_splits = tl.maximum(tl.minimum(num_splits, most_splits), 1)
        num_items = num_tiles * num_splits
        num_partials = tl.where(num_splits > 1, num_items, 0)
        first_items = items_so_far + tl.cumsum(num_items) - num_items
        first_partials = partials_so_far + tl.cumsum(num_partials) - num_partials

        # Each sequence works out each item as if it were its own. Only the owner stores it.
        index = own_items - first_items  # [item, sequence]
        is_owner = (index >= 0) & (index < num_items)
        split = index % num_splits
        own_fields = fields + tl.zeros_like(index)
        tl.store(own_fields, seqs, is_owner)
        tl.store(own_fields + 1, index // num_splits * block_rows, is_owner)
        tl.store(own_fields + 2, split, is_owner)
        tl.store(own_fields + 3, num_splits, is_owner)
        tl.store(own_fields + 4, first_partials + index - split, is_owner)
        items_so_far += tl.sum(num_items)
        partials_so_far += tl.sum(num_partials)
    tl.store(fields + 3, 0, (own_items >= items_so_far) & (own_items < max_items))


@kernel(aligned="partials out")
def merge_splits(
    items: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,  # It is -inf where a split wrote no partial result.
    out: tl.tensor,  # [token, head, dim]
    query_start_loc: tl.tensor,
    group_size: int,
    tile_rows: int,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """Average each row's splits, weighted by their softmax sums.

    The programs of all of a tile's items take its rows in turn, BLOCK_ROWS at a time.
    """
    seq, first_row, split, num_splits, first_partial = load_item(items, tl.program_id(0))
    if num_splits <= 1:
        return
    kv_head = tl.program_id(1)
    num_kv_heads = tl.num_programs(1)
    first_token = tl.load(query_start_loc + seq)
    query_len = (tl.load(query_start_loc + seq + 1) - first_token).to(tl.int32)
    num_rows = tl.minimum(query_len * group_size - first_row, tile_rows)

    splits = tl.arange(0, MAX_SPLITS)[None, :]
    first_partial_rows = ((first_partial + splits) * num_kv_heads + kv_head) * tile_rows
    dims = tl.arange(0, BLOCK_DIMS)
    turn = split * tl.num_programs(2) + tl.program_id(2)
    num_turns = num_splits * tl.num_programs(2)
    for start in range(turn * BLOCK_ROWS, num_rows, num_turns * BLOCK_ROWS):
        # Rows past the tile's last one repeat it, and are not stored.
        block = start + tl.arange(0, BLOCK_ROWS)
        rows = tl.minimum(block, num_rows - 1)
        partial_rows = (first_partial_rows + rows[:, None]).to(tl.int64)  # [row, split]
        logs = tl.load(log_sums + partial_rows, splits < num_splits, other=float("-inf"))
        weights = tl.exp2(logs - tl.max(logs, axis=1)[:, None])

        was_written = (logs != float("-inf"))[:, :, None] & (dims < HEAD_DIM)[None, None, :]
        partial_pointers = partials + partial_rows[:, :, None] * HEAD_DIM + dims[None, None, :]
        parts = tl.load(partial_pointers, was_written, other=0.0)
        merged = tl.sum(parts * weights[:, :, None], axis=1) / tl.sum(weights, axis=1)[:, None]

        tokens = first_token + (first_row + rows) // group_size
        out_rows = (tokens * num_kv_heads + kv_head) * group_size + (first_row + rows) % group_size
        out_mask = (block == rows)[:, None] & (dims < HEAD_DIM)[None, :]
        out_pointers = out + out_rows[:, None] * HEAD_DIM + dims[None, :]
        tl.store(out_pointers, merged.to(out.dtype.element_ty), out_mask)
