"""This is the students' attention, which drafts from many anchors of a minibatch in one pass.

Each anchor has one or more queries. They attend, in a single softmax, to two sets of keys:

- The context: the rows of the anchor's sample up to a given row. These keys are made from the
  target's states, and all anchors of a sample share them. In serving they are the draft KV cache.
- The anchor's draft keys, which belong to its own draft positions. No other anchor sees them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.training.minibatch import Minibatch
from splitflash.training.students.layers import (
    RESIDUAL_INIT_GAIN,
    DecoderConfig,
    RMSNorm,
    make_linear,
)

# In bfloat16 a CPU compiles code for each new shape of a product, which takes longer than most of
# attention's products do. So a sample's context and queries are padded to multiples of these.
_CONTEXT_PADDING = 64
_QUERY_PADDING = 32


class KV(NamedTuple):
    """Both tensors are `[..., num_kv_heads, head_dim]`. RoPE has been applied to the keys."""

    keys: Tensor
    values: Tensor

    def select(self, indices: Tensor) -> "KV":
        """Return the keys and values of some of the anchors."""
        return KV(self.keys.index_select(0, indices), self.values.index_select(0, indices))


def append_kv(earlier: KV | None, new: KV) -> KV:
    """Add draft positions to each anchor's keys and values."""
    if earlier is None:
        return new
    keys = torch.cat([earlier.keys, new.keys], dim=1)
    values = torch.cat([earlier.values, new.values], dim=1)
    return KV(keys, values)


class ContextKV:
    """This holds the context's keys and values, as `[num_kv_heads, seq_len, head_dim]` a sample."""

    def __init__(self, kv: KV, batch: Minibatch, first_offset: int = 0) -> None:
        """Split the batch's `kv` by sample. Each sample's context starts at `first_offset`."""
        self.batch = batch
        self.first_offset = first_offset
        self.keys = self._split_by_sample(kv.keys)
        self.values = self._split_by_sample(kv.values)

    def _split_by_sample(self, x: Tensor) -> list[Tensor]:
        per_sample = x.transpose(0, 1).split(self.batch.seq_lens, dim=1)
        return [_pad(sample[:, self.first_offset :], _CONTEXT_PADDING) for sample in per_sample]


class Attention(nn.Module):
    """This is grouped-query attention with RoPE, and with an RMSNorm on each query and key head."""

    def __init__(self, input_size: int, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        q_size = config.num_heads * config.head_dim
        kv_size = config.num_kv_heads * config.head_dim
        self.q_proj = make_linear(input_size, q_size)
        self.k_proj = make_linear(input_size, kv_size)
        self.v_proj = make_linear(input_size, kv_size)
        self.o_proj = make_linear(q_size, config.hidden_size, gain=RESIDUAL_INIT_GAIN)
        self.q_norm = RMSNorm(config.head_dim)
        self.k_norm = RMSNorm(config.head_dim)

    def project_kv(self, x: Tensor, positions: Tensor) -> KV:
        """Return the keys and values of `x`, `[..., input_size]`, at `positions`, `[...]`."""
        keys = self.k_norm(self._split_heads(self.k_proj(x)))
        keys = self._apply_rope(keys, positions)
        values = self._split_heads(self.v_proj(x))
        return KV(keys, values)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        context: ContextKV,
        last_context_rows: Tensor,
        draft_kv: KV | None,
        is_causal: bool = False,
    ) -> Tensor:
        """Return the attention's output, as `[num_anchors, query_len, hidden_size]`.

        Args:
            x: The inputs, as `[num_anchors, query_len, input_size]`, in the order of the samples.
            positions: Their RoPE positions, as `[num_anchors, query_len]`.
            context: The keys and values of the minibatch's rows.
            last_context_rows: For each anchor, the last row of the minibatch that it may see.
            draft_kv: Each anchor's own keys and values, as `[num_anchors, num_draft_keys,
                num_kv_heads, head_dim]`. The last `query_len` of them are the queries' own.
            is_causal: Whether the draft keys after a query's own are hidden from it.
        """
        num_anchors, query_len, _ = x.shape
        batch = context.batch
        queries = self._project_queries(x, positions)

        # The scores are [num_kv_heads, num_anchors, num_queries, num_draft_keys].
        if draft_kv is None:
            draft_scores = queries[..., :0]
        else:
            draft_scores = queries @ draft_kv.keys.permute(2, 0, 3, 1)
        if is_causal and query_len > 1:
            draft_scores = _hide_later_keys(draft_scores, query_len)

        # The samples' contexts differ in length, so each sample has a softmax of its own.
        anchor_samples = batch.sample_indices[last_context_rows]
        anchors_per_sample = torch.bincount(anchor_samples, minlength=len(batch.seq_lens)).tolist()
        last_key_indices = batch.offsets[last_context_rows] - context.first_offset
        sample_queries = queries.split(anchors_per_sample, dim=1)
        sample_draft_scores = draft_scores.split(anchors_per_sample, dim=1)
        sample_last_key_indices = last_key_indices.split(anchors_per_sample)
        context_outputs = []
        draft_probs = []
        for i in range(len(batch.seq_lens)):
            sample_output, sample_draft_probs = _attend_to_context(
                queries=sample_queries[i],
                keys=context.keys[i],
                values=context.values[i],
                last_key_indices=sample_last_key_indices[i],
                draft_scores=sample_draft_scores[i],
            )
            context_outputs.append(sample_output)
            draft_probs.append(sample_draft_probs)

        output = torch.cat(context_outputs, dim=1)
        if draft_kv is not None:
            output = output + torch.cat(draft_probs, dim=1) @ draft_kv.values.permute(2, 0, 1, 3)

        # This gives [num_anchors, query_len, num_kv_heads, group_size, head_dim].
        output = output.unflatten(2, (query_len, -1)).permute(1, 2, 0, 3, 4)
        return self.o_proj(output.reshape(num_anchors, query_len, -1))

    def _project_queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return scaled queries, as `[num_kv_heads, num_anchors, num_queries, head_dim]`.

        All query heads of one KV head's group read the same keys. So they are laid out as further
        queries of that KV head, and `num_queries` is `query_len * group_size`.
        """
        queries = self.q_norm(self._split_heads(self.q_proj(x)))
        queries = self._apply_rope(queries, positions) * self.config.head_dim**-0.5
        grouped = queries.unflatten(2, (self.config.num_kv_heads, -1))
        return grouped.permute(2, 0, 1, 3, 4).flatten(2, 3).contiguous()

    def _apply_rope(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate `x`, `[..., heads, head_dim]`. Dimension i is paired with i + head_dim / 2."""
        num_pairs = self.config.head_dim // 2
        exponents = torch.arange(num_pairs, device=x.device) / num_pairs
        angles = positions[..., None, None] / self.config.rope_theta**exponents
        cos = angles.cos().to(x.dtype)
        sin = angles.sin().to(x.dtype)
        swapped = x.roll(num_pairs, dims=-1)
        return x * torch.cat([cos, cos], dim=-1) + swapped * torch.cat([-sin, sin], dim=-1)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.config.head_dim))


def _pad(x: Tensor, multiple: int) -> Tensor:
    """Add rows of zeros to `[num_kv_heads, num_rows, size]`, up to a multiple of `multiple`."""
    return F.pad(x, (0, 0, 0, -x.shape[1] % multiple)).contiguous()


def _padded_product(x: Tensor, y: Tensor) -> Tensor:
    """Multiply `[num_kv_heads, num_anchors, num_queries, n]` by `[num_kv_heads, n, m]`."""
    rows = x.flatten(1, 2)
    product = _pad(rows, _QUERY_PADDING) @ y
    return product[:, : rows.shape[1]].unflatten(1, x.shape[1:3])


def _hide_later_keys(draft_scores: Tensor, query_len: int) -> Tensor:
    """Apply a causal mask to `[..., query_len * group_size, num_draft_keys]`."""
    num_queries, num_keys = draft_scores.shape[-2:]
    key_indices = torch.arange(num_keys, device=draft_scores.device)
    own_key_indices = key_indices[-query_len:].repeat_interleave(num_queries // query_len)
    return draft_scores.masked_fill(key_indices > own_key_indices[:, None], -torch.inf)


def _attend_to_context(
    queries: Tensor, keys: Tensor, values: Tensor, last_key_indices: Tensor, draft_scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Take the softmax over the context and the draft keys, for the anchors of one sample.

    The first result is the weighted sum of the context's values, in the shape of `queries`. The
    second is the probabilities of the draft keys, in the shape of `draft_scores`.
    """
    context_len = keys.shape[1]
    num_draft_keys = draft_scores.shape[3]

    is_masked = torch.arange(context_len, device=queries.device) > last_key_indices[:, None, None]
    context_scores = _padded_product(queries, keys.mT)
    context_scores = context_scores.masked_fill(is_masked, -torch.inf)

    probs = torch.cat([context_scores, draft_scores], dim=3).softmax(dim=3)
    context_probs, draft_probs = probs.split([context_len, num_draft_keys], dim=3)
    return _padded_product(context_probs, values), draft_probs
