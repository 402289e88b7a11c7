"""Paged attention with a running softmax.

A row is one head of one query, and a program takes ROWS of them that share a sequence and a KV
head. Tiles of keys start at positions that are multiples of KEYS, and each key looks its own page
up. So pages decide where a key is read from, and nothing about the arithmetic.

A batch too small to fill the GPU also splits each context among programs, and merges their results.
"""

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.base import AttentionMetadata
from splitflash.kernels.triton.launching import Gpu, blocks, kernel, launch, power_of_two

_NO_WINDOW = 1 << 30
_MOST_SPLITS = 32


def attend(
    gpu: Gpu, q: Tensor, cache: Tensor, batch: AttentionMetadata, causal: bool, window: int | None
) -> Tensor:
    """`cache` is one layer's."""
    (tokens, heads, head_dim), (_, num_kv_heads, _, page_size, _) = q.shape, cache.shape
    group, sequences, out = heads // num_kv_heads, len(batch.seq_lens), torch.empty_like(q)
    if not tokens:
        return out.flatten(1)
    tiling = _tiling(gpu, batch.max_query_len * group, head_dim, q.dtype.itemsize)
    rows, dims = tiling["ROWS"], tiling["DIMS"]
    tiles = tokens * group // rows + sequences
    busy = min(tiles, sequences * blocks(batch.max_query_len * group, rows)) * num_kv_heads
    room = gpu.multiprocessors * (2 if rows == 16 else 1)
    splits = max(1, min(room // busy, _MOST_SPLITS))

    partial_rows = tokens * heads * splits if splits > 1 else 1
    partials = q.new_empty((partial_rows, head_dim), dtype=torch.float32)
    log_totals = q.new_empty(partial_rows, dtype=torch.float32)
    behind = min(window or _NO_WINDOW, _NO_WINDOW)
    launch(
        paged_attention,
        (tiles, num_kv_heads, splits),
        *(q, cache, out, partials, log_totals),
        *(
            batch.query_start_loc,
            batch.seq_lens,
            batch.first_visible,
            batch.request_slots,
            batch.block_table,
        ),
        *(sequences, batch.block_table.stride(0), cache.stride(0), cache.stride(1)),
        *(behind, 1 if causal else behind),
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PAGE_SIZE=page_size,
        **tiling,
    )
    if splits > 1:
        together = max(1, 128 // dims)
        launch(
            merge_splits,
            (blocks(tokens * heads, together),),
            *(partials, log_totals, out, tokens * heads, splits),
            HEAD_DIM=head_dim,
            ROWS=together,
            SPLITS=_MOST_SPLITS,
            DIMS=dims,
        )
    return out.flatten(1)


def _tiling(gpu: Gpu, rows: int, head_dim: int, itemsize: int) -> dict[str, int]:
    """For sequences of up to `rows` rows. Hopper's widest products need 64."""
    dims = max(16, power_of_two(head_dim))
    keys = max(16, min(64, (16 << 10) // (dims * itemsize)))
    roomy = gpu.shared_bytes >= 160 << 10
    tile = 16 if rows <= 16 else 2 * keys if rows > 2 * keys and roomy else keys
    options = {"num_warps": 8 if tile == 128 else 4, "num_stages": 3 if roomy else 2}
    return {"ROWS": tile, "KEYS": keys, "DIMS": dims} | options


@kernel(aligned="q cache out partials page_stride head_stride")
def paged_attention(
    q: tl.tensor,  # [token, head, dim]
    cache: tl.tensor,  # [page, kv_head, k/v, token, dim]
    out: tl.tensor,
    partials: tl.tensor,  # [token, head, split, dim]
    log_totals: tl.tensor,  # [token, head, split]
    query_start_loc: tl.tensor,
    lengths: tl.tensor,
    first_visible: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    sequences: int,
    slot_stride: int,
    page_stride: int,
    head_stride: int,
    behind: int,  # a query sees the keys that are less than this far back, and ahead
    ahead: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    # Offsets are 64 bits wide, as the index tensors are. Positions are narrowed to 32.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last rows take longest
    kv_head, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)

    # The tiles of sequence s start at its first row // ROWS + s, so at most one of them is idle.
    sequence = -1
    for first in range(0, sequences, 128):
        index = first + tl.arange(0, 128)
        starts = tl.load(query_start_loc + index, index < sequences, other=0).to(tl.int32)
        begun = (index < sequences) & (starts * GROUP // ROWS + index <= tile)
        sequence += tl.sum(begun.to(tl.int32))
    first_token = tl.load(query_start_loc + sequence)
    queries = (tl.load(query_start_loc + sequence + 1) - first_token).to(tl.int32)
    first_row = (tile - first_token.to(tl.int32) * GROUP // ROWS - sequence) * ROWS
    if first_row >= queries * GROUP:
        return
    length = tl.load(lengths + sequence).to(tl.int32)
    pages = table + tl.load(slots + sequence) * slot_stride

    # Rows past the sequence's last repeat it, and are not stored.
    wanted = first_row + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, queries * GROUP - 1)
    positions = length - queries + rows // GROUP
    begins = tl.maximum(tl.load(first_visible + sequence).to(tl.int32), positions - behind + 1)
    ends = tl.minimum(positions + ahead, length)
    begin, end, all_begin, all_end = tl.min(begins), tl.max(ends), tl.max(begins), tl.min(ends)
    base = begin // KEYS * KEYS
    share = tl.cdiv(end - base, splits * KEYS) * KEYS

    dims = tl.arange(0, DIMS)[None, :]
    heads = ((first_token + rows // GROUP) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    query = tl.load(q + heads[:, None] * HEAD_DIM + dims, dims < HEAD_DIM, other=0.0)
    scale: tl.constexpr = 1.4426950408889634 / HEAD_DIM**0.5  # for powers of 2, not of e

    # A finite start, since a row may see nothing of the first tiles, and -inf - -inf is NaN.
    peaks = tl.full([ROWS], -1e38, tl.float32)
    totals = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIMS], tl.float32)
    for start in range(base + split * share, tl.minimum(base + (split + 1) * share, end), KEYS):
        keys = start + tl.arange(0, KEYS)
        # Other rows of the cache may hold NaN, which a weight of 0 would not hide.
        seen = (keys >= begin) & (keys < end)
        page = tl.load(pages + keys // PAGE_SIZE, seen, other=0)
        stored = page * page_stride + kv_head * head_stride + keys % PAGE_SIZE * HEAD_DIM
        pointers, mask = cache + stored[:, None] + dims, seen[:, None] & (dims < HEAD_DIM)
        k = tl.load(pointers, mask, other=0.0)
        v = tl.load(pointers + PAGE_SIZE * HEAD_DIM, mask, other=0.0)

        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        if (start < all_begin) | (start + KEYS > all_end):
            visible = (keys[None, :] >= begins[:, None]) & (keys[None, :] < ends[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, axis=1))
        weights, shrink = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        totals = totals * shrink + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        peaks = new_peaks

    empty = totals == 0  # a split may have no key that the row sees
    totals = tl.where(empty, 1.0, totals)
    mixed = mixed / totals[:, None]
    kept = (wanted == rows)[:, None] & (dims < HEAD_DIM)
    if splits == 1:
        tl.store(out + heads[:, None] * HEAD_DIM + dims, mixed.to(out.dtype.element_ty), kept)
    else:
        places = heads * splits + split
        log_total = tl.where(empty, float("-inf"), peaks + tl.log2(totals))
        tl.store(log_totals + places, log_total, wanted == rows)
        tl.store(partials + places[:, None] * HEAD_DIM + dims, mixed, kept & ~empty[:, None])


@kernel(aligned="partials out")
def merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    count: int,
    splits: int,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, split = tl.minimum(wanted, count - 1).to(tl.int64), tl.arange(0, SPLITS)[None, :]
    places = rows[:, None] * splits + split
    logs = tl.load(log_totals + places, split < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, axis=1)[:, None])

    dims = tl.arange(0, DIMS)
    written = (logs != float("-inf"))[:, :, None] & (dims < HEAD_DIM)[None, None, :]
    parts = tl.load(partials + places[:, :, None] * HEAD_DIM + dims[None, None, :], written, 0.0)
    mixed = tl.sum(parts * weights[:, :, None], axis=1) / tl.sum(weights, axis=1)[:, None]
    kept = (wanted < count)[:, None] & (dims < HEAD_DIM)[None, :]
    tl.store(out + rows[:, None] * HEAD_DIM + dims[None, :], mixed.to(out.dtype.element_ty), kept)
