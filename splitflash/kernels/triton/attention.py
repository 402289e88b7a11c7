"""Paged attention with a running softmax.

A row is one head of one query, and a program takes ROWS of them that share a sequence and a KV
head. Tiles of keys start at positions that are multiples of KEYS, and each key looks its own page
up. So pages decide where a key is read from, and nothing about the arithmetic.
"""

import triton
import triton.language as tl

NO_WINDOW = 1 << 30


def tile_sizes(rows: int, head_dim: int, itemsize: int) -> dict[str, int]:
    """Tiles for sequences of up to `rows` rows, that fit 99 KiB of shared memory."""
    dims = max(16, triton.next_power_of_2(head_dim))
    keys = max(16, min(64, (16 << 10) // (dims * itemsize)))
    return {"ROWS": 16 if rows <= 16 else keys, "KEYS": keys, "DIMS": dims}


@triton.jit
def paged_attention(
    q: tl.tensor,  # [token, head, dim]
    cache: tl.tensor,  # [page, kv_head, k/v, token, dim], of one layer
    out: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_visible: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    slot_stride: int,
    page_stride: int,
    head_stride: int,
    window: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    # Offsets are 64 bits wide, as the index tensors are. Positions are narrowed to 32.
    kv_head, sequence = tl.program_id(1).to(tl.int64), tl.program_id(2)
    first_token = tl.load(query_starts + sequence)
    queries = (tl.load(query_starts + sequence + 1) - first_token).to(tl.int32)
    if tl.program_id(0) * ROWS >= queries * GROUP:
        return
    length = tl.load(lengths + sequence).to(tl.int32)
    pages = table + tl.load(slots + sequence) * slot_stride

    # Rows past the sequence's last repeat it, and are not stored.
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, queries * GROUP - 1)
    positions = length - queries + rows // GROUP
    begins = tl.maximum(tl.load(first_visible + sequence).to(tl.int32), positions - window + 1)
    ends = positions + 1 if CAUSAL else tl.minimum(positions + window, length)
    begin, end = tl.min(begins), tl.max(ends)

    dims = tl.arange(0, DIMS)[None, :]
    heads = ((first_token + rows // GROUP) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    offsets = heads[:, None] * HEAD_DIM + dims
    query = tl.load(q + offsets, dims < HEAD_DIM, other=0.0)
    scale: tl.constexpr = 1.4426950408889634 / HEAD_DIM**0.5  # for powers of 2, not of e

    # A finite start, since a row may see nothing of the first tiles, and -inf - -inf is NaN.
    peaks = tl.full([ROWS], -1e38, tl.float32)
    totals = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIMS], tl.float32)
    for start in range(begin // KEYS * KEYS, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        # Other rows of the cache may hold NaN, which a weight of 0 would not hide.
        seen = (keys >= begin) & (keys < end)
        page = tl.load(pages + keys // PAGE_SIZE, seen, other=0)
        stored = page * page_stride + kv_head * head_stride + keys % PAGE_SIZE * HEAD_DIM
        pointers, mask = cache + stored[:, None] + dims, seen[:, None] & (dims < HEAD_DIM)
        k = tl.load(pointers, mask, other=0.0)
        v = tl.load(pointers + PAGE_SIZE * HEAD_DIM, mask, other=0.0)

        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        visible = (keys[None, :] >= begins[:, None]) & (keys[None, :] < ends[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, axis=1))
        weights, shrink = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        totals = totals * shrink + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        peaks = new_peaks

    result = (mixed / totals[:, None]).to(out.dtype.element_ty)
    tl.store(out + offsets, result, (wanted == rows)[:, None] & (dims < HEAD_DIM))
