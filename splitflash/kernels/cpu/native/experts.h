// A mixture of experts: choosing each token's, and their products.
#pragma once

#include "linear.h"

namespace splitflash {
namespace {

// The first highest. A NaN is never chosen over another value.
INLINE Index peak_at(const float* values, Index count) {
  Index best = 0;
  for (Index i = 1; i < count; ++i)
    if (values[i] > values[best] || values[best] != values[best]) best = i;
  return best;
}

INLINE void score_experts(const Route& op, const float* logits, float* scores) {
  const Vec peak = splat(logits[peak_at(logits, op.experts)]);
  for (Index i = 0; i < op.experts; i += LANES) {
    const Vec x = load(logits + i, op.experts - i);
    const Vec small = exp2((op.bias ? min(x, -x) : min(x - peak, Vec{})) * LOG2_E);
    store(scores + i, op.bias ? (x < 0 ? small : splat(1)) / (1 + small) : small, op.experts - i);
  }
  if (op.bias) return;
  float total = 0;
  for (Index i = 0; i < op.experts; ++i) total += scores[i];
  for (Index i = 0; i < op.experts; ++i) scores[i] /= total;
}

// A group's merit is that of its two best experts.
INLINE void drop_groups(const Route& op, float* ranks, float* merits) {
  const Index size = op.experts / op.groups;
  for (Index group = 0; group < op.groups; ++group) {
    float first = -INFINITE, second = -INFINITE;
    for (Index i = group * size; i < (group + 1) * size; ++i) {
      second = max(second, min(first, ranks[i]));
      first = max(first, ranks[i]);
    }
    merits[group] = first + second;
  }
  for (Index i = 0; i < op.groups_chosen; ++i) merits[peak_at(merits, op.groups)] = -INFINITE;
  for (Index i = 0; i < op.experts; ++i)
    if (merits[i / size] != -INFINITE) ranks[i] = -INFINITE;
}

void route(const Route& op, Pool& pool) {
  float* scratch = static_cast<float*>(pool.scratch(op.tokens * 3 * op.experts * sizeof(float)));
  parallel_rows(pool, op.tokens, [&](Index token) {
    float *scores = scratch + token * 3 * op.experts, *ranks = scores + op.experts;
    score_experts(op, op.logits + token * op.experts, scores);
    for (Index i = 0; i < op.experts; ++i) ranks[i] = scores[i] + (op.bias ? op.bias[i] : 0);
    if (op.groups > 1) drop_groups(op, ranks, ranks + op.experts);

    float *shares = op.shares + token * op.chosen, total = 1e-20f;
    for (Index i = 0; i < op.chosen; ++i) {
      const Index id = op.ids[token * op.chosen + i] = peak_at(ranks, op.experts);
      total += shares[i] = scores[id];
      ranks[id] = -INFINITE;
    }
    for (Index i = 0; i < op.chosen; ++i)
      shares[i] = (op.normalized ? shares[i] / total : shares[i]) * op.scale;
  });
}

// Each expert's weights are read once, for all the rows that chose it.
template <class T>
void grouped(const Grouped& op, Pool& pool) {
  for (Index expert = 0; expert < op.experts; ++expert) {
    Index rows = 0;
    for (Index place = 0; place < op.places; ++place)
      if (op.ids[place] == expert) op.order[rows++] = place;
    linear<T>({op.matrices[expert], {}, op.x, nullptr, rows, op.out, false, op.order, op.sharing},
              pool);
  }
}

}  // namespace
}  // namespace splitflash
