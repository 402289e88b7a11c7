// Computes the logprobs of sampled tokens, and lists the likeliest tokens beside each.
#pragma once

#include "parallel.h"

namespace splitflash {
namespace {

// Lists the `num_top` highest logits in order. Of equal ones, the first comes first.
void list_highest(const float* logits, Index count, Index num_top, Index* ids, float* values) {
  Index num_listed = 0;
  for (Index i = 0; i < count; i += LANES) {
    if (num_listed == num_top && !any(load_scores(logits + i, count - i) > values[num_top - 1]))
      continue;
    for (Index token = i; token < min(i + LANES, count); ++token) {
      if (num_listed == num_top && !(logits[token] > values[num_top - 1])) continue;
      num_listed = min(num_listed + 1, num_top);
      Index place = num_listed - 1;
      for (; place > 0 && logits[token] > values[place - 1]; --place) {
        ids[place] = ids[place - 1];
        values[place] = values[place - 1];
      }
      ids[place] = token;
      values[place] = logits[token];
    }
  }
}

void gather_row(const GatherLogprobs& op, Index row, Index num_top) {
  const Index count = op.vocab_size;
  const float* logits = op.logits + row * count;
  const float chosen = logits[op.token_ids[row]];

  Vec peaks = splat(-INFINITE);
  for (Index i = 0; i < count; i += LANES) peaks = max(peaks, load_scores(logits + i, count - i));
  const float peak = max_of(peaks);
  Vec totals = {}, num_likelier = {};
  for (Index i = 0; i < count; i += LANES) {
    const Vec x = load_scores(logits + i, count - i);
    totals += exp2((x - peak) * LOG2_E);
    num_likelier += x > chosen ? splat(1) : Vec{};
  }
  const float log_total = __builtin_logf(sum_of(totals));
  op.values[row] = chosen - peak - log_total;
  op.ranks[row] = static_cast<Index>(sum_of(num_likelier)) + 1;

  if (num_top == 0) return;
  float* top_values = op.top_values + row * op.max_top;
  list_highest(logits, count, num_top, op.top_ids + row * op.max_top, top_values);
  for (Index i = 0; i < num_top; ++i) top_values[i] = top_values[i] - peak - log_total;
}

void gather_logprobs(const GatherLogprobs& op, Pool& pool) {
  parallel(pool, op.num_seqs * op.num_positions, [&](Index row, int) {
    const Index seq = row / op.num_positions;
    if (op.num_top[seq] >= 0 && row % op.num_positions < op.num_tokens[seq])
      gather_row(op, row, min(op.num_top[seq], op.max_top));
  });
}

}  // namespace
}  // namespace splitflash
