"""Helpers by which a kernel's program finds its part of a ragged batch, on the device."""

import triton
import triton.language as tl


@triton.jit
def find_tile(
    query_start_loc: tl.tensor,
    num_seqs: tl.tensor,
    tile: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's sequence, and the row of that sequence with which the tile starts.

    Sequence s starts at the tile (its first row // BLOCK_ROWS + s), which leaves it enough tiles,
    and at most one that is idle. So a batch needs (its rows // BLOCK_ROWS + its sequences) tiles.
    """
    seq = -1
    for first_seq in range(0, num_seqs, 128):
        seqs = first_seq + tl.arange(0, 128)
        starts = tl.load(query_start_loc + seqs, seqs < num_seqs, other=0).to(tl.int32)
        has_started = (seqs < num_seqs) & (starts * ROWS_PER_TOKEN // BLOCK_ROWS + seqs <= tile)
        seq += tl.sum(has_started.to(tl.int32))
    first_tile = tl.load(query_start_loc + seq).to(tl.int32) * ROWS_PER_TOKEN // BLOCK_ROWS + seq
    return seq, (tile - first_tile) * BLOCK_ROWS


@triton.jit
def find_state_tokens(
    query_start_loc: tl.tensor,
    has_drafts: tl.tensor,
    num_committed: tl.tensor,
    seq: tl.tensor,
    is_commit: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a sequence's first token, how many a delta net runs, and how many of them it applies.

    A forward pass runs all tokens, and applies those of sequences without drafts. A commit runs
    and applies the committed tokens of the other sequences.
    """
    first_token = tl.load(query_start_loc + seq)
    is_pending = tl.load(has_drafts + seq) != 0
    if is_commit != 0:
        num_tokens = tl.load(num_committed + seq, is_pending, other=0)
        num_applied = num_tokens
    else:
        num_tokens = tl.load(query_start_loc + seq + 1) - first_token
        num_applied = tl.where(is_pending, 0, num_tokens)
    return first_token, num_tokens.to(tl.int32), num_applied.to(tl.int32)
