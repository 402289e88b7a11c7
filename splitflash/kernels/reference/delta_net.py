"""The gated delta net in plain torch, one token at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.interface import L2_NORM_EPS, DeltaRule, StateCaches
from splitflash.kernels.reference.linear import rms_norm


class _Sequence(NamedTuple):
    tokens: slice  # of the batch
    request_slot: int
    has_drafts: bool


class ReferenceDeltaNetOps:
    def gated_delta_rule(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> Tensor:
        qkv, z = qkvz.tensor_split([rule.conv_weight.shape[1]], dim=1)
        inputs = torch.cat([qkv, ba], dim=1)
        outputs = []
        for sequence in _sequences(caches):
            own_inputs = inputs[sequence.tokens]
            if sequence.has_drafts:
                caches.pending_inputs[sequence.request_slot, layer, : len(own_inputs)] = own_inputs
            outputs += _run(own_inputs, sequence, rule, caches, layer, not sequence.has_drafts)
        normed = rms_norm(torch.stack(outputs), rule.norm).flatten(1)
        return (normed * F.silu(z.float())).to(qkvz.dtype)

    def apply_pending_inputs(
        self, num_tokens: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> None:
        for count, sequence in zip(num_tokens.tolist(), _sequences(caches), strict=True):
            if sequence.has_drafts:
                inputs = caches.pending_inputs[sequence.request_slot, layer, :count]
                _run(inputs, sequence, rule, caches, layer, applies=True)


def _sequences(caches: StateCaches) -> Iterator[_Sequence]:
    metadata = caches.metadata
    assert metadata.has_drafts is not None
    for seq, (start, end) in enumerate(pairwise(metadata.query_start_loc.tolist())):
        request_slot = int(metadata.request_slots[seq])
        yield _Sequence(slice(start, end), request_slot, bool(metadata.has_drafts[seq]))


def _run(
    inputs: Tensor,
    sequence: _Sequence,
    rule: DeltaRule,
    caches: StateCaches,
    layer: int,
    applies: bool,
) -> list[Tensor]:
    """Return each token's `[value head, value_dim]`, before the norm."""
    metadata = caches.metadata
    _, num_value_heads, _, key_dim, value_dim = caches.states.shape
    num_key_heads = caches.conv_inputs.shape[1]
    channels = _channels_by_key_head(num_key_heads, key_dim, num_value_heads * value_dim)
    channels = channels.to(inputs.device)
    conv_weight = rule.conv_weight[:, channels].transpose(0, 1)  # [key head, tap, channel]

    page = int(metadata.block_table[sequence.request_slot, 0])
    state = caches.states[page, :, layer]
    conv_inputs = caches.conv_inputs[page, :, layer]
    if metadata.positions[sequence.tokens.start] == 0:
        state = torch.zeros_like(state)
        conv_inputs = torch.zeros_like(conv_inputs)

    def save(page: int) -> None:
        caches.states[page, :, layer] = state
        caches.conv_inputs[page, :, layer] = conv_inputs

    outputs = []
    snapshot_pages = metadata.slot_mapping[sequence.tokens].tolist()
    for row, snapshot_page in zip(inputs, snapshot_pages, strict=False):
        taps = torch.cat([conv_inputs, row[channels][:, None]], dim=1)
        conv_inputs = taps[:, 1:]
        qkv = F.silu((taps * conv_weight).sum(dim=1))
        b, a = row[-2 * num_value_heads :].float().chunk(2)
        state, output = _step(state, qkv, b, a, rule)
        outputs.append(output)
        if applies and snapshot_page:
            save(snapshot_page)
    if applies:
        save(page)
    return outputs


def _step(
    state: Tensor, qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule
) -> tuple[Tensor, Tensor]:
    """Return the state after one token, and its output. `qkv` is `[key head, channel]`."""
    num_value_heads, key_dim, value_dim = state.shape
    group_size = num_value_heads // len(qkv)
    q, k, v = qkv.tensor_split([key_dim, 2 * key_dim], dim=1)
    q = _l2_normalize(q).repeat_interleave(group_size, dim=0) * key_dim**-0.5
    k = _l2_normalize(k).repeat_interleave(group_size, dim=0)
    v = v.reshape(num_value_heads, value_dim)

    decay = torch.exp(-rule.decay_rates * F.softplus(a + rule.dt_bias))
    state = state * decay[:, None, None]
    update = b.sigmoid()[:, None] * (v - (state * k[:, :, None]).sum(dim=1))
    state = state + k[:, :, None] * update[:, None]
    return state, (state * q[:, :, None]).sum(dim=1)


def _l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_NORM_EPS)


def _channels_by_key_head(num_key_heads: int, key_dim: int, num_value_channels: int) -> Tensor:
    """Return `[key head, channel of the key head]`: where each lies among all q, k and v."""
    sizes = [num_key_heads * key_dim, num_key_heads * key_dim, num_value_channels]
    parts = torch.arange(sum(sizes)).split(sizes)
    return torch.cat([part.view(num_key_heads, -1) for part in parts], dim=1)
