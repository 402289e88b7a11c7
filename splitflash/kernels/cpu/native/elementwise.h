// The functions that take each value by itself: activations, gates, scales and caps.
#pragma once

#include "parallel.h"

namespace splitflash {
namespace {

// These two are also in kernels/interface/linear.py.
constexpr float CLAMPED_SILU_ALPHA = 1.702f;
constexpr float CLAMPED_SILU_LIMIT = 7;

// `scale` hands a thread so many values at a time, which lets threads share one row of logits.
constexpr Index SCALE_TASK_VALUES = 16 << 10;

INLINE Vec tanh(Vec x) { return 2 * sigmoid(2 * x) - 1; }

INLINE Vec activate(Activation activation, Vec gate, Vec up) {
  if (activation == SILU) return silu(gate) * up;
  if (activation == GELU_TANH) {
    // GELU multiplies by (1 + tanh(y)) / 2, which is sigmoid(2 * y).
    const Vec y = 0.797884561f * (gate + 0.044715f * gate * gate * gate);
    return gate * sigmoid(2 * y) * up;
  }
  const Vec limit = splat(CLAMPED_SILU_LIMIT);
  gate = min(limit, gate);
  up = max(-limit, min(limit, up));
  return gate * sigmoid(CLAMPED_SILU_ALPHA * gate) * (up + 1);
}

template <class T>
void scale(const Scale& op, Pool& pool) {
  parallel(pool, ceil_div(op.count, SCALE_TASK_VALUES), [&](Index task, int) {
    const Index end = min(op.count, (task + 1) * SCALE_TASK_VALUES);
    for (Index i = task * SCALE_TASK_VALUES; i < end; i += LANES) {
      Vec y = load(static_cast<const T*>(op.x) + i, end - i) * op.factor;
      if (op.soft_cap) y = op.soft_cap * tanh(y / op.soft_cap);
      store(static_cast<T*>(op.out) + i, y, end - i);
    }
  });
}

template <class T>
void sigmoid_gate(const SigmoidGate& op, Pool& pool) {
  parallel_rows(pool, op.rows, [&](Index row) {
    const T* gate = static_cast<const T*>(op.gate) + row * op.gate_width;
    const Vec first_factor = splat(sigmoid(load(gate, op.gate_width))[0]);
    for (Index i = 0; i < op.width; i += LANES) {
      const Index at = row * op.width + i, count = op.width - i;
      const Vec factor = op.gate_width == 1 ? first_factor : sigmoid(load(gate + i, count));
      Vec y = load(static_cast<const T*>(op.x) + at, count) * factor;
      if (op.residual) y = rounded<T>(y) + load(static_cast<const T*>(op.residual) + at, count);
      store(static_cast<T*>(op.out) + at, y, count);
    }
  });
}

}  // namespace
}  // namespace splitflash
