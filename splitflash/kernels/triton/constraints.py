"""Applies each request's bias, penalties, grammar mask and `min_tokens` to its logits on a GPU."""

import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import ConstraintState, TokenState
from splitflash.kernels.triton.launching import ceil_div, kernel, launch
from splitflash.kernels.triton.scores import row_tiling

_IN_PROMPT = tl.constexpr(int(TokenState.IN_PROMPT))
_IS_STOP = tl.constexpr(int(TokenState.IS_STOP))
_COUNT_UNIT = tl.constexpr(int(TokenState.COUNT_UNIT))


class TritonConstraintOps:
    def apply_constraints(
        self,
        logits: Tensor,
        state: ConstraintState,
        request_slots: Tensor,
        first_positions: Tensor,
        draft_ids: Tensor,
    ) -> None:
        num_seqs, num_positions, vocab_size = logits.shape
        num_drafts = draft_ids.shape[1]
        tiling = row_tiling(vocab_size)
        launch(
            constrain_logits,
            (num_seqs, num_positions, ceil_div(vocab_size, tiling["BLOCK"])),
            logits,
            request_slots,
            first_positions,
            draft_ids if num_drafts else request_slots,  # an empty tensor has no address
            num_drafts,
            state.is_constrained,
            state.token_states,
            state.penalties,
            state.has_bias,
            state.biases,
            state.min_lengths,
            state.num_masks,
            state.masks,
            state.masks.shape[1],
            **tiling,
        )


@triton.jit
def _allowed(
    mask: tl.tensor, has_mask: tl.tensor, token_ids: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """Say which of these tokens a grammar's mask allows. Without one, all that exist are."""
    is_token = token_ids < VOCAB_SIZE
    words = tl.load(mask + token_ids // 32, is_token & has_mask, other=-1)
    return is_token & (((words >> (token_ids % 32)) & 1) != 0)


@triton.jit
def _allows_more_than_stops(
    states_row: tl.tensor,
    mask: tl.tensor,
    has_mask: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Scan up to the first block with such a token. Without a grammar, that is the very first."""
    start = tl.zeros([], tl.int32)
    num_found = tl.zeros([], tl.int32)
    while (num_found == 0) & (start < VOCAB_SIZE):
        token_ids = start + tl.arange(0, BLOCK)
        states = tl.load(states_row + token_ids, token_ids < VOCAB_SIZE, other=0)
        goes_on = _allowed(mask, has_mask, token_ids, VOCAB_SIZE) & ((states & _IS_STOP) == 0)
        num_found = tl.sum(goes_on.to(tl.int32))
        start += BLOCK
    return num_found > 0


@kernel(aligned="logits token_states biases")
def constrain_logits(
    logits: tl.tensor,  # [sequence, draft position, vocab]
    request_slots: tl.tensor,  # [sequence]
    first_positions: tl.tensor,  # [sequence]
    draft_ids: tl.tensor,  # [sequence, num_drafts]
    num_drafts: int,
    is_constrained: tl.tensor,  # From here on, these are the fields of `ConstraintState`.
    token_states: tl.tensor,
    penalties: tl.tensor,
    has_bias: tl.tensor,
    biases: tl.tensor,
    min_lengths: tl.tensor,
    num_masks: tl.tensor,
    masks: tl.tensor,
    max_masks: int,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program changes one block of one row. That of an unconstrained request ends at once."""
    seq = tl.program_id(0).to(tl.int64)
    slot = tl.load(request_slots + seq)
    if tl.load(is_constrained + slot) == 0:
        return
    position = tl.program_id(1)
    num_positions = tl.num_programs(1)
    num_earlier_drafts = num_drafts - (num_positions - 1 - position)
    token_ids = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    is_token = token_ids < VOCAB_SIZE
    row = logits + (seq * num_positions + position) * VOCAB_SIZE
    values = tl.load(row + token_ids, is_token, other=0.0)
    if tl.load(has_bias + slot):
        values += tl.load(biases + slot * VOCAB_SIZE + token_ids, is_token, other=0.0)

    states_row = token_states + slot * VOCAB_SIZE
    states = tl.load(states_row + token_ids, is_token, other=0)
    counts = states // _COUNT_UNIT
    for draft in range(num_earlier_drafts):
        draft_id = tl.load(draft_ids + seq * num_drafts + draft).to(tl.int32)
        counts += (token_ids == draft_id).to(tl.int32)
    repetition = tl.load(penalties + slot * 3)
    frequency = tl.load(penalties + slot * 3 + 1)
    presence = tl.load(penalties + slot * 3 + 2)
    is_seen = (counts > 0) | ((states & _IN_PROMPT) != 0)
    penalized = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    values = tl.where(is_seen, penalized, values)
    values -= tl.where(counts > 0, counts.to(tl.float32) * frequency + presence, 0.0)

    has_mask = num_earlier_drafts < tl.load(num_masks + slot)
    mask = masks + (slot * max_masks + num_earlier_drafts) * ((VOCAB_SIZE + 31) // 32)
    values = tl.where(_allowed(mask, has_mask, token_ids, VOCAB_SIZE), values, float("-inf"))
    is_stop = (states & _IS_STOP) != 0
    is_too_short = tl.load(first_positions + seq) + num_earlier_drafts < tl.load(min_lengths + slot)
    if is_too_short & (tl.sum(is_stop.to(tl.int32)) > 0):
        can_go_on = _allows_more_than_stops(states_row, mask, has_mask, VOCAB_SIZE, BLOCK)
        values = tl.where(is_stop & can_go_on, float("-inf"), values)
    tl.store(row + token_ids, values, is_token)
