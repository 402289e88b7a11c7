// The ops of a mixture of experts: one routes the tokens, and one multiplies by each one's experts.
#pragma once

#include "linear.h"

namespace splitflash {
namespace {

// Returns the index of the first highest value. A NaN is never chosen over another value.
INLINE Index first_argmax(const float* values, Index count) {
  Index best = 0;
  for (Index i = 1; i < count; ++i)
    if (values[i] > values[best] || values[best] != values[best]) best = i;
  return best;
}

INLINE void score_experts(const Route& op, const float* logits, float* scores) {
  const Vec peak = splat(logits[first_argmax(logits, op.num_experts)]);
  for (Index i = 0; i < op.num_experts; i += LANES) {
    const Vec x = load(logits + i, op.num_experts - i);
    const Vec small = exp2((op.bias ? min(x, -x) : min(x - peak, Vec{})) * LOG2_E);
    const Vec score = op.bias ? (x < 0 ? small : splat(1)) / (1 + small) : small;
    store(scores + i, score, op.num_experts - i);
  }
  if (op.bias) return;
  float total = 0;
  for (Index i = 0; i < op.num_experts; ++i) total += scores[i];
  for (Index i = 0; i < op.num_experts; ++i) scores[i] /= total;
}

// Rules out the experts of all but the best groups. A group scores the sum of its two best experts.
INLINE void drop_groups(const Route& op, float* choice_scores, float* group_scores) {
  const Index size = op.num_experts / op.num_groups;
  for (Index group = 0; group < op.num_groups; ++group) {
    float first = -INFINITE, second = -INFINITE;
    for (Index i = group * size; i < (group + 1) * size; ++i) {
      second = max(second, min(first, choice_scores[i]));
      first = max(first, choice_scores[i]);
    }
    group_scores[group] = first + second;
  }
  for (Index i = 0; i < op.num_groups_chosen; ++i)
    group_scores[first_argmax(group_scores, op.num_groups)] = -INFINITE;
  for (Index i = 0; i < op.num_experts; ++i)
    if (group_scores[i / size] != -INFINITE) choice_scores[i] = -INFINITE;
}

void route(const Route& op, Pool& pool) {
  const Index num_experts = op.num_experts;
  // Each token has room for its scores, its choice scores and its groups' scores.
  const Index floats = 3 * num_experts;
  float* scratch = static_cast<float*>(pool.scratch(op.num_tokens * floats * sizeof(float)));
  parallel_rows(pool, op.num_tokens, [&](Index token) {
    float* scores = scratch + token * floats;
    float* choice_scores = scores + num_experts;
    score_experts(op, op.logits + token * num_experts, scores);
    for (Index i = 0; i < num_experts; ++i)
      choice_scores[i] = scores[i] + (op.bias ? op.bias[i] : 0);
    if (op.num_groups > 1) drop_groups(op, choice_scores, choice_scores + num_experts);

    float* weights = op.weights + token * op.top_k;
    float total = 1e-20f;
    for (Index i = 0; i < op.top_k; ++i) {
      const Index expert = first_argmax(choice_scores, num_experts);
      op.expert_ids[token * op.top_k + i] = expert;
      weights[i] = scores[expert];
      total += weights[i];
      choice_scores[expert] = -INFINITE;
    }
    for (Index i = 0; i < op.top_k; ++i) {
      weights[i] = (op.normalized ? weights[i] / total : weights[i]) * op.scale;
      if (op.expert_scales) weights[i] *= op.expert_scales[op.expert_ids[token * op.top_k + i]];
    }
  });
}

// Adds up each token's weighted outputs, in the order of its choices. Other ranks' are left out.
template <class T>
void sum_outputs(const Experts& op, Pool& pool) {
  const Index width = op.down->outputs, padded_width = round_up(width, LANES);
  const Index num_floats = pool.threads() * padded_width;
  float* scratch = static_cast<float*>(pool.scratch(num_floats * sizeof(float)));
  parallel(pool, op.num_tokens, [&](Index token, int thread) {
    float* sums = scratch + thread * padded_width;
    __builtin_memset(sums, 0, padded_width * sizeof(float));
    for (Index row = token * op.top_k; row < (token + 1) * op.top_k; ++row) {
      const Index expert = op.expert_ids[row] - op.first_expert;
      if (expert < 0 || expert >= op.num_experts) continue;
      const NormedRow<T> y(static_cast<const T*>(op.outputs) + row * width, width, op.output_norm);
      for (Index i = 0; i < width; i += LANES)
        store(sums + i, load(sums + i) + y.rounded_at(i, width - i) * op.weights[row]);
    }
    T* out = static_cast<T*>(op.out) + token * width;
    for (Index i = 0; i < width; i += LANES) store(out + i, load(sums + i), width - i);
  });
}

// Each expert's matrices are read once, for all the rows that chose it.
template <class T>
void experts(const Experts& op, Pool& pool) {
  Index* rows = op.expert_rows;
  for (Index expert = 0; expert < op.num_experts; ++expert) {
    Index count = 0;
    for (Index row = 0; row < op.num_tokens * op.top_k; ++row)
      if (op.expert_ids[row] == op.first_expert + expert) rows[count++] = row;
    const Matrix &gate_up = op.gate_up[expert], &down = op.down[expert];
    linear<T>({gate_up, {}, op.x, nullptr, count, op.activations, false, rows, op.top_k}, pool);
    linear<T>({down, {}, op.activations, nullptr, count, op.outputs, false, rows, 1}, pool);
  }
  sum_outputs<T>(op, pool);
}

}  // namespace
}  // namespace splitflash
