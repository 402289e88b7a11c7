"""The gated delta net in its recurrent form, for prompts, verification and commits alike.

A layer takes three launches. The convolution runs over all tokens at once. The recurrence then
takes a sequence's tokens one by one, with a tile of the state in registers. The gated norm is last.

A commit repeats the first two on the pending inputs. It launches the very variants that a forward
pass does, so the compiler has no chance to round a token otherwise.
"""

import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import DeltaRule, Norm, StateCaches
from splitflash.kernels.triton.convolution import Convolved, convolve
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.norms import load_norm_weights, norm_arguments, rms_norm
from splitflash.kernels.triton.sequences import find_state_tokens

# A state's columns are independent. A tile of so many fits the registers of one warp, whose sums
# need no barrier, and a single prompt still gives every multiprocessor some tiles.
_VALUES_PER_PROGRAM = 16
_HEADS_PER_PROGRAM = 8


class TritonDeltaNetOps:
    def gated_delta_rule(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> Tensor:
        convolved = convolve(qkvz, ba, rule, caches, layer, num_committed=None)
        outputs = _run_recurrence(convolved, caches, layer, num_committed=None)
        z = qkvz[:, rule.conv_weight.shape[1] :]
        return _normalize_and_gate(outputs, z, rule.norm)

    def apply_pending_inputs(
        self, num_tokens: Tensor, rule: DeltaRule, caches: StateCaches, layer: int
    ) -> None:
        unread = caches.pending_inputs  # it stands in for a forward pass's inputs
        convolved = convolve(unread, unread, rule, caches, layer, num_committed=num_tokens)
        _run_recurrence(convolved, caches, layer, num_committed=num_tokens)


def _run_recurrence(
    convolved: Convolved, caches: StateCaches, layer: int, num_committed: Tensor | None
) -> Tensor:
    """Return `[token, value head, value_dim]` in float32, before the norm."""
    metadata = caches.metadata
    states = caches.states[:, :, layer]
    _, num_value_heads, key_dim, value_dim = states.shape
    outputs = states.new_empty(len(metadata.positions), num_value_heads, value_dim)
    launch(
        delta_rule_recurrence,
        (ceil_div(value_dim, _VALUES_PER_PROGRAM), num_value_heads, len(metadata.seq_lens)),
        convolved.qkv,
        convolved.betas,
        convolved.decays,
        states,
        outputs,
        metadata.query_start_loc,
        metadata.has_drafts,
        metadata.seq_lens if num_committed is None else num_committed,
        metadata.request_slots,
        metadata.block_table,
        metadata.positions,
        metadata.slot_mapping,
        int(num_committed is not None),
        metadata.block_table.stride(0),
        states.stride(0),
        states.stride(1),
        NUM_KEY_HEADS=caches.conv_inputs.shape[1],
        NUM_VALUE_HEADS=num_value_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_KEYS=next_power_of_two(key_dim),
        BLOCK_VALUES=_VALUES_PER_PROGRAM,
        num_warps=1,
    )
    return outputs


def _normalize_and_gate(outputs: Tensor, z: Tensor, norm: Norm) -> Tensor:
    num_tokens, num_heads, head_dim = outputs.shape
    gated = z.new_empty(z.shape)
    launch(
        gated_rms_norm,
        (num_tokens, ceil_div(num_heads, _HEADS_PER_PROGRAM)),
        outputs,
        z,
        gated,
        *norm_arguments(norm, z),
        z.stride(0),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_DIMS=next_power_of_two(head_dim),
    )
    return gated


@kernel(aligned="qkv states outputs page_stride head_stride")
def delta_rule_recurrence(
    qkv: tl.tensor,  # [token, channel], with q and k normed
    betas: tl.tensor,  # [token, value head]
    decays: tl.tensor,  # [token, value head]
    states: tl.tensor,  # [page, value head, key_dim, value_dim]
    outputs: tl.tensor,  # [token, value head, value_dim]
    query_start_loc: tl.tensor,
    has_drafts: tl.tensor,
    num_committed: tl.tensor,  # [sequence]. Only a commit reads it.
    request_slots: tl.tensor,
    block_table: tl.tensor,
    positions: tl.tensor,
    snapshot_pages: tl.tensor,  # [token]
    is_commit: int,
    block_table_stride: int,
    page_stride: int,
    head_stride: int,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """One program takes BLOCK_VALUES columns of one head's state through a sequence's tokens.

    No other program touches those columns, unless they are padding's, whose values mean nothing.
    Memory offsets are 64 bits wide, as the index tensors are.
    """
    NUM_KEY_CHANNELS: tl.constexpr = NUM_KEY_HEADS * KEY_DIM
    NUM_CHANNELS: tl.constexpr = 2 * NUM_KEY_CHANNELS + NUM_VALUE_HEADS * VALUE_DIM
    head = tl.program_id(1)
    seq = tl.program_id(2)
    first_token, num_tokens, num_applied = find_state_tokens(
        query_start_loc, has_drafts, num_committed, seq, is_commit
    )
    if num_tokens == 0:
        return

    rows = tl.arange(0, BLOCK_KEYS)[:, None]
    columns = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    row_mask = rows < KEY_DIM
    column_mask = columns < VALUE_DIM
    tile_mask = row_mask & column_mask
    q_channels = head // (NUM_VALUE_HEADS // NUM_KEY_HEADS) * KEY_DIM + rows
    v_channels = 2 * NUM_KEY_CHANNELS + head * VALUE_DIM + columns

    page = tl.load(block_table + tl.load(request_slots + seq) * block_table_stride)
    head_states = states + head.to(tl.int64) * head_stride
    in_head = rows * VALUE_DIM + columns
    if tl.load(positions + first_token) > 0:
        state = tl.load(head_states + page * page_stride + in_head, tile_mask, other=0.0)
    else:
        state = tl.zeros([BLOCK_KEYS, BLOCK_VALUES], tl.float32)

    # Each token needs the state of the one before it, so only its loads can start early.
    for offset in tl.range(0, num_tokens, num_stages=3):
        token = first_token + offset
        token_qkv = qkv + token * NUM_CHANNELS
        token_head = token * NUM_VALUE_HEADS + head
        q = tl.load(token_qkv + q_channels, row_mask, other=0.0)
        k = tl.load(token_qkv + NUM_KEY_CHANNELS + q_channels, row_mask, other=0.0)
        v = tl.load(token_qkv + v_channels, column_mask, other=0.0)
        beta = tl.load(betas + token_head)
        decay = tl.load(decays + token_head)
        snapshot_page = tl.load(snapshot_pages + token)

        state *= decay
        update = beta * (v - tl.sum(state * k, axis=0)[None, :])
        state += k * update
        output = tl.sum(state * q, axis=0)[None, :]
        tl.store(outputs + token_head * VALUE_DIM + columns, output, column_mask)
        if (offset < num_applied) & (snapshot_page != 0):
            tl.store(head_states + snapshot_page * page_stride + in_head, state, tile_mask)

    if num_applied > 0:
        tl.store(head_states + page * page_stride + in_head, state, tile_mask)


@kernel(aligned="x z out norm_weight z_stride")
def gated_rms_norm(
    x: tl.tensor,  # [token, head, dim], as `z` and `out` are
    z: tl.tensor,
    out: tl.tensor,
    norm_weight: tl.tensor,  # [dim]
    eps: float,
    is_centred: int,
    scales_input: int,
    z_stride: int,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """One program computes `norm(x) * silu(z)` for BLOCK_HEADS heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    mask = (heads < NUM_HEADS) & (dims < HEAD_DIM)
    columns = heads * HEAD_DIM + dims
    offsets = token * NUM_HEADS * HEAD_DIM + columns

    values = tl.load(x + offsets, mask, other=0.0)
    weights = load_norm_weights(norm_weight + dims, dims < HEAD_DIM, is_centred)
    values = rms_norm(values, weights, eps, scales_input, HEAD_DIM)
    gates = tl.load(z + token * z_stride + columns, mask, other=0.0).to(tl.float32)
    values *= gates * tl.sigmoid(gates)
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask)
