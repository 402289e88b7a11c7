"""Every op in plain torch: the oracle of the other back ends, and the last resort."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.base import (
    UNLISTED,
    AttentionMetadata,
    Caches,
    ExpertChoices,
    Forward,
    Matrix,
    MoEGate,
    Norm,
    Rotary,
    Shortlist,
)
from splitflash.kernels.composed import ComposedOps
from splitflash.kernels.noise import by_slot, gumbel
from splitflash.kernels.quantized import Quantized, Weight, joined


class ReferenceKernels(ComposedOps):
    name = "reference"
    fuses_products = False

    def pack(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = True
    ) -> Matrix:
        *_, rows, inputs = weight.shape
        shape = inputs, rows // 2 if gated else rows, gated
        if isinstance(weight, Quantized):
            return Matrix(weight.codes, bias, *shape, quantized=weight)
        return Matrix(weight, bias, *shape)

    def pack_experts(self, weights: Iterable[Weight], *, gated: bool = False) -> Matrix:
        return self.pack(joined(list(weights), torch.stack), gated=gated)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return _values(matrix, tokens)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _rms_norm(x.float(), norm).to(x.dtype)

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = _gated(
            matrix, F.linear(self.norm(x, norm) if norm else x, _values(matrix), matrix.bias)
        )
        return y if residual is None else residual + y

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, _values(matrix), matrix.bias).float()

    def route(self, logits: Tensor, router: MoEGate) -> ExpertChoices:
        scores = ranks = logits.softmax(dim=1) if router.bias is None else logits.sigmoid()
        if router.bias is not None:
            ranks = scores + router.bias
        if router.groups > 1:
            ranks = ranks.unflatten(1, (router.groups, -1))
            merits = ranks.topk(2, dim=2).values.sum(dim=2)
            best = merits.topk(router.groups_chosen, dim=1).indices
            penalties = torch.full_like(merits, -torch.inf).scatter_(1, best, 0)
            ranks = (ranks + penalties[..., None]).flatten(1)
        ids = ranks.topk(router.chosen, dim=1).indices
        shares = scores.gather(1, ids)
        if router.normalized:
            shares = shares / (shares.sum(dim=1, keepdim=True) + 1e-20)
        return ExpertChoices(ids, shares * router.scale)

    def grouped(self, x: Tensor, matrix: Matrix, ids: Tensor) -> Tensor:
        out, rows = x.new_zeros(*ids.shape, matrix.outputs), x.view(len(ids), -1, matrix.inputs)
        for expert in set(ids.flatten().tolist()) & set(range(len(matrix.data))):
            own = rows.expand(*ids.shape, -1)[ids == expert]
            out[ids == expert] = _gated(matrix, F.linear(own, _values(matrix, expert)))
        return out

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, batch: AttentionMetadata
    ) -> Tensor:
        _, num_kv_heads, _, _, page_size, head_dim = cache.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        q, k, v = heads.split(
            [heads.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], dim=1
        )
        angles = rotary.table[batch.positions, None]
        pages, offsets = batch.slot_mapping // page_size, batch.slot_mapping % page_size
        cache[pages, :, layer, 0, offsets] = _rotate(k, rotary.k_norm, angles)
        cache[pages, :, layer, 1, offsets] = v
        return _rotate(q, rotary.q_norm, angles)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        batch: AttentionMetadata,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        page_size = cache.shape[4]
        out = torch.empty_like(q)
        starts = batch.query_start_loc.tolist()
        sequences = (
            batch.request_slots.tolist(),
            batch.first_visible.tolist(),
            batch.seq_lens.tolist(),
        )
        for start, end, slot, first, length in zip(starts, starts[1:], *sequences, strict=False):
            if window is not None:
                first = max(first, length - (end - start) - window + 1)
            keys = torch.arange(first, length, device=q.device)
            kv = cache[batch.block_table[slot, keys // page_size], :, layer, :, keys % page_size]
            k, v = kv.float().permute(2, 1, 0, 3)  # each [kv_head, key, dim]
            distance = batch.positions[start:end, None] - keys
            visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
            if window is not None:
                visible &= distance.abs() < window
            queries = q[start:end].float().transpose(0, 1)
            mixed = F.scaled_dot_product_attention(
                queries[None], k[None], v[None], visible, enable_gqa=True
            )
            out[start:end] = mixed[0].transpose(0, 1)
        return out.flatten(1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def store_hidden_states(
        self, states: Tensor, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        _, parts, page_size, dim = cache.shape
        # Read before the write: under a ring, that may take the place of the row before the first.
        earlier = states.roll(1, dims=0)
        earlier[batch.query_start_loc[:-1]] = self.load_hidden_states(states.shape[1], cache, batch)
        kept = F.pad(states, (0, parts * dim - states.shape[1])).unflatten(1, (parts, dim))
        cache[batch.slot_mapping // page_size, :, batch.slot_mapping % page_size] = kept
        return earlier

    def load_hidden_states(self, width: int, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        page_size, before = cache.shape[2], batch.positions[batch.query_start_loc[:-1]] - 1
        pages = batch.block_table[batch.request_slots, before // page_size]
        states = cache[pages, :, before % page_size].flatten(1)[:, :width]
        return states.masked_fill((before < batch.first_visible)[:, None], 0).contiguous()

    def shortlist_logits(self, x: Tensor, shortlist: Shortlist, slots: Tensor) -> Tensor:
        own = x.unflatten(0, (len(slots), -1)).float() @ shortlist.rows[slots].float().mT
        logits = own.new_full((*own.shape[:2], shortlist.vocab_size), UNLISTED)
        logits = logits.scatter_(2, shortlist.ids[slots, None].expand_as(own), own).flatten(0, 1)
        logits[:, : shortlist.common.outputs] = self.logits(x, shortlist.common)
        return logits

    def peak_probability(self, scores: Tensor) -> Tensor:
        return scores.softmax(dim=1).amax(dim=1)

    def replay(self, forward: Forward, caches: Caches, *inputs: Tensor) -> list[Tensor]:
        return forward(caches, *inputs)

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        vocab_size = scores.shape[1]
        ranked = scores.sort(dim=1, descending=True).values
        last = torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size)[:, None] - 1
        probs = ranked.masked_fill(ranked < ranked.gather(1, last), -torch.inf).softmax(dim=1)
        nucleus = (probs.cumsum(dim=1) < top_p[:, None]).sum(dim=1, keepdim=True)
        last = torch.where(top_p[:, None] < 1, last.minimum(nucleus), last)
        scores.masked_fill_(scores < ranked.gather(1, last), -torch.inf)

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        # Asking is free on a CPU, and saves greedy rows the noise. A GPU would have to wait.
        if scores.is_cuda or noisy.any():
            _, width, vocab_size = scores.shape
            counters = by_slot(counters, first_draft_position, width).flatten()
            noise = gumbel(seeds.repeat_interleave(width), counters, vocab_size)
            scores = scores + noise.view_as(scores) * noisy[:, None, None]
        return scores.argmax(dim=2)


def _values(matrix: Matrix, index: Tensor | int | slice = slice(None)) -> Tensor:
    if (weight := matrix.quantized) is None:
        return matrix.data[index]
    return weight.map(lambda part: part[index]).unpacked().to(weight.dtype)


def _gated(matrix: Matrix, y: Tensor) -> Tensor:
    return F.silu(y[:, : matrix.outputs]) * y[:, matrix.outputs :] if matrix.gated else y


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(x: Tensor, norm: Norm | None, angles: Tensor) -> Tensor:
    """RoPE on the first dimensions of `[token, head, dim]`, pairing their two halves."""
    cos, sin = angles.chunk(2, dim=-1)
    normed = x.float() if norm is None else _rms_norm(x.float(), norm)
    low, high, rest = normed.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)
