"""The GPU back end: attention in Triton, and every other op in torch."""

import torch
from torch import Tensor

from splitflash.kernels.base import Batch
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.triton.attention import NO_WINDOW, paged_attention, tile_sizes


class TritonKernels(ReferenceKernels):
    name = "triton"

    def attention(
        self, q: Tensor, cache: Tensor, layer: int, batch: Batch, causal: bool, window: int | None
    ) -> Tensor:
        tokens, heads, head_dim = q.shape
        _, kv_heads, _, _, page_size, _ = cache.shape
        out = torch.empty_like(q)
        if tokens:
            group = heads // kv_heads
            tiles = tile_sizes(batch.max_queries * group, head_dim, q.dtype.itemsize)
            grid = (-(-batch.max_queries * group // tiles["ROWS"]), kv_heads, len(batch.lengths))
            paged_attention[grid](
                q,
                cache[:, :, layer],
                out,
                batch.query_starts,
                batch.lengths,
                batch.first_visible,
                batch.slots,
                batch.table,
                batch.table.stride(0),
                cache.stride(0),
                cache.stride(1),
                NO_WINDOW if window is None else min(window, NO_WINDOW),
                KV_HEADS=kv_heads,
                GROUP=group,
                HEAD_DIM=head_dim,
                PAGE_SIZE=page_size,
                CAUSAL=causal,
                **tiles,
            )
        return out.flatten(1)
