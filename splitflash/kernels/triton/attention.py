"""Paged attention with an online softmax, for prefill, verification and drafting alike.

A row is one head of one query. A program takes a tile of rows that share a sequence and a KV head.
Tiles of keys start at positions that are multiples of their size, and each key looks up its own
page. So pages decide where a key is read from, and nothing about the arithmetic.

Long contexts are split among several programs, as `attention_splits` plans. A sink is like one more
key, which only the first split sees.
"""

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import AttentionMetadata, AttentionOptions, Norm, Rotary
from splitflash.kernels.triton.attention_splits import load_item, merge, plan_splits
from splitflash.kernels.triton.launching import Gpu, kernel, launch, next_power_of_two
from splitflash.kernels.triton.qk_norm import measure_qk, normalize_qk
from splitflash.kernels.triton.rope import rotate_and_store

_NO_WINDOW = 1 << 30  # longer than any sequence
_MAX_K_BYTES = 16 << 10  # in a tile. Only float32 heads of 512 need more, for the fewest keys.


class TritonAttentionOps:
    _gpu: Gpu

    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int) -> Tensor:
        return measure_qk(qkv, q_width, k_width)

    def norm_qk(self, qkv: Tensor, mean_squares: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        return normalize_qk(qkv, mean_squares, q_norm, k_norm)

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        return rotate_and_store(qkv, rotary, cache[:, :, layer : layer + 1], metadata)

    def store_kv_all_layers(
        self, kv: Tensor, rotary: Rotary, cache: Tensor, metadata: AttentionMetadata
    ) -> None:
        rotate_and_store(kv, rotary, cache, metadata)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        metadata: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        num_tokens, num_heads, head_dim = q.shape
        layer_cache = cache[:, :, layer]
        _, num_kv_heads, _, page_size, _ = layer_cache.shape
        out = torch.empty_like(q)
        if not num_tokens:
            return out.flatten(1)

        group_size = num_heads // num_kv_heads
        max_rows_per_seq = metadata.max_query_len * group_size
        tiling = _choose_tiling(self._gpu, max_rows_per_seq, head_dim, q.dtype.itemsize)
        window_behind = min(options.window or _NO_WINDOW, _NO_WINDOW)
        window_ahead = 1 if options.causal else window_behind
        tile = (tiling["BLOCK_ROWS"], tiling["BLOCK_KEYS"])
        plan = plan_splits(self._gpu, q, num_kv_heads, metadata, window_behind, *tile)
        launch(
            paged_attention,
            (len(plan.items), num_kv_heads),
            q,
            layer_cache,
            out,
            *plan,
            plan.log_sums if options.sinks is None else options.sinks,  # it needs some pointer
            metadata.query_start_loc,
            metadata.seq_lens,
            metadata.first_visible,
            metadata.request_slots,
            metadata.block_table,
            metadata.block_table.stride(0),
            layer_cache.stride(0),
            layer_cache.stride(1),
            window_behind,
            window_ahead,
            float(options.scale or head_dim**-0.5),
            NUM_KV_HEADS=num_kv_heads,
            GROUP_SIZE=group_size,
            HEAD_DIM=head_dim,
            PAGE_SIZE=page_size,
            HAS_SINKS=options.sinks is not None,
            **tiling,
        )
        merge(self._gpu, plan, metadata, out)
        return out.flatten(1)


def _choose_tiling(gpu: Gpu, max_rows_per_seq: int, head_dim: int, itemsize: int) -> dict[str, int]:
    block_dims = max(16, next_power_of_two(head_dim))
    # Products of float32 use no matrix units, and so keep more of their operands in registers.
    is_wide_float32 = itemsize == 4 and block_dims >= 64
    k_bytes = _MAX_K_BYTES // 2 if is_wide_float32 else _MAX_K_BYTES
    block_keys = max(16, min(64, k_bytes // (block_dims * itemsize)))
    has_large_shared_memory = gpu.shared_bytes >= 160 << 10
    # Long queries get tall tiles, since Hopper's widest products need 64 rows.
    if max_rows_per_seq <= 16 or is_wide_float32:
        block_rows = 16
    elif max_rows_per_seq > 2 * block_keys and has_large_shared_memory:
        block_rows = 2 * block_keys
    else:
        block_rows = block_keys

    # The rest keeps a program's values in registers. Before Hopper, Q takes registers too.
    q_bytes = block_rows * block_dims * itemsize
    num_warps = 8 if block_rows == 128 or q_bytes >= 32 << 10 else 4
    is_before_hopper = gpu.shared_bytes < 200 << 10
    if is_before_hopper and block_rows >= 64 and block_dims >= 128:
        block_keys = min(block_keys, 32)

    # Triton shares the stages beyond the first between the look-up of pages and the loads that
    # depend on it. So it takes five for K and V to be loaded a tile ahead of the products.
    has_room_to_prefetch = block_keys * block_dims * itemsize <= _MAX_K_BYTES
    return {
        "BLOCK_ROWS": block_rows,
        "BLOCK_KEYS": block_keys,
        "BLOCK_DIMS": block_dims,
        "num_warps": num_warps,
        "num_stages": 5 if has_room_to_prefetch else 1,
    }


@kernel(aligned="q cache out partials page_stride head_stride")
def paged_attention(
    q: tl.tensor,  # [token, head, dim]
    cache: tl.tensor,  # [page, kv_head, k/v, token, dim]
    out: tl.tensor,  # [token, head, dim]
    items: tl.tensor,  # these three are a `SplitPlan`
    partials: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,  # [head]
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    first_visible: tl.tensor,
    request_slots: tl.tensor,
    block_table: tl.tensor,
    block_table_stride: int,
    page_stride: int,
    head_stride: int,
    window_behind: int,  # A query sees the keys that are less than this far behind it,
    window_ahead: int,  # and less than this far ahead.
    scale: float,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # the query heads of one KV head
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """One program attends from one tile of rows to one split of their keys.

    Memory offsets are 64 bits wide, as the index tensors are. Positions are narrowed to 32.
    """
    # A prompt's last rows take longest, so the last items start first.
    item = tl.num_programs(0) - 1 - tl.program_id(0)
    seq, first_row, split, num_splits, first_partial = load_item(items, item)
    if num_splits == 0:
        return
    kv_head = tl.program_id(1).to(tl.int64)
    first_token = tl.load(query_start_loc + seq)
    query_len = (tl.load(query_start_loc + seq + 1) - first_token).to(tl.int32)
    seq_len = tl.load(seq_lens + seq).to(tl.int32)
    seq_pages = block_table + tl.load(request_slots + seq) * block_table_stride

    # Rows past the sequence's last one repeat it, and are not stored.
    tile_rows = first_row + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(tile_rows, query_len * GROUP_SIZE - 1)
    positions = seq_len - query_len + rows // GROUP_SIZE

    # Each row sees a range of keys. Some row sees those in `any_*`, and every row those in `all_*`.
    seq_begin = tl.load(first_visible + seq).to(tl.int32)
    row_begins = tl.maximum(seq_begin, positions - window_behind + 1)
    row_ends = tl.minimum(positions + window_ahead, seq_len)
    any_begin = tl.min(row_begins)
    any_end = tl.max(row_ends)
    all_begin = tl.max(row_begins)
    all_end = tl.min(row_ends)
    aligned_begin = any_begin // BLOCK_KEYS * BLOCK_KEYS
    keys_per_split = tl.cdiv(any_end - aligned_begin, num_splits * BLOCK_KEYS) * BLOCK_KEYS

    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    tokens = first_token + rows // GROUP_SIZE
    q_rows = (tokens * NUM_KV_HEADS + kv_head) * GROUP_SIZE + rows % GROUP_SIZE
    queries = tl.load(q + q_rows[:, None] * HEAD_DIM + dims, dims < HEAD_DIM, other=0.0)
    LOG2_E: tl.constexpr = 1.4426950408889634  # logits are multiplied by it, since exp2 is used
    score_scale = scale * LOG2_E

    # The maxima start finite. A row may see nothing of the first tiles, and -inf - -inf is NaN.
    row_maxes = tl.full([BLOCK_ROWS], -1e38, tl.float32)
    row_sums = tl.zeros([BLOCK_ROWS], tl.float32)
    if HAS_SINKS:
        # The first split starts as if it had already seen the sink, whose weight is then exp2(0).
        row_sinks = tl.load(sinks + kv_head * GROUP_SIZE + rows % GROUP_SIZE) * LOG2_E
        row_maxes = tl.where(split == 0, tl.maximum(row_sinks, row_maxes), row_maxes)
        row_sums = tl.where(split == 0, 1.0, row_sums)
    attended = tl.zeros([BLOCK_ROWS, BLOCK_DIMS], tl.float32)
    split_begin = aligned_begin + split * keys_per_split
    split_end = tl.minimum(aligned_begin + (split + 1) * keys_per_split, any_end)
    for first_key in range(split_begin, split_end, BLOCK_KEYS):
        keys = first_key + tl.arange(0, BLOCK_KEYS)
        # Keys that no row sees are not loaded: they may hold NaN, which a weight of 0 cannot hide.
        is_seen = (keys >= any_begin) & (keys < any_end)
        pages = tl.load(seq_pages + keys // PAGE_SIZE, is_seen, other=0)
        offsets = pages * page_stride + kv_head * head_stride + keys % PAGE_SIZE * HEAD_DIM
        k_pointers = cache + offsets[:, None] + dims
        kv_mask = is_seen[:, None] & (dims < HEAD_DIM)
        k = tl.load(k_pointers, kv_mask, other=0.0)
        v = tl.load(k_pointers + PAGE_SIZE * HEAD_DIM, kv_mask, other=0.0)

        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * score_scale  # [row, key]
        if (first_key < all_begin) | (first_key + BLOCK_KEYS > all_end):
            visible = (keys[None, :] >= row_begins[:, None]) & (keys[None, :] < row_ends[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        new_maxes = tl.maximum(row_maxes, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_maxes[:, None])
        rescale = tl.exp2(row_maxes - new_maxes)
        row_sums = row_sums * rescale + tl.sum(weights, axis=1)
        attended = tl.dot(
            weights.to(v.dtype), v, attended * rescale[:, None], input_precision="ieee"
        )
        row_maxes = new_maxes

    is_empty = row_sums == 0  # a split may have no key that the row sees
    row_sums = tl.where(is_empty, 1.0, row_sums)
    attended = attended / row_sums[:, None]
    out_mask = (tile_rows == rows)[:, None] & (dims < HEAD_DIM)
    if num_splits == 1:
        out_pointers = out + q_rows[:, None] * HEAD_DIM + dims
        tl.store(out_pointers, attended.to(out.dtype.element_ty), out_mask)
    else:
        partial = (first_partial + split) * NUM_KV_HEADS + kv_head
        partial_rows = partial * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        row_log_sums = tl.where(is_empty, float("-inf"), row_maxes + tl.log2(row_sums))
        tl.store(log_sums + partial_rows, row_log_sums, tile_rows == rows)
        partial_pointers = partials + partial_rows[:, None] * HEAD_DIM + dims
        tl.store(partial_pointers, attended, out_mask & ~is_empty[:, None])
