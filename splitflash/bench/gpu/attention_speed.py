"""The check of the `speed` part that times attention against torch's SDPA."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckSetup
from splitflash.bench.gpu.ops import scattered_batch
from splitflash.bench.gpu.results import Figure
from splitflash.bench.gpu.timing import time_as_graph
from splitflash.kernels.interface import AttentionMetadata, AttentionOptions

_MAX_RATIO = 1.2  # of our time to SDPA's


class _Sequences(NamedTuple):
    """Describes so many sequences of one length. A batch is a list of these."""

    num_seqs: int
    query_len: int
    seq_len: int

    def __str__(self) -> str:
        return f"{self.num_seqs} x {self.query_len} queries over {self.seq_len} keys"


def attention_times(setup: CheckSetup) -> Iterator[Figure]:
    """Time plain decoding and verifying drafts, at even and uneven lengths, and a whole prompt."""
    sizes = setup.speed_sizes
    seq_len = sizes.attention_seq_len
    batches = []
    for query_len in (1, setup.shape.draft_block_size):
        long = _Sequences(1, query_len, sizes.long_seq_len)
        short = _Sequences(sizes.num_short_seqs, query_len, sizes.short_seq_len)
        batches.append([_Sequences(1, query_len, seq_len)])
        batches.append([_Sequences(sizes.attention_batch_size, query_len, seq_len)])
        batches.append([long, short])
    batches.append([_Sequences(1, seq_len, seq_len)])

    for batch in batches:
        paged_s = _time_paged_attention(setup, batch)
        # SDPA takes one length a call, and so reads no padding either.
        sdpa_s = sum(_time_sdpa(setup, *sequences) for sequences in batch)
        yield Figure(
            name=f"attention for {' and '.join(map(str, batch))}",
            value=paged_s / sdpa_s,
            unit="times SDPA",
            at_most=_MAX_RATIO,
            detail=f"{paged_s * 1e6:.0f} us against {sdpa_s * 1e6:.0f} us",
        )


def _time_paged_attention(setup: CheckSetup, batch: list[_Sequences]) -> float:
    """Return the seconds that our kernel takes for one layer, on pages in a random order."""
    shape = setup.shape
    num_layers = setup.speed_sizes.attention_num_layers
    lengths = [(each.query_len, each.seq_len) for each in batch for _ in range(each.num_seqs)]
    metadata = scattered_batch(lengths, PAGE_SIZE, setup.device)
    num_pages = _keep_only_used_pages(metadata)
    cache = setup.random(num_pages, shape.num_kv_heads, num_layers, 2, PAGE_SIZE, shape.head_dim)
    queries = setup.random(len(metadata.positions), shape.num_heads, shape.head_dim)

    def attend() -> list[Tensor]:
        return [
            setup.kernels.attention(queries, cache, layer, metadata, AttentionOptions())
            for layer in range(num_layers)
        ]

    return time_as_graph(setup, attend) / num_layers


def _keep_only_used_pages(metadata: AttentionMetadata) -> int:
    """Number the pages anew, and count them. Short sequences then take no long one's memory."""
    table = metadata.block_table
    first_positions = torch.arange(table.shape[1], device=table.device) * PAGE_SIZE
    is_used = torch.zeros_like(table, dtype=torch.bool)
    is_used[metadata.request_slots] = first_positions < metadata.seq_lens[:, None]
    page_ids = table[is_used].argsort()  # these are as random as the old ones
    table.zero_()[is_used] = page_ids
    return len(page_ids)


def _time_sdpa(setup: CheckSetup, batch_size: int, query_len: int, seq_len: int) -> float:
    """Return the seconds that SDPA takes for one layer at its best, on contiguous K and V."""
    shape = setup.shape
    num_layers = setup.speed_sizes.attention_num_layers
    layers = setup.random(num_layers, 2, batch_size, shape.num_kv_heads, seq_len, shape.head_dim)
    is_prompt = query_len == seq_len

    def attend(queries: Tensor) -> list[Tensor]:
        is_grouped = queries.shape[1] != shape.num_kv_heads
        return [
            F.scaled_dot_product_attention(
                queries, keys, values, is_causal=is_prompt, enable_gqa=is_grouped
            )
            for keys, values in layers
        ]

    queries = setup.random(batch_size, shape.num_heads, query_len, shape.head_dim)
    layouts = [queries]
    if not is_prompt:
        # A decode gets no mask here, so the heads of a group may also pose as more queries.
        layouts.append(queries.view(batch_size, shape.num_kv_heads, -1, shape.head_dim))
    return min(time_as_graph(setup, partial(attend, layout)) for layout in layouts) / num_layers
