"""Does the part of a gated delta net in which no token needs the result of another.

That is the causal convolution, the norms of q and k, and each token's beta and decay. The same
kernel keeps the convolution's latest inputs in their pages, and saves the pending inputs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import L2_NORM_EPS, DeltaRule, StateCaches
from splitflash.kernels.triton.launching import kernel, launch, next_power_of_two
from splitflash.kernels.triton.sequences import find_state_tokens, find_tile

_MIN_TOKENS_PER_PROGRAM = 8


class Convolved(NamedTuple):
    """Holds what the recurrence reads, in float32. Tokens that a commit leaves out are not set."""

    qkv: Tensor  # [token, channel]
    betas: Tensor  # [token, value head]: sigmoid(b)
    decays: Tensor  # [token, value head]: the factor by which the state shrinks


def convolve(
    qkvz: Tensor,
    ba: Tensor,
    rule: DeltaRule,
    caches: StateCaches,
    layer: int,
    num_committed: Tensor | None,
) -> Convolved:
    """Convolve a forward pass's tokens, or with `num_committed`, so many of the pending inputs."""
    metadata = caches.metadata
    num_tokens = len(metadata.positions)
    num_seqs = len(metadata.seq_lens)
    num_taps, num_channels = rule.conv_weight.shape
    _, num_value_heads, _, key_dim, value_dim = caches.states.shape
    conv_inputs = caches.conv_inputs[:, :, layer]
    num_key_heads = conv_inputs.shape[1]
    pending_inputs = caches.pending_inputs[:, layer]
    convolved = Convolved(
        qkv=qkvz.new_empty((num_tokens, num_channels), dtype=torch.float32),
        betas=qkvz.new_empty((num_tokens, num_value_heads), dtype=torch.float32),
        decays=qkvz.new_empty((num_tokens, num_value_heads), dtype=torch.float32),
    )
    # Only a sequence's first tile may reach back into its page, since that tile also rewrites it.
    block_tokens = max(_MIN_TOKENS_PER_PROGRAM, next_power_of_two(num_taps - 1))
    launch(
        causal_convolution,
        (num_tokens // block_tokens + num_seqs, 2 * num_key_heads + num_value_heads),
        qkvz,
        ba,
        pending_inputs,
        conv_inputs,
        rule.conv_weight,
        rule.decay_rates,
        rule.dt_bias,
        convolved.qkv,
        convolved.betas,
        convolved.decays,
        metadata.query_start_loc,
        metadata.has_drafts,
        metadata.seq_lens if num_committed is None else num_committed,
        metadata.request_slots,
        metadata.block_table,
        metadata.positions,
        metadata.slot_mapping,
        int(num_committed is not None),
        num_seqs,
        metadata.block_table.stride(0),
        pending_inputs.stride(0),
        conv_inputs.stride(0),
        conv_inputs.stride(1),
        NUM_KEY_HEADS=num_key_heads,
        NUM_VALUE_HEADS=num_value_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        NUM_TAPS=num_taps,
        EPS=L2_NORM_EPS,
        BLOCK_TOKENS=block_tokens,
        BLOCK_DIMS=next_power_of_two(max(key_dim, value_dim)),
    )
    return convolved


@kernel(aligned="qkvz pending conv_inputs weight qkv slot_stride page_stride head_stride")
def causal_convolution(
    qkvz: tl.tensor,  # [token, channel and then z]. A commit reads neither this nor `ba`.
    ba: tl.tensor,  # [token, 2 * value head]
    pending: tl.tensor,  # [request slot, token, channel and then b and a]
    conv_inputs: tl.tensor,  # [page, key head, tap - 1, channel of the key head]
    weight: tl.tensor,  # [tap, channel]
    decay_rates: tl.tensor,  # [value head]
    dt_bias: tl.tensor,  # [value head]
    qkv: tl.tensor,  # [token, channel]
    betas: tl.tensor,  # [token, value head]
    decays: tl.tensor,  # [token, value head]
    query_start_loc: tl.tensor,
    has_drafts: tl.tensor,
    num_committed: tl.tensor,  # [sequence]. Only a commit reads it.
    request_slots: tl.tensor,
    block_table: tl.tensor,
    positions: tl.tensor,
    snapshot_pages: tl.tensor,  # [token]
    is_commit: int,
    num_seqs: int,
    block_table_stride: int,
    slot_stride: int,
    page_stride: int,
    head_stride: int,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """One program handles one head, of q, k or v, for BLOCK_TOKENS tokens of one sequence.

    Heads share no channel, and only a sequence's first tile reads or writes its own page. So the
    only programs that race are those of padding, whose values mean nothing.
    """
    GROUP_SIZE: tl.constexpr = NUM_VALUE_HEADS // NUM_KEY_HEADS
    NUM_CHANNELS: tl.constexpr = 2 * NUM_KEY_HEADS * KEY_DIM + NUM_VALUE_HEADS * VALUE_DIM
    QKVZ_WIDTH: tl.constexpr = NUM_CHANNELS + NUM_VALUE_HEADS * VALUE_DIM
    PENDING_WIDTH: tl.constexpr = NUM_CHANNELS + 2 * NUM_VALUE_HEADS
    PAGE_WIDTH: tl.constexpr = 2 * KEY_DIM + GROUP_SIZE * VALUE_DIM
    NUM_KEPT: tl.constexpr = NUM_TAPS - 1  # A page keeps the inputs of so many tokens.

    seq, first_offset = find_tile(query_start_loc, num_seqs, tl.program_id(0), 1, BLOCK_TOKENS)
    first_token, num_tokens, num_applied = find_state_tokens(
        query_start_loc, has_drafts, num_committed, seq, is_commit
    )
    if first_offset >= num_tokens:
        return
    request_slot = tl.load(request_slots + seq)
    page = tl.load(block_table + request_slot * block_table_stride)
    # The page of a sequence that starts counts as zeros, so no input is read from it.
    min_offset = tl.where(tl.load(positions + first_token) > 0, -NUM_KEPT, 0)

    # The heads are those of q, then those of k, then those of v. A page has them by key head.
    head = tl.program_id(1)
    value_head = head - 2 * NUM_KEY_HEADS
    is_v = value_head >= 0
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    if is_v:
        dim_mask = dims < VALUE_DIM
        first_channel = 2 * NUM_KEY_HEADS * KEY_DIM + value_head * VALUE_DIM
        key_head = value_head // GROUP_SIZE
        first_in_key_head = 2 * KEY_DIM + value_head % GROUP_SIZE * VALUE_DIM
    else:
        dim_mask = dims < KEY_DIM
        first_channel = head * KEY_DIM
        key_head = head % NUM_KEY_HEADS
        first_in_key_head = head // NUM_KEY_HEADS * KEY_DIM
    channels = first_channel + dims
    in_page = key_head.to(tl.int64) * head_stride + first_in_key_head + dims
    page_inputs = conv_inputs + page * page_stride + in_page

    seq_pending = pending + request_slot * slot_stride
    if is_commit != 0:
        seq_inputs = seq_pending
        input_stride = PENDING_WIDTH
        seq_ba = seq_pending + NUM_CHANNELS
        ba_stride = PENDING_WIDTH
    else:
        seq_inputs = qkvz + first_token * QKVZ_WIDTH
        input_stride = QKVZ_WIDTH
        seq_ba = ba + first_token * 2 * NUM_VALUE_HEADS
        ba_stride = 2 * NUM_VALUE_HEADS
    own_inputs = seq_inputs + channels

    # Tiles are [token, dim]. Offsets count tokens from the sequence's first in this batch.
    tile_rows = tl.arange(0, BLOCK_TOKENS).to(tl.int64)[:, None]
    offsets = first_offset + tile_rows
    tokens = first_token + offsets
    token_mask = offsets < num_tokens
    mask = token_mask & dim_mask
    is_pending = token_mask & (offsets >= num_applied)
    snapshots = tl.load(snapshot_pages + tokens, offsets < num_applied, other=0)
    snapshot_inputs = conv_inputs + snapshots * page_stride + in_page

    values = tl.zeros([BLOCK_TOKENS, BLOCK_DIMS], tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        tap_offsets = offsets + tap - NUM_KEPT
        inputs = _load_inputs(
            own_inputs,
            input_stride,
            page_inputs,
            min_offset,
            tap_offsets,
            mask,
            NUM_KEPT,
            PAGE_WIDTH,
        )
        tap_weights = tl.load(weight + tap * NUM_CHANNELS + channels, dim_mask, other=0.0)
        values += inputs.to(tl.float32) * tap_weights
        if tap > 0:
            tl.store(snapshot_inputs + (tap - 1) * PAGE_WIDTH, inputs, mask & (snapshots != 0))
    # The last tap has loaded each token's own inputs.
    token_pending = seq_pending + offsets * PENDING_WIDTH
    tl.store(token_pending + channels, inputs, is_pending & dim_mask)

    values *= tl.sigmoid(values)
    if is_v:
        b_pointers = seq_ba + offsets * ba_stride + value_head
        b = tl.load(b_pointers, token_mask, other=0.0)
        a = tl.load(b_pointers + NUM_VALUE_HEADS, token_mask, other=0.0)
        pending_b = token_pending + NUM_CHANNELS + value_head
        tl.store(pending_b, b, is_pending)
        tl.store(pending_b + NUM_VALUE_HEADS, a, is_pending)

        time_steps = _softplus(a.to(tl.float32) + tl.load(dt_bias + value_head))
        token_decays = tl.exp(-tl.load(decay_rates + value_head) * time_steps)
        token_heads = tokens * NUM_VALUE_HEADS + value_head
        tl.store(betas + token_heads, tl.sigmoid(b.to(tl.float32)), token_mask)
        tl.store(decays + token_heads, token_decays, token_mask)
    else:
        values *= tl.rsqrt(tl.sum(values * values, axis=1) + EPS)[:, None]
        if head < NUM_KEY_HEADS:
            values *= KEY_DIM**-0.5
    tl.store(qkv + tokens * NUM_CHANNELS + channels, values, mask)

    if (num_applied > 0) & (first_offset == 0):
        kept_offsets = num_tokens - NUM_KEPT + tile_rows
        kept_mask = (tile_rows < NUM_KEPT) & dim_mask
        kept = _load_inputs(
            own_inputs,
            input_stride,
            page_inputs,
            min_offset,
            kept_offsets,
            kept_mask,
            NUM_KEPT,
            PAGE_WIDTH,
        )
        # A thread overwrites rows of the page that other threads have to read first.
        tl.debug_barrier()
        tl.store(page_inputs + tile_rows * PAGE_WIDTH, kept, kept_mask)


@triton.jit
def _load_inputs(
    new_inputs: tl.tensor,  # [1, dim]: pointers to the sequence's first token in this batch
    input_stride: tl.tensor,
    page_inputs: tl.tensor,  # [1, dim]: pointers to the oldest token in the sequence's page
    min_offset: tl.tensor,  # Inputs before this one are zeros.
    offsets: tl.tensor,  # [token, 1]
    mask: tl.tensor,
    NUM_KEPT: tl.constexpr,
    PAGE_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the convolution's inputs at these offsets. The negative ones are in the page."""
    is_new = offsets >= 0
    new = tl.load(new_inputs + offsets * input_stride, mask & is_new, other=0.0)
    old_pointers = page_inputs + (NUM_KEPT + offsets) * PAGE_WIDTH
    old = tl.load(old_pointers, mask & ~is_new & (offsets >= min_offset), other=0.0)
    return tl.where(is_new, new, old)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # 1 + small would round most of a small value away, so those take the logarithm's series.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
