// Applies each request's bias, penalties, grammar mask and min_tokens to its logits.
#pragma once

#include "parallel.h"

namespace splitflash {
namespace {

// These describe an entry of `token_states`, as in kernels/interface/sampling.py.
constexpr int IS_STOP = 2, COUNT_UNIT = 4;

// Loads at most `count` token states. The other lanes are 0.
INLINE Ints load_states(const std::int32_t* from, Index count) {
  return (Ints)load(reinterpret_cast<const float*>(from), count);
}

// Says which of the LANES tokens from `token` on a mask allows. A null mask allows all.
INLINE Ints allowed_by(const std::uint32_t* mask, Index token) {
  const std::int32_t bits = mask ? mask[token / 32] >> token % 32 : -1;
  return (bits >> LANE_NUMBERS & 1) != 0;
}

bool allows_more_than_stops(const std::int32_t* states, const std::uint32_t* mask, Index count) {
  for (Index i = 0; i < count; i += LANES) {
    const Ints is_token = LANE_NUMBERS < static_cast<int>(count - i);
    const Ints goes_on = (load_states(states + i, count - i) & IS_STOP) == 0;
    if (any(is_token & goes_on & allowed_by(mask, i))) return true;
  }
  return false;
}

void constrain_row(const ApplyConstraints& op, Index seq, Index position) {
  const ConstraintState& state = op.state;
  const Index slot = op.request_slots[seq];
  if (!state.is_constrained[slot]) return;
  const Index vocab_size = op.vocab_size;
  const Index num_earlier_drafts = op.num_drafts - (op.num_positions - 1 - position);
  const Index* draft_ids = op.draft_ids + seq * op.num_drafts;
  float* logits = op.logits + (seq * op.num_positions + position) * vocab_size;

  const std::int32_t* token_states = state.token_states + slot * vocab_size;
  const float* biases = state.has_bias[slot] ? state.biases + slot * vocab_size : nullptr;
  const float repetition = state.penalties[slot * 3];
  const float frequency = state.penalties[slot * 3 + 1];
  const float presence = state.penalties[slot * 3 + 2];
  const std::uint32_t* mask = nullptr;
  if (num_earlier_drafts < state.num_masks[slot])
    mask = state.masks + (slot * state.max_masks + num_earlier_drafts) * ceil_div(vocab_size, 32);
  const bool is_too_short = op.first_positions[seq] + num_earlier_drafts < state.min_lengths[slot];
  const bool forbids_stops = is_too_short && allows_more_than_stops(token_states, mask, vocab_size);

  for (Index i = 0; i < vocab_size; i += LANES) {
    const Index count = vocab_size - i;
    Ints states = load_states(token_states + i, count);
    for (Index draft = 0; draft < num_earlier_drafts; ++draft)
      states += (LANE_NUMBERS == static_cast<int>(draft_ids[draft] - i)) & COUNT_UNIT;
    if (!biases && !mask && !any(states != 0)) continue;  // most tokens have never occurred

    Vec x = load(logits + i, count);
    if (biases) x += load(biases + i, count);
    const Ints is_seen = (states & ~IS_STOP) != 0;
    x = is_seen ? (x > 0 ? x / repetition : x * repetition) : x;
    const Vec counts = __builtin_convertvector(states / COUNT_UNIT, Vec);
    x = counts > 0 ? x - (counts * frequency + presence) : x;
    Ints is_allowed = allowed_by(mask, i);
    if (forbids_stops) is_allowed &= (states & IS_STOP) == 0;
    store(logits + i, is_allowed ? x : splat(-INFINITE), count);
  }
}

void apply_constraints(const ApplyConstraints& op, Pool& pool) {
  parallel(pool, op.num_seqs * op.num_positions, [&](Index row, int) {
    constrain_row(op, row / op.num_positions, row % op.num_positions);
  });
}

}  // namespace
}  // namespace splitflash
