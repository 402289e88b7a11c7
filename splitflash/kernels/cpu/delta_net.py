"""The gated delta net on the CPU (native/delta_net.h)."""

import torch
from torch import Tensor

from splitflash.kernels.cpu.fields import StatePaging, address, native, norm_fields
from splitflash.kernels.cpu.runtime import CpuRuntime
from splitflash.kernels.interface import L2_NORM_EPS, DeltaRule, StateCaches


class CpuDeltaNetOps(CpuRuntime):
    def gated_delta_rule(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> Tensor:
        paging = self._pagings.get(StatePaging, caches.states, caches.metadata)
        layer_fields = _layer_fields(paging, rule, caches, layer)
        dtype = caches.conv_inputs.dtype
        num_tokens = paging.num_tokens
        num_channels = rule.conv_weight.shape[1]
        num_outputs = paging.num_value_heads * paging.value_dim
        out = torch.empty(num_tokens, num_outputs, dtype=dtype)
        self._recorder.launch(
            native.gated_delta_rule,
            dtype,
            *layer_fields,
            address(qkvz, dtype, num_tokens, num_channels + num_outputs),
            address(ba, dtype, num_tokens, 2 * paging.num_value_heads),
            out.data_ptr(),
        )
        return out

    def apply_pending_inputs(
        self, num_tokens: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> None:
        paging = self._pagings.get(StatePaging, caches.states, caches.metadata)
        self._recorder.launch(
            native.apply_pending_inputs,
            caches.conv_inputs.dtype,
            *_layer_fields(paging, rule, caches, layer),
            address(num_tokens, torch.int64, paging.num_seqs),
        )


def _layer_fields(
    paging: StatePaging, rule: DeltaRule, caches: StateCaches, layer: int
) -> tuple[float, ...]:
    """Check that the caches and the rule fit together, and return the native `DeltaNetLayer`."""
    _, conv_inputs, pending_inputs, metadata = caches
    if metadata.has_drafts is None:
        raise ValueError("the metadata of a recurrent state must have `has_drafts`")
    num_pages, num_value_heads, num_layers, key_dim, value_dim = paging.cache.shape
    _, num_key_heads, _, history, _ = conv_inputs.shape
    if not num_key_heads or num_value_heads % num_key_heads:
        raise ValueError(f"{num_value_heads} value heads cannot share {num_key_heads} key heads")

    dtype = conv_inputs.dtype
    head_channels = 2 * key_dim + num_value_heads // num_key_heads * value_dim
    num_channels = num_key_heads * head_channels
    num_slots, _, max_pending_tokens, _ = pending_inputs.shape
    pending_width = num_channels + 2 * num_value_heads
    return (
        address(conv_inputs, dtype, num_pages, num_key_heads, num_layers, history, head_channels),
        num_key_heads,
        history + 1,
        address(pending_inputs, dtype, num_slots, num_layers, max_pending_tokens, pending_width),
        num_slots,
        max_pending_tokens,
        *paging.fields,
        address(metadata.has_drafts, torch.bool, paging.num_seqs),
        address(rule.conv_weight, torch.float32, history + 1, num_channels),
        address(rule.decay_rates, torch.float32, num_value_heads),
        address(rule.dt_bias, torch.float32, num_value_heads),
        *norm_fields(rule.norm, dtype, value_dim),
        L2_NORM_EPS,
        layer,
    )
